"""Both forms of fused attention, at open sizes and on the values that masks and faults bring."""

from functools import cache

import numpy as np
import pytest
from support.attention import attention, attention_feeds
from support.gpu import build_graphs, run_poisoned

from opkiln.schedules.cuda import FusedAttention
from opkiln.schedules.sizes import dimension
from opkiln.targets.table import resolve_target

QUERIES, KEYS = dimension("queries", 1, 4096), dimension("keys", 0, 4096)
GRAPHS = {
    "causal": attention(QUERIES, KEYS, 16, 20, "causal", heads=4, copies=2, zeroes_nan=True),
    "bias": attention(QUERIES, KEYS, 12, 5, "bias", batch=2, heads=1, turned=True),
    "flagged": attention(QUERIES, KEYS, 3, 4, "flagged", heads=1, zeroes_nan=True),
}


@pytest.fixture(scope="module")
def check(device):
    @cache
    def module(precision):
        graphs, kernels = GRAPHS if precision == "f32" else {"causal": GRAPHS["causal"]}, []
        built = build_graphs(graphs, resolve_target("cuda", precision=precision), knobs_for=kernels.append)
        assert {kernel.family for kernel in kernels} == {FusedAttention}
        return built

    def check(name, feeds, precision="f32", shift=0, tolerance=2e-5):
        found, expected = run_poisoned(module(precision), feeds, name, shift), GRAPHS[name].reference(feeds)
        np.testing.assert_allclose(found["y"], expected["y"], tolerance, tolerance, strict=True)

    return check


def feeds_for(name, queries, keys):
    return attention_feeds(np.random.default_rng([queries, keys]), GRAPHS[name], queries=queries, keys=keys)


@pytest.mark.parametrize("name", GRAPHS)
def test_remainders_of_queries_and_keys(check, name):
    for queries, keys, shift in ((1, 0, 0), (1, 1, 0), (3, 300, 0), (8, 0, 0), (17, 32, 0), (35, 70, 0), (9, 33, 1)):
        check(name, feeds_for(name, queries, keys), shift=shift)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 4e-3), ("bf16", 3e-2)])
def test_on_tensor_cores(check, precision, tolerance):
    for queries, keys, shift in ((8, 0, 0), (35, 70, 0), (9, 33, 1)):
        check("causal", feeds_for("causal", queries, keys), precision, shift, tolerance)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("queries", [1, 8])
def test_nan_and_infinity_spread_as_written_even_from_masked_keys(check, name, queries):
    for operand, value, place in (("q", np.nan, 0), ("k", np.inf, -1), ("k", np.nan, 0), ("v", -np.inf, -1)):
        feeds = feeds_for(name, queries, 40)
        feeds[operand].flat[place] = value
        if name == "bias":
            feeds["mask"][..., 30:] = -np.inf
        check(name, feeds)


@pytest.mark.parametrize("queries", [2, 8])
def test_masked_rows_and_steps_and_large_values(check, queries):
    for penalty in (-np.inf, np.finfo(np.float32).min):
        feeds = feeds_for("bias", queries, 70)
        feeds["mask"][0, 0, :, :40] = feeds["mask"][1, 0, 1] = penalty
        check("bias", feeds)
    feeds = feeds_for("causal", queries, 70)
    feeds["q"][:], feeds["v"][:] = 0, 3e38
    check("causal", feeds)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_other_knobs_and_no_bank_conflicts(shim, precision):
    def last_for_many_queries(kernel):
        return [k for k in kernel.family().candidate_knobs(kernel.workload, kernel.machine) if k.height > 1][-1]

    graph, target = attention(20, 40, 64, 64, "padding", heads=1), resolve_target("cuda", precision=precision)
    module, results = build_graphs({"wide": graph}, target, knobs_for=last_for_many_queries), {}
    feeds = attention_feeds(np.random.default_rng(0), graph)
    assert shim.bank_conflicts(lambda: results.update(run_poisoned(module, feeds))) == 0
    np.testing.assert_allclose(results["y"], graph.reference(feeds)["y"], atol=2e-5 if precision == "f32" else 5e-3)
