"""Random graphs give the imported graph's results, once optimized and once compiled."""

import sys

import numpy as np
import pytest
from support.compiled import run_compiled
from support.random_graphs import Sketch, assert_same_outputs, random_graph, random_network

from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul
from opkiln.codegen.passes import PASSES, optimize

# No random graph spells out a normalisation or attention, or has large weights. Those passes have tests of their own.
RARE_PASSES = {
    "find_attention",
    "halve_exact_weights",
    "find_normalizations",
    "swap_halves_in_place",
    "scale_smaller_operands",
    "share_repeated_operands",
}


def test_every_pass_keeps_the_results():
    used = set()
    for seed in range(400):
        graph, feeds = random_graph(seed, steps=12)
        imported, expected = graph, graph.reference(feeds)
        for rewrite in PASSES:
            before, graph = graph, rewrite(graph)
            if [node.op for node in graph.nodes] != [node.op for node in before.nodes]:
                used.add(rewrite.__name__)
        assert_same_outputs(graph.reference(feeds), expected, f"seed {seed}\n{imported}")
        assert [y.quant for y in graph.outputs.values()] == [y.quant for y in imported.outputs.values()]
        assert all(node.op.infer(*node.inputs).shape == node.output.shape for node in graph.nodes)
    assert used >= {rewrite.__name__ for rewrite in PASSES} - RARE_PASSES


@pytest.mark.parametrize("seed", range(24))
def test_compiled_graphs_match_the_reference(seed):
    graph, feeds = random_graph(seed)
    assert_same_outputs(run_compiled(graph, feeds), graph.reference(feeds), graph)


@pytest.mark.parametrize("seed", range(8))
def test_compiled_networks_match_the_reference(seed):
    graph, feeds = random_network(seed)
    assert_same_outputs(run_compiled(graph, feeds, threads=1 + seed % 3), graph.reference(feeds), graph)


def calls_to_optimize(blocks):
    s = Sketch()
    x = y = joined = s.channels_first(s.input(1, 1, 2, 4))
    for _ in range(blocks):
        y = s.add(Clamp(0, 1), s.channels_first(s.conv(s.channels_last(s.shuffle(y, 1, 2)), 4)))
        y = s.add(Add(), s.add(Mul(), y, s.constant()), x)
        joined = s.concat(1, joined, y)
    graph, calls = s.finish(joined)[0], [0]

    def count(*_):
        calls[0] += 1

    sys.setprofile(count)
    try:
        optimize(graph)
    finally:
        sys.setprofile(None)
    return calls[0]


def test_work_grows_with_the_number_of_nodes():
    assert np.divide(calls_to_optimize(280), calls_to_optimize(70)) < 4.4
