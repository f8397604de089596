"""Attention's kernel at open sizes, and on the values that masks and faults bring."""

from functools import cache

import numpy as np
import pytest
from support.attention import attention, attention_feeds
from support.compiled import compile_graph, run_all_fenced, run_compiled
from support.lowered import families_of, lowered

from opkiln.codegen.graph import constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.sizes import dimension, pinned
from opkiln.targets.machines import X86_AVX2, Gpu

QUERIES, KEYS = dimension("queries", 1, 4096), dimension("keys", 0, 4096)
GRAPHS = {
    "causal": attention(QUERIES, KEYS, 16, 20, "causal", heads=6, copies=3, zeroes_nan=True),
    "bias": attention(QUERIES, KEYS, 12, 5, "bias", batch=2, turned=True),
    "flagged": attention(QUERIES, KEYS, 3, 4, "flagged", zeroes_nan=True),
}
LOWEST = np.finfo(np.float32).min


@cache
def module_of(name):
    return compile_graph(GRAPHS[name])


def assert_right(name, calls, threads=1):
    outputs = run_all_fenced(module_of(name), [(None, feeds) for feeds in calls], threads)
    for number, (feeds, output) in enumerate(zip(calls, outputs, strict=True)):
        expected = GRAPHS[name].reference(feeds)["y"]
        np.testing.assert_allclose(output["y"], expected, 2e-5, 2e-5, err_msg=f"call {number}", strict=True)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_remainder_of_queries_and_keys(name):
    rng = np.random.default_rng(0)
    sizes = [(queries, (queries * 7) % 150) for queries in (*range(1, 52), 96, 100)]
    sizes += [(queries, keys) for queries in (1, 20) for keys in (0, 1, 15, 16, 17, 63, 64, 65, 128)]
    assert_right(name, [attention_feeds(rng, GRAPHS[name], queries=q, keys=k) for q, k in sizes], threads=3)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("queries", [2, 200])
def test_nan_and_infinity_spread_as_written_even_from_masked_keys(name, queries):
    rng, calls = np.random.default_rng(1), []
    for operand in "qkv":
        for value in (np.nan, np.inf, -np.inf):
            for place in (0, -1):
                calls.append(feeds := attention_feeds(rng, GRAPHS[name], queries=queries, keys=200))
                feeds[operand].flat[place] = value
                if name == "bias":
                    feeds["mask"][..., 70:] = -np.inf
    assert_right(name, calls)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("penalty", [-np.inf, LOWEST, -1e4])
def test_masked_rows_and_blocks_give_what_is_written(queries, penalty):
    rng, calls = np.random.default_rng(2), []
    for masked in (np.s_[:, 64:], np.s_[:, :130], np.s_[1], np.s_[:, 64:129], np.s_[1:, 32:]):
        calls.append(feeds := attention_feeds(rng, GRAPHS["bias"], queries=queries, keys=200))
        feeds["q"], feeds["k"] = np.rint(feeds["q"]), np.rint(feeds["k"])  # so that sums with the penalty are exact
        feeds["mask"][:] = 0
        feeds["mask"][:, 0][(slice(None), *np.index_exp[masked])] = penalty
    calls[0]["k"][..., 150] = 4096  # a score that outweighs a finite penalty
    assert_right("bias", calls)


@pytest.mark.needs("wasm32")
def test_a_running_maximum_sees_every_key_where_its_operands_get_names():
    graph = attention(12, 6, 3, 4, "flagged", zeroes_nan=True)
    feeds = attention_feeds(np.random.default_rng(0), graph)
    found = run_compiled(graph, feeds, "wasm32-simd128")["y"]
    np.testing.assert_allclose(found, graph.reference(feeds)["y"], 2e-5, 2e-5)


def test_large_values_do_not_overflow_in_their_sum():
    feeds = attention_feeds(np.random.default_rng(3), GRAPHS["causal"], queries=20, keys=100)
    feeds["q"][:], feeds["v"][:] = 0, 3e38
    assert_right("causal", [feeds])


def test_it_needs_no_workspace_that_grows():
    function = lowered(GRAPHS["causal"])
    assert families_of(function) == ["attention"]
    assert pinned(function.workspace_bytes, {"queries": 4096, "keys": 4096}) <= 64


def test_heads_are_joined_without_a_copy():
    graph = attention(5, 7, 8, 8)
    joined = graph.add(Reshape((5, 16)), graph.outputs["y"])
    graph.outputs["y"] = graph.add(MatMul(), joined, constant(np.ones((16, 16)), "float32"))
    assert families_of(lowered(graph)) == ["attention", "product"]


def test_what_no_family_takes_is_spelled_out():
    assert "attention" not in families_of(lower(attention(3, 4, 300, 8), X86_AVX2))
    assert lower(attention(3, 4, 8, 8, "causal", copies=2), Gpu()).calls
