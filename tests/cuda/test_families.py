"""Every family of fixed size against the numpy reference, with its default knobs and with others."""

import random
from collections import defaultdict

import pytest
from support.gpu import build_graphs, run_poisoned
from support.gpu_layers import layers
from support.random_graphs import assert_same_outputs, random_graph

from opkiln.schedules.cuda import FAMILIES


def check(cases, knobs_for=None):
    module = build_graphs({name: graph for name, (graph, _) in cases.items()}, knobs_for=knobs_for)
    for name, (graph, feeds) in cases.items():
        expected = graph.reference(feeds)
        for shift in (0, 1):
            assert_same_outputs(run_poisoned(module, feeds, name, shift), expected, f"{name}, shifted by {shift}")


def candidates(kernel):
    return list(kernel.family().candidate_knobs(kernel.workload, kernel.machine))


def test_default_knobs_of_every_family(device):
    used = defaultdict(list)
    check(layers(), lambda kernel: used[kernel.family].append(kernel))
    assert set(used) == set(FAMILIES)
    assert all(candidates(kernel)[0] == kernel.knobs for kernels in used.values() for kernel in kernels)


@pytest.mark.parametrize("seed", range(2))
def test_other_knobs(device, seed):
    rng = random.Random(seed)
    check(layers(), lambda kernel: rng.choice(candidates(kernel)))


def test_every_team_size(device):
    graph, feeds = layers()["short_rows_float32"]
    for size in range(1, 9):
        check({"rows": (graph, feeds)}, lambda kernel, size=size: candidates(kernel)[size])


def test_random_graphs(device):
    check({f"seed{seed}": random_graph(seed, steps=6) for seed in range(20, 28)})
