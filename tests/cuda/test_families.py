"""Every family of fixed size against the numpy reference and the plain expression, with default and other knobs."""

import random

import pytest
from support.gpu import build_graphs, run_poisoned
from support.gpu_layers import layers
from support.random_graphs import assert_same_outputs, random_graph

from opkiln.schedules import cuda
from opkiln.schedules.cuda import FAMILIES, Streams


def build(cases, knobs_for=None):
    return build_graphs({name: graph for name, (graph, _) in cases.items()}, knobs_for=knobs_for)


def check(cases, module):
    for name, (graph, feeds) in cases.items():
        expected = graph.reference(feeds)
        for shift in (0, 1):
            assert_same_outputs(run_poisoned(module, feeds, name, shift), expected, f"{name}, shifted by {shift}")


def candidates(kernel):
    return list(kernel.family().candidate_knobs(kernel.workload, kernel.machine))


@pytest.fixture(scope="module")
def defaults(device):
    """The layers' module with default knobs, and its kernels."""
    kernels = []
    module = build(layers(), kernels.append)
    assert {kernel.family for kernel in kernels} == set(FAMILIES)
    return module, kernels


def test_default_knobs_of_every_family(defaults):
    module, kernels = defaults
    check(layers(), module)
    assert all(candidates(kernel)[0] == kernel.knobs for kernel in kernels)


def test_each_fast_family_equals_the_plain_expression_under_the_general_schedule(defaults, monkeypatch):
    (fast, _), cases, kernels = defaults, layers(), []
    monkeypatch.setattr(cuda, "FAMILIES", (Streams,))
    plain = build(cases, kernels.append)
    assert {kernel.family for kernel in kernels} == {Streams}
    for name, (_, feeds) in cases.items():
        assert_same_outputs(run_poisoned(fast, feeds, name), run_poisoned(plain, feeds, name), name)


@pytest.mark.parametrize("seed", range(2))
def test_other_knobs(device, seed):
    rng, cases = random.Random(seed), layers()
    check(cases, build(cases, lambda kernel: rng.choice(candidates(kernel))))


def test_every_team_size(device):
    cases = {"rows": layers()["short_rows_float32"]}
    for size in range(1, 9):
        check(cases, build(cases, lambda kernel, size=size: candidates(kernel)[size]))


def test_random_graphs(device):
    cases = {f"seed{seed}": random_graph(seed, steps=6) for seed in range(20, 28)}
    check(cases, build(cases))
