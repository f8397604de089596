"""A float convolution by Winograd's method keeps each outlier within the windows that hold it."""

from dataclasses import replace

import numpy as np
import pytest
from support.compiled import compile_graph, run_all_fenced, run_compiled
from support.lowered import families_of, host_with, lowered
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.graph import Graph, constant
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.winograd import FromTiles, ToTiles
from opkiln.codegen.ops.arithmetic import Add, Clamp
from opkiln.codegen.ops.products import Conv
from opkiln.targets.machines import X86_AVX2
from opkiln.targets.table import resolve_target


def with_outliers(clean):
    """Images, each with the pixels that hold an outlier: scattered ones in one channel, and a corner in all."""
    rng = np.random.default_rng(0)
    for value in (np.nan, np.inf, -np.inf, 1e9, -9999, -3e37):
        scattered, corner = rng.random(clean.shape[:3]) < 0.05, np.zeros(clean.shape[:3], bool)
        corner[:, : clean.shape[1] // 2, rng.integers(1, clean.shape[2] - 1) :] = True
        for marked, channels in ((scattered, rng.integers(clean.shape[3])), (corner, slice(None))):
            image = clean.copy()
            image[marked, channels] = value
            yield image, marked


def narrowest_panels(kernel):
    return replace(kernel.knobs, vectors=1) if kernel.family.name == "product" else None


@pytest.mark.parametrize(
    ("shape", "outputs", "pad", "size", "target", "knobs_for"),
    [
        ((2, 27, 22, 20), 21, 1, 4, host_with(), None),
        ((2, 30, 58, 12), 37, 0, 4, host_with(l2_bytes=16 << 10), narrowest_panels),
        ((2, 3, 61, 40), 40, 1, 2, host_with(), None),
        ((1, 26, 26, 16), 7, 1, 4, resolve_target("x86-sse2"), None),
    ],
)
def test_outliers_spoil_only_their_own_windows(shape, outputs, pad, size, target, knobs_for):
    s = Sketch()
    x = s.input(*shape)
    y = s.conv(x, outputs, size=3, pad=pad)
    graph, feeds = s.finish(s.add(Add(), y, s.input(*y.shape)))
    calls = lowered(graph, target.variants[0]).calls
    assert {call.kernel.workload.problem.size for call in calls if call.kernel.family.name == "winograd"} == {size}

    cases = list(with_outliers(feeds[x.name]))
    module = compile_graph(graph, target, knobs_for=knobs_for)
    results = run_all_fenced(module, [(None, feeds | {x.name: image}) for image, _ in cases], threads=3)
    usual = np.abs(*graph.reference(feeds).values()).mean()
    for (image, marked), result in zip(cases, results, strict=True):
        (found,), (wanted,) = result.values(), graph.reference(feeds | {x.name: image}).values()
        holds = graph.nodes[0].op.multiply(marked[..., None].astype(float), np.ones((1, 3, 3, 1)))[..., 0] > 0
        np.testing.assert_allclose(found[~holds], wanted[~holds], rtol=0, atol=1e-4 * usual)
        largest = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(found[holds], wanted[holds], rtol=0, atol=1e-4 * largest)


def test_an_outlier_that_meets_only_zero_weights_is_noticed():
    s, weights = Sketch(), np.zeros((16, 3, 3, 16), np.float32)
    weights[:, 2, 2] = np.random.default_rng(0).normal(size=(16, 16))
    x = s.input(1, 26, 26, 16)
    s.values[x][0, 1::4, 1::4] = 1e9
    graph, feeds = s.finish(s.add(Conv(), x, constant(weights)))
    assert "winograd" in families_of(lowered(graph))
    ((found,),) = (result.values() for result in run_all_fenced(compile_graph(graph), [(None, feeds)]))
    np.testing.assert_allclose(found, *graph.reference(feeds).values(), rtol=1e-3, atol=1e-3)


def test_ordinary_activations_are_not_summed_directly():
    s = Sketch()
    x = s.input(1, 40, 40, 16)
    s.values[x][:, 8:20, 6:30] = 0.5
    graph, feeds = s.finish(s.conv(s.add(Clamp(0), s.conv(x, 16, size=3, pad=1)), 8, size=3, pad=1))
    primitives = primitive_graph(graph, X86_AVX2)
    values = primitives.evaluate(feeds)
    spoiled = [node.op.spoiled(values[node.inputs[0]]) for node in primitives.nodes if isinstance(node.op, FromTiles)]
    assert [tiles.sum() for tiles in spoiled] == [0, 0]


def test_each_kernel_matches_its_reference_beside_outliers():
    s = Sketch()
    x = s.input(1, 14, 14, 16)
    s.values[x][0, 5, 6, 3], s.values[x][0, 11, 1, 0] = np.nan, np.inf
    graph, feeds = s.finish(s.conv(x, 21, size=3))
    primitives = primitive_graph(graph, X86_AVX2)
    values, transforms = primitives.evaluate(feeds), 0
    for node in primitives.nodes:
        if isinstance(node.op, ToTiles | FromTiles):
            inputs = {t: replace(t, name=f"x{i}") for i, t in enumerate(node.inputs) if t.data is None}
            alone = Graph(list(inputs.values()))
            alone.outputs = {"y": alone.add(node.op, *(inputs.get(t, t) for t in node.inputs))}
            found = run_compiled(alone, {named.name: values[t] for t, named in inputs.items()})
            assert_same_outputs(found, {"y": values[node.output]})
            transforms += 1
    assert transforms == 2


def test_weights_that_are_not_finite_are_not_transformed():
    s, weights = Sketch(), np.ones((16, 3, 3, 16), np.float32)
    weights[0, 0, 0, 0] = np.inf
    assert families_of(lowered(s.finish(s.add(Conv(), s.input(1, 26, 26, 16), constant(weights)))[0])) == ["product"]
