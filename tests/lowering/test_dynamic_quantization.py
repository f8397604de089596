"""Bytes whose zero point only a call knows are multiplied by the byte dot instructions, exactly."""

from functools import cache

import numpy as np
import pytest
from support.compiled import compile_graph, run_all_fenced, run_compiled
from support.conformance import side_by_side
from support.lowered import lowered
from support.onnx_models import in_onnx_runtime, model_of, random_feeds

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest
from opkiln.schedules.problems import Contraction, Product
from opkiln.targets.machines import ARM64_DOTPROD, X86_AVX512_VNNI

_rng = np.random.default_rng(0)
CONSTANTS = {
    "signed": _rng.integers(-128, 128, (70, 35), np.int8),
    "other": _rng.integers(-128, 128, (70, 35), np.int8),
    "unsigned": _rng.integers(0, 256, (70, 35), np.uint8),
    "levels": _rng.integers(0, 256, 35, np.uint8),
    "steps": _rng.uniform(0.01, 0.02, 35).astype(np.float32),
    "taps": _rng.integers(0, 256, (33, 6, 3, 2), np.uint8),
    "halves": _rng.integers(0, 256, (6, 3, 3, 3), np.uint8),
    "level": np.uint8(91),
    "middle": np.uint8(128),
}
ROWS, IMAGE = "float[2,5,70] x", "float[2,6,7,9] x"
OWN_RANGE = "q, s, z = DynamicQuantizeLinear(x)"
CASES = {
    "int8": (ROWS, f"{OWN_RANGE} y = MatMulInteger(q, signed, z)"),
    "uint8": (ROWS, f"{OWN_RANGE} y = MatMulInteger(q, unsigned, z, levels)"),
    "signed-rows": ("int8[3,70] q, int8 z", "y = MatMulInteger(q, signed, z)"),
    "padded": (IMAGE, f"{OWN_RANGE} y = ConvInteger<pads=[1,0,2,1], strides=[2,1]>(q, taps, z, level)"),
    "grouped": (IMAGE, f"{OWN_RANGE} y = ConvInteger<pads=[1,1,1,1], group=2>(q, halves, z, middle)"),
}
TARGETS = ["host", "x86-avx2", "arm64-i8mm"]


@cache
def imported(inputs, body):
    model = model_of(f"({inputs}) => (y) {{ {body} }}", 19, **CONSTANTS)
    return model, read_onnx(model, SizeRequest(), print), random_feeds(model)


def problems_of(graph, machine, kind):
    return [p for call in lowered(graph, machine).calls if isinstance(p := call.kernel.workload.problem, kind)]


@pytest.mark.parametrize("machine", [X86_AVX512_VNNI, ARM64_DOTPROD], ids=lambda machine: machine.name)
@pytest.mark.parametrize("name", CASES)
def test_both_operands_stay_bytes(name, machine):
    (product,) = problems_of(imported(*CASES[name])[1], machine, Product)
    assert product.x.dtype.is_byte and product.w_dtype == "int8"


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_those_of_the_definition(target):
    cases = {name: imported(*case) for name, case in CASES.items()}
    for name in ("uint8", "padded", "grouped"):  # ONNX Runtime's sums with int8 weights may saturate
        model, graph, feeds = cases[name]
        np.testing.assert_array_equal(graph.reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"])
    graph, feeds = side_by_side({name: case[1:] for name, case in cases.items()})
    np.testing.assert_equal(run_compiled(graph, feeds, target), graph.reference(feeds))


def test_each_row_may_have_its_own_zero_point():
    _, graph, feeds = imported("uint8[3,70] q, uint8[3] z", "y = MatMulInteger(q, signed, z)")
    wanted = (feeds["q"].astype(np.int32) - feeds["z"][:, None]) @ CONSTANTS["signed"]
    np.testing.assert_array_equal(run_compiled(graph, feeds)["y"], wanted)


def test_projections_of_one_tensor_share_its_quantization():
    one, two = (f"com.microsoft.DynamicQuantizeMatMul(x, {w}, steps)" for w in ("signed", "other"))
    _, graph, _ = imported(ROWS, f"a = {one}  b = {two}  y = Max(a, b)")
    assert len(problems_of(graph, ARM64_DOTPROD, Contraction)) == 1
    outputs = [call.kernel.workload.epilogue.output.dtype for call in lowered(graph, ARM64_DOTPROD).calls]
    assert sum(dtype.is_byte for dtype in outputs) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_the_range_is_found_wherever_its_ends_lie(target):
    model = model_of(f"(float[rows,300] x) => (q, s, z) {{ {OWN_RANGE} }}", 19)
    graph = read_onnx(model, SizeRequest(dims={"rows": (1, 8)}), print)
    rng, samples = np.random.default_rng(1), []
    for rows, low, high in [(1, -1, 3), (5, 2, 7), (8, -7, -2), (3, 0, 0), (2, -1e-41, 1e-40), (7, -1e30, 1e29)]:
        for place in (0, 151, -1):
            x = rng.uniform(low / 2, high / 2, (rows, 300)).astype(np.float32)
            x.flat[place], x.flat[-place // 2 + 1] = low, high
            samples.append({"x": x})
    ties = (np.arange(600).reshape(2, 300) % 511 / 2 * 0.3).astype(np.float32)
    odd = [np.where(ties == ties[1, 7], np.float32(value), ties) for value in (np.nan, -np.nan, np.inf, -np.inf)]
    samples += [{"x": x} for x in (ties, *odd)]
    results = run_all_fenced(compile_graph(graph, target), [(None, feeds) for feeds in samples], threads=2)
    for feeds, found in zip(samples, results, strict=True):
        np.testing.assert_equal(found, graph.reference(feeds))
        if 1e-30 < np.ptp(feeds["x"]) < np.inf:
            np.testing.assert_equal(found, in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("target", TARGETS)
def test_any_run_time_scale_divides_exactly(target):
    model = model_of("(float[4100] x, float s, int8 z) => (y) { y = QuantizeLinear(x, s, z) }", 19)
    graph, rng, samples = read_onnx(model, SizeRequest(), print), np.random.default_rng(2), []
    all_ones = np.nextafter(np.float32(2), np.float32(1))  # whose reciprocal is the hardest to round
    scales = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -3e-42, 1.2e-38, 3.4e38, -1e36, all_ones, 1]
    for scale in np.float32([*scales, *np.exp(rng.uniform(-20, 20, 40))]):
        with np.errstate(all="ignore"):
            halves = ((np.arange(584) - 292.5) * scale).astype(np.float32)
        beside = (halves.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
        odd = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-45, -1e-45, 1, -1, 1e-30])
        samples.append({"x": np.concatenate([odd, beside.ravel()]), "s": scale, "z": rng.integers(-128, 128, (), "i1")})
    results = run_all_fenced(compile_graph(graph, target), [(None, feeds) for feeds in samples])
    for feeds, found in zip(samples, results, strict=True):
        np.testing.assert_array_equal(found["y"], graph.reference(feeds)["y"], f"at the scale {feeds['s']}")
