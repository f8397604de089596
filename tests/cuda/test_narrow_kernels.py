"""Narrow weights, decoded in registers. Products of small whole numbers are exact in any order."""

import random

import numpy as np
import pytest
from support.gpu import build_graphs, run_poisoned
from support.layers import values
from support.narrow_weights import KINDS, narrow_convolution, narrow_product

from opkiln.codegen.graph import Calling
from opkiln.codegen.lowering.lower import lower
from opkiln.schedules.cuda import NarrowWeights, SharedTiles
from opkiln.schedules.sizes import dimension
from opkiln.targets.machines import Gpu


def check(module, name, graph, shape, shift=0):
    feeds = {"x": values(np.random.default_rng(1), shape, "float32")}
    np.testing.assert_array_equal(run_poisoned(module, feeds, name, shift)["y"], graph.reference(feeds)["y"], name)


def test_every_encoding_with_any_candidate(device):
    rng, choices, kernels = np.random.default_rng(0), random.Random(0), []
    depths = {"float16": 203, "bfloat16": 130, "8 bits by column": 150, "4 bits with zero points": 144}
    graphs = {f"kind{i}": narrow_product(rng, k, 1 + i % 3, depths.get(k, 192), 37) for i, k in enumerate(KINDS)}

    def any_candidate(kernel):
        kernels.append(kernel)
        return choices.choice([*kernel.family().candidate_knobs(kernel.workload, kernel.machine)])

    module = build_graphs(graphs, knobs_for=any_candidate)
    assert {kernel.family for kernel in kernels} == {NarrowWeights}
    for name, graph in graphs.items():
        for shift in (0, 1):
            check(module, name, graph, graph.inputs[0].shape, shift)


def test_open_rows_share_one_copy_of_the_weights(device):
    graph = narrow_product(np.random.default_rng(0), "4 bits", dimension("tokens", 1, 2048), 128, 40)
    graph.calling = Calling(dims=("tokens",))
    assert sum(array.nbytes for array in lower(graph, Gpu()).constants) == 128 * 40 // 2 + 4 * 40 * 2 + 40 * 4
    module = build_graphs({"tokens": graph})
    for tokens in (1, 3, 13, 181):
        check(module, "tokens", graph, (tokens, 128))


@pytest.mark.parametrize("kind", ["float16", "8 bits"])
def test_a_convolution_takes_them_as_float32(shim, kind):
    graph, kernels = narrow_convolution(np.random.default_rng(0), kind, (5, 4), 32, 18), []
    module = build_graphs({"convolution": graph}, knobs_for=kernels.append)
    assert kernels[-1].family is SharedTiles
    check(module, "convolution", graph, graph.inputs[0].shape)
