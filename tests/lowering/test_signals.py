"""Convolutions along a signal by Winograd's method, alone and in bands, at fixed and open lengths."""

from dataclasses import replace

import numpy as np
import pytest
from support.compiled import compile_graph, run_all_fenced, run_compiled
from support.lowered import assert_right_on_any_threads, families_of, host_with, lowered
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.graph import Calling, Graph, constant
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.segments import FromSegments, ToSegments
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.functions import LeakyRelu
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.program import OpenBands
from opkiln.schedules.cpu.banding import BandCounts, BandKnobs
from opkiln.schedules.cpu.segments import line_basis
from opkiln.schedules.cpu.winograd_bases import POINT_COUNTS
from opkiln.schedules.sizes import dimension
from opkiln.targets.machines import X86_AVX2
from opkiln.tuning_file.records import kernel_key


def conv(s, x, outputs, taps, dilation=1, stride=1, pads=None):
    pads = pads or ((taps - 1) * dilation // 2,) * 2
    op = Conv(Sliding((1, stride), (1, dilation), ((0, 0), pads)))
    return s.add(op, x, *s.parameters(x, (outputs, 1, taps, x.shape[3])))


def residual(s, x, taps, dilation):
    return s.add(Add(), conv(s, s.add(LeakyRelu(0.1), x), x.shape[3], taps, dilation), x)


def vocoder(s, length=150, taps=11):
    x = s.input(1, 1, length, 64)
    op = ConvTranspose(Sliding((1, 2), pads=((0, 0), (1, 1))))
    x = s.add(op, x, *s.parameters(x, (24, 1, 4, 64)))
    return s.add(Add(), residual(s, residual(s, x, 3, 1), 5, 3), residual(s, x, taps, 2))


def with_open_length(graph, longest):
    (x,) = graph.inputs
    shape = dimension("batch", 0, 3), 1, dimension("length", 1, longest), x.shape[3]
    opened = Graph([replace(x, shape=shape)], calling=Calling(dims=("batch", "length")))
    made = {x: opened.inputs[0]}
    for node in graph.nodes:
        made[node.output] = opened.add(node.op, *(made.get(t, t) for t in node.inputs), like=node.output)
    opened.outputs = {name: made[y] for name, y in graph.outputs.items()}
    return opened


def in_bands_of(size):
    """Of about that many bytes."""

    def knobs_for(kernel):
        return BandKnobs(-(-kernel.workload.bytes_between // size)) if kernel.family is BandCounts else None

    return knobs_for


def assert_close(found, wanted):
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4)


@pytest.mark.parametrize("points", POINT_COUNTS)
def test_the_transforms_convolve_and_those_of_the_inputs_are_exact(points):
    rng = np.random.default_rng(0)
    for size in range(2, points):
        basis, x, w = line_basis(size, points + 1 - size), rng.normal(size=points), rng.normal(size=points + 1 - size)
        np.testing.assert_allclose(basis.outputs @ (basis.weights @ w * (basis.inputs @ x)), np.correlate(x, w))
        assert np.array_equal(basis.inputs, basis.inputs.astype(np.float32))


def test_a_residual_stack_is_only_its_convolutions_and_runs_as_one_chain():
    s = Sketch()
    graph, feeds = s.finish(vocoder(s, length=3000))
    function = lowered(graph, host_with().variants[0], in_bands_of(1))
    assert families_of(function) == ["winograd_1d", "product", "winograd_1d"] * 4
    assert [len(step.stages) for step in function.steps] == [12]
    assert function.workspace_bytes + function.scratch_bytes < graph.outputs["y0"].nbytes
    assert_right_on_any_threads(graph, feeds, host_with(), in_bands_of(1))


def test_open_lengths_run_whole_or_in_bands():
    s = Sketch()
    graph = with_open_length(s.finish(vocoder(s, taps=7))[0], 1 << 20)
    target, (x,) = host_with(l2_bytes=1 << 20), graph.inputs
    assert [type(step) for step in lowered(graph, target.variants[0], in_bands_of(60_000)).steps] == [OpenBands]
    shapes = [(0, 9), *((1, n) for n in range(1, 22)), (3, 40), (3, 500), (1, 1501), (2, 2048)]
    calls = [(None, {x.name: s.numbers.normal(size=(n, 1, length, 64)).astype(np.float32)}) for n, length in shapes]
    module = compile_graph(graph, target, knobs_for=in_bands_of(60_000))
    for (_, feeds), alone, shared in zip(calls, *(run_all_fenced(module, calls, n) for n in (1, 5)), strict=True):
        assert_close(alone, graph.reference(feeds))
        assert all(shared[name].tobytes() == alone[name].tobytes() for name in alone)


@pytest.mark.parametrize(
    ("taps", "dilation", "stride", "pads"),
    [(7, 5, 1, (30, 0)), (3, 1, 1, (40, 33)), (9, 1, 2, (1, 4)), (16, 1, 1, (0, 0))],
)
def test_outliers_spoil_only_their_own_windows(taps, dilation, stride, pads):
    s = Sketch()
    x = s.input(2, 1, 1203, 20)
    y = conv(s, s.add(LeakyRelu(0.5), x), 37, taps, dilation, stride, pads)
    op, (_, w, _) = s.graph.nodes[-1].op, s.graph.nodes[-1].inputs
    w.data[:, :, 1] = 0  # which even the largest number must not pass
    graph, feeds = s.finish(y, s.add(Add(), x, x))
    assert families_of(lowered(graph, host_with().variants[0])).count("winograd_1d") == 2

    marked = s.numbers.random(x.shape[:3]) < 0.02
    marked[0, 0, 0] = marked[1, 0, -1] = marked[1, 0, 500:600] = True
    signals = [feeds[x.name].copy() for _ in range(6)]
    for signal, value in zip(signals, (np.nan, np.inf, 1e9, -9999, 3000, -3e37), strict=True):
        signal[marked, s.numbers.integers(20)] = value
    results = run_all_fenced(compile_graph(graph), [(None, {x.name: signal}) for signal in signals], threads=3)
    for signal, result in zip(signals, results, strict=True):
        found, wanted = (next(iter(each.values())) for each in (result, graph.reference({x.name: signal})))
        window = np.ones((1, 1, taps, 1))
        window[:, :, 1] = not np.isfinite(signal).all()
        holds = op.multiply(marked[..., None].astype(float), window)[..., 0] > 0
        np.testing.assert_allclose(found[~holds], wanted[~holds], rtol=0, atol=3e-4)
        largest = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(found[holds], wanted[holds], rtol=0, atol=1e-4 * largest)


def test_ordinary_signals_are_not_summed_directly_even_at_their_ends():
    s = Sketch()
    graph, feeds = s.finish(vocoder(s, length=701))
    primitives = primitive_graph(graph, X86_AVX2)
    values = primitives.evaluate(feeds)
    ends = [node for node in primitives.nodes if isinstance(node.op, FromSegments)]
    assert [node.op.spoiled(values[node.inputs[0]]).sum() for node in ends] == [0] * 4


@pytest.mark.parametrize("target", ["host", "arm64-neon"])
def test_each_kernel_matches_its_reference_beside_outliers(target):
    s = Sketch()
    x = s.input(1, 1, 603, 24)
    s.values[x][0, 0, 5, 3], s.values[x][0, 0, -1, 0] = np.nan, np.inf
    graph, feeds = s.finish(residual(s, x, 5, 2))
    primitives = primitive_graph(graph, X86_AVX2)
    values = primitives.evaluate(feeds)
    transforms = [node for node in primitives.nodes if isinstance(node.op, ToSegments | FromSegments)]
    assert len(transforms) == 2
    for node in transforms:
        inputs = {t: replace(t, name=f"x{i}") for i, t in enumerate(node.inputs) if t.data is None}
        alone = Graph(list(inputs.values()))
        alone.outputs = {"y": alone.add(node.op, *(inputs.get(t, t) for t in node.inputs))}
        found = run_compiled(alone, {named.name: values[t] for t, named in inputs.items()}, target)
        assert_same_outputs(found, {"y": values[node.output]})


def test_every_kernel_and_chain_has_a_tuning_key_of_its_own():
    s, tunables = Sketch(), []
    lowered(s.finish(vocoder(s, length=3000))[0], host_with().variants[0], tunables.append)
    assert {each.family.name for each in tunables} == {"winograd_1d", "product", "bands"}
    assert len({kernel_key(each) for each in tunables}) == len(set(tunables))


def test_weights_that_are_not_finite_are_not_transformed():
    s, weights = Sketch(), np.ones((32, 1, 5, 32), np.float32)
    weights[0, 0, 0, 0] = np.inf
    assert families_of(lowered(s.finish(s.add(Conv(), s.input(1, 1, 600, 32), constant(weights)))[0])) == ["product"]
