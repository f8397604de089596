"""On a microcontroller tensors and weights stay bytes, and layers run in place or by bands. No bit changes."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.layers import WIDE_WEIGHTS, convolution
from support.random_graphs import Sketch, assert_same_outputs, random_network

from opkiln.codegen.graph import constant
from opkiln.codegen.lowering import memory
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.pooling import AveragePool
from opkiln.codegen.ops.quantized import Lookup
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Bands, Block
from opkiln.targets.machines import CORTEX_M4, CORTEX_M55


def same_sized_layers(dtype):
    """Every tensor but the last has 4,800 bytes."""
    s = Sketch(dtype)
    x = s.conv(s.input(1, 25, 12, 2), 16)
    x = s.conv(s.conv(s.conv(x, 16, 3, groups=16, pad=1), 16, 3, pad=1), 16)
    table = constant(s.numbers.permutation(256).astype(np.uint8).view(dtype), quant=x.quant)
    x = s.compute(AveragePool((3, 3), Sliding(pads=((1, 1), (1, 1)))), s.add(Lookup(), x, table))
    return s.finish(s.conv(x, 2))


def expanding_block(dtype):
    """An inverted residual, whose two inner tensors have 30,720 bytes each."""
    s = Sketch(dtype)
    x = s.conv(s.input(1, 32, 20, 3), 4)
    y = s.conv(s.conv(s.conv(x, 48), 48, 3, groups=48, pad=1), 4)
    return s.finish(s.compute(Add(), x, y))


def lowered(graph, machine=CORTEX_M4):
    function = lower(optimize(graph), machine)
    return function, [step.stages for step in function.steps if isinstance(step, Bands)]


@pytest.mark.parametrize("machine", [CORTEX_M4, CORTEX_M55], ids=lambda machine: machine.architecture.name)
def test_layers_run_in_place_in_both_directions(machine):
    function, banded = lowered(same_sized_layers("int8")[0], machine)
    assert function.workspace_bytes + function.scratch_bytes < 1.5 * 4800
    assert {stage.ranges[0] < stage.ranges[1] for (stage,) in banded} == {False, True}


def test_expanded_tensors_never_exist_whole():
    function, banded = lowered(expanding_block("int8")[0])
    assert function.workspace_bytes + function.scratch_bytes < 30720 / 2 and max(map(len, banded)) >= 3


def test_both_branches_of_a_sum_are_stored_as_bytes():
    s = Sketch("int8")
    x = s.input(1, 8, 8, 4)
    function, _ = lowered(s.finish(s.compute(Add(), s.conv(x, 8, 3, pad=1), s.conv(x, 8)))[0])
    assert {call.kernel.workload.epilogue.output.dtype.bytes for call in function.calls} == {1}


@pytest.mark.parametrize("groups", [1, 64])
def test_weights_with_a_zero_point_stay_bytes(groups):
    graph = convolution(np.random.default_rng(0), (8, 8), 64, 64, WIDE_WEIGHTS, size=3, groups=groups)
    function, _ = lowered(graph)
    assert max(array.nbytes for array in function.constants) <= graph.nodes[0].inputs[1].nbytes + 1


def test_only_the_fullest_steps_overlap():
    blocks = [Block(str(step), 0, size, step, step + 1) for step, size in enumerate([640, 640, 64, 64])]
    first, second, third, fourth = memory.plan(blocks, overlaps={(i, i + 1): memory.Overlap(64, 64) for i in range(3)})
    assert abs(first.offset - second.offset) == 64 and memory.extent([first, second, third, fourth]) == 704
    assert abs(third.offset - fourth.offset) >= 64


@pytest.mark.parametrize(
    ("target", "network", "argument"),
    [
        ("cortex-m4", same_sized_layers, "int8"),
        ("cortex-m55", same_sized_layers, "uint8"),
        ("cortex-m4", expanding_block, "uint8"),
        ("cortex-m55", expanding_block, "int8"),
        ("cortex-m4", random_network, 1),
        ("cortex-m55", random_network, 2),
    ],
)
def test_results_equal_the_reference(target, network, argument):
    graph, feeds = network(argument)
    assert_same_outputs(run_compiled(graph, feeds, target), graph.reference(feeds), graph)
