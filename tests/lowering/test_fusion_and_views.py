from itertools import product

import numpy as np
import pytest
from support.lowered import assert_right_on_any_threads, families_of, host_with, lowered
from support.random_graphs import Sketch

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Clamp, HardSwish, Mul, Sub
from opkiln.codegen.ops.functions import Sigmoid
from opkiln.codegen.ops.movement import Reshape, Slice
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.resampling import Resize, Sampling
from opkiln.targets.machines import ARM64_DOTPROD, X86_AVX2


def test_bias_activation_and_residual_ride_on_the_convolution():
    s = Sketch()
    x = s.input(1, 5, 5, 16)
    y = s.conv(x, 16)
    assert families_of(lowered(s.finish(s.add(Add(), s.add(Mul(), y, s.add(Sigmoid(), y)), x))[0])) == ["product"]


def test_splits_reshapes_and_concatenations_cost_no_copy():
    s = Sketch()
    x = s.conv(s.input(1, 5, 5, 8), 48)
    parts = [s.conv(s.add(Slice(3, start, 24), x), outputs) for start, outputs in ((0, 16), (24, 20))]
    graph, feeds = s.finish(s.add(Reshape((25, 36)), s.concat(3, *parts)))
    assert families_of(lowered(graph)) == ["product"] * 3
    assert_right_on_any_threads(graph, feeds, host_with())


def test_the_first_convolution_reads_a_planar_image_in_place():
    s = Sketch()
    assert families_of(lowered(s.finish(s.conv(s.channels_last(s.input(1, 3, 9, 9)), 8, size=3))[0])) == ["product"]


@pytest.mark.parametrize(
    ("machine", "stored"),
    [(X86_AVX2, ["int16", "float32", "int16", "int8"]), (ARM64_DOTPROD, ["int8", "int16", "int8", "int8"])],
)
def test_activations_are_stored_as_their_reader_wants_them(machine, stored):
    s = Sketch("int8")
    wide = s.compute(HardSwish(), s.conv(s.input(1, 6, 6, 8), 32))
    graph, _ = s.finish(s.conv(s.compute(Clamp(0), s.conv(wide, 32, size=3, groups=32, pad=1)), 8))
    assert [call.kernel.workload.epilogue.output.dtype for call in lowered(graph, machine).calls] == stored


def test_a_long_chain_of_requantisations_compiles_and_keeps_its_bits():
    s = Sketch("int8")
    x = s.conv(s.input(1, 4, 4, 8), 16)
    for _ in range(12):
        x = s.compute(Add(), x, s.constant(16))
    assert_right_on_any_threads(*s.finish(x), host_with())


def test_float_arithmetic_is_not_cancelled():
    s = Sketch()
    x, shift = s.input(40), s.input(40)
    graph, feeds = s.finish(s.add(Sub(), s.add(Add(), x, shift), shift))
    assert_right_on_any_threads(graph, feeds | {"x1": feeds["x1"] * 1e8}, host_with())


def test_integer_offsets_keep_their_signs():
    graph = Graph([x := Tensor("x", (5,), "int32")])
    for first, second in product((Add(), Sub()), repeat=2):
        y = graph.add(second, graph.add(first, x, constant(len(graph.nodes) + 1, "int32")), constant(100, "int32"))
        graph.outputs[first.label + second.label] = y
    assert_right_on_any_threads(graph, {"x": np.arange(5, dtype=np.int32)}, host_with())


@pytest.mark.parametrize("linear", [False, True])
def test_resizing_few_channels_runs_along_whole_rows(linear):
    s = Sketch()
    sampling = Sampling.of(np.arange(10) / 2 if linear else np.arange(10) // 2, linear)
    graph, feeds = s.finish(s.add(Sigmoid(), s.add(Resize((None, sampling, sampling, None)), s.input(2, 5, 5, 2))))
    assert lowered(graph).calls[-1].kernel.workload.shape == (2, 10, 20)
    assert_right_on_any_threads(graph, feeds, host_with())


def test_attention_heads_of_an_odd_width_are_covered_by_whole_vectors():
    s = Sketch()
    graph, feeds = s.finish(s.add(MatMul(), s.input(2, 9, 9), s.input(2, 9, 15)))
    assert [call.kernel.knobs.vectors for call in lowered(graph, X86_AVX2).calls] == [1]
    assert_right_on_any_threads(graph, feeds, host_with())


def test_weights_that_many_steps_share_are_packed_once():
    s = Sketch()
    y, w = s.input(1, 16), s.constant(16, 16)
    for _ in range(5):
        y = s.add(MatMul(), y, w)
    assert [array.size for array in lowered(s.finish(y)[0]).constants] == [w.size]
