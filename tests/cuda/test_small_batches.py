"""Fewer launches, and launches side by side."""

import random

import pytest
from support.gpu import build_graphs
from support.random_graphs import Sketch, assert_same_outputs, random_graph

import opkiln
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.arithmetic import Add, HardSigmoid, Mul
from opkiln.codegen.ops.pooling import Mean, Pool
from opkiln.codegen.passes import optimize
from opkiln.gpu.checking import staged
from opkiln.schedules.cuda import FedTiles
from opkiln.targets.machines import Gpu


def replayed(module, feeds, name, shift=0):
    """The outputs of a captured graph."""
    with staged(module, name, feeds, shift) as (stream, call, results), stream.captured(call.enqueue) as replay:
        replay()
        call.finish()
        return results()


def separable(s):
    return s.conv(s.conv(s.input(1, 7, 9, 24), 24, size=3, groups=24, stride=2, pad=1), 10)


def excited(s):
    x = s.input(1, 5, 7, 72)
    gate = s.compute(HardSigmoid(0.2, 0.5), s.conv(s.conv(s.compute(Mean((1, 2)), x), 18), 72))
    return s.conv(s.compute(Mul(), x, gate), 16)


def pooled(s):
    return s.conv(s.add(Pool("max", (2, 2)), s.input(2, 3, 4, 7)), 9)


def squeezed(s):
    return s.dense(s.dense(s.input(2, 100), 12), 50)


def branches(s):
    x = s.input(1, 6, 6, 8)
    parts = s.conv(x, 8), s.conv(s.conv(x, 4), 8, size=3, pad=1), s.conv(s.conv(x, 4), 4, size=3, pad=1)
    return s.compute(Add(), s.concat(3, *parts), s.conv(x, 20))


def case(build, dtype="float32"):
    s = Sketch(dtype)
    return s.finish(build(s))


def test_small_layers_feed_the_product_after_them(device):
    wanted = [(separable, "float32", 1), (separable, "int8", 1), (separable, "uint8", 1), (excited, "float32", 2)]
    wanted += [(pooled, "float32", 1), (squeezed, "float32", 1), (squeezed, "int8", 1)]
    cases, rng = {f"{build.__name__}_{dtype}": case(build, dtype) for build, dtype, _ in wanted}, random.Random(0)
    for (name, (graph, _)), (*_, count) in zip(cases.items(), wanted, strict=True):
        assert [call.kernel.family for call in lower(optimize(graph), Gpu()).calls].count(FedTiles) == count, name
    graphs = {name: graph for name, (graph, _) in cases.items()}
    module = build_graphs(graphs, knobs_for=lambda k: rng.choice([*k.family().candidate_knobs(k.workload, k.machine)]))
    for name, (graph, feeds) in cases.items():
        for shift in (0, 1):
            assert_same_outputs(replayed(module, feeds, name, shift), graph.reference(feeds), name)


def test_a_capture_keeps_independent_kernels_apart(shim):
    cases = {"branches": case(branches), **{f"seed{seed}": random_graph(seed, steps=8) for seed in range(3)}}
    module, before = build_graphs({name: graph for name, (graph, _) in cases.items()}), shim.overlaps
    for name, (graph, feeds) in cases.items():
        assert_same_outputs(replayed(module, feeds, name), graph.reference(feeds), name)
    expected = sum(call.beside_previous for graph, _ in cases.values() for call in lower(optimize(graph), Gpu()).calls)
    assert shim.overlaps - before == expected >= 5


def test_a_missing_join_and_a_missing_dependency_are_caught(shim, monkeypatch):
    graph, feeds = case(lambda s: s.compute(Mean((1, 2)), s.conv(s.input(1, 3, 3, 4), 4)))
    monkeypatch.setattr("opkiln.codegen.lowering.overlap._levels", lambda launches: [launches])
    for edit, fault in (("", "race for global"), ("/level.join/d", "has not been joined")):
        monkeypatch.setenv("SHIM_EDIT", edit)
        with pytest.raises(opkiln.Error, match=fault):
            replayed(build_graphs({"serial": graph}), feeds, "serial")
