import itertools

import numpy as np
from support.compiled import run_compiled
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.windows import Sliding
from opkiln.targets.machines import X86_AVX2


def with_a_nan(*layers):
    s, outputs = Sketch(), []
    x = s.input(2, 4, 5, 4)
    s.values[x][1, 2, 2, 1] = np.nan
    for size, strides, dilations, groups in layers:
        op = ConvTranspose(Sliding(strides, dilations, ((1, 0), (0, 2))), groups, (1, 0))
        outputs.append(s.add(op, x, s.constant(4, *size, 4 // groups)))
    return s.finish(*outputs)


def test_phases_of_every_window_read_only_their_own_pixels():
    for size, stride, dilation in itertools.product(range(1, 6), range(1, 5), range(1, 5)):
        graph, feeds = with_a_nan(
            ((size, 3), (stride, 2), (dilation, 1), 2), ((2, size), (2, stride), (1, dilation), 1)
        )
        assert_same_outputs(primitive_graph(graph, X86_AVX2).reference(feeds), graph.reference(feeds), graph)


def test_a_nan_reaches_only_the_outputs_of_its_own_taps():
    graph, feeds = with_a_nan(((3, 3), (2, 2), (1, 1), 1), ((2, 3), (3, 1), (1, 2), 4))
    assert_same_outputs(run_compiled(graph, feeds), graph.reference(feeds), graph)
