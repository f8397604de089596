"""Products on tensor cores, against the reference on operands that are rounded as the precision says."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.gpu import build_graphs, run_poisoned
from support.onnx_models import model_of, weights
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.graph import constant
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.passes import optimize
from opkiln.schedules.cuda import SharedTiles, Streams, TensorCores
from opkiln.schedules.cuda.matrix_tiles import MatrixKnobs
from opkiln.schedules.problems import Product
from opkiln.targets.machines import Gpu
from opkiln.targets.table import resolve_target


@pytest.fixture(autouse=True)
def products_stand_alone(monkeypatch):
    """These are so small that the conversion of their input would feed them."""
    monkeypatch.setattr("opkiln.codegen.lowering.feeding._CYCLES_SAVED", -np.inf)


def rounded(values, precision):
    if precision == "tf32":  # 11 digits, with ties away from zero
        fraction, exponent = np.frexp(values.astype(np.float64))
        return np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, fraction)) / 2048, exponent).astype(np.float32)
    return values.astype({"f16": np.float16, "bf16": ml_dtypes.bfloat16}[precision]).astype(np.float32)


def product(precision, op, x_shape, w_shape, packed=True):
    """The graph, its inputs and its outputs."""
    if precision == "int8":
        s = Sketch("int8")
        graph, feeds = s.finish(
            s.compute(op, x := s.input(*x_shape), *s.parameters(x, w_shape, op.outputs_axis % len(w_shape)))
        )
        return graph, feeds, graph.reference(feeds)

    def made(convert):
        s = Sketch()
        x, w = s.input(*x_shape), constant(convert(s.constant(*w_shape).data)) if packed else s.input(*w_shape)
        graph, feeds = s.finish(s.add(op, x, w))
        return graph, {name: convert(values) for name, values in feeds.items()}

    reference, inputs = made(lambda values: rounded(values, precision))
    return *made(np.asarray), reference.reference(inputs)


def products(precision):
    cases = {
        "dense": product(precision, MatMul(), (37, 200), (200, 44)),
        "odd": product(precision, MatMul(), (17, 35), (35, 9)),
        "grouped": product(precision, Conv(Sliding((2, 1)), 2), (2, 7, 5, 12), (36, 3, 2, 6)),
    }
    if precision != "int8":
        cases["two_inputs"] = product(precision, MatMul(), (2, 19, 52), (2, 52, 20), packed=False)
    return cases


def built(cases, precision, knobs_for):
    def choose(kernel):
        assert kernel.family in (Streams, TensorCores)
        return knobs_for(kernel) if kernel.family is TensorCores else None

    target = resolve_target("cuda", precision=precision.replace("int8", "f32"))
    return build_graphs({name: graph for name, (graph, *_) in cases.items()}, target, knobs_for=choose)


@pytest.mark.parametrize("precision", ["int8", "tf32", "f16", "bf16"])
def test_products_with_any_candidate(device, precision):
    cases, rng = products(precision), random.Random(precision)
    module = built(cases, precision, lambda k: rng.choice([*k.family().candidate_knobs(k.workload, k.machine)]))
    for name, (_, feeds, expected) in cases.items():
        for shift in (0, 1):
            assert_same_outputs(run_poisoned(module, feeds, name, shift), expected, f"{name}, shifted by {shift}")


LARGE = MatrixKnobs(16, rows=4, columns=2, row_warps=2, column_warps=4, slices=1, units=2, stages=3)
SLICED = MatrixKnobs(16, rows=1, columns=1, row_warps=2, column_warps=1, slices=4, units=1, stages=4)


@pytest.mark.parametrize(
    ("precision", "packed", "knobs"),
    [
        ("int8", True, LARGE),
        ("int8", True, replace(SLICED, slices=1)),
        ("tf32", False, SLICED),
        ("f16", False, replace(LARGE, units=1)),
        ("bf16", True, SLICED),
    ],
)
def test_the_ring_wraps_and_no_banks_conflict(shim, precision, packed, knobs):
    _, feeds, expected = case = product(precision, MatMul(), (130, 336), (336, 132), packed)
    module, results = built({"product": case}, precision, lambda _: knobs), {}
    assert shim.bank_conflicts(lambda: results.update(run_poisoned(module, feeds))) == 0
    assert_same_outputs(results, expected)


def test_without_the_swizzle_banks_conflict(shim, monkeypatch):
    monkeypatch.setattr("opkiln.schedules.cuda.tensor_cores.swizzled", lambda row, column, n, *_: row * n + column)
    _, feeds, _ = case = product("int8", MatMul(), (32, 128), (128, 16))
    module = built({"product": case}, "int8", lambda _: SLICED)
    assert shim.bank_conflicts(lambda: run_poisoned(module, feeds)) > 0


def with_unsigned_weights():
    def made(build):
        s = Sketch("uint8", seed=3)
        return s.finish(build(s))

    return {
        "dense": made(lambda s: s.dense(s.input(19, 80), 36)),
        "padded": made(lambda s: s.conv(s.conv(s.input(2, 7, 6, 16), 32), 40, size=3, stride=2, pad=1)),
    }


def product_families(graph):
    calls = lower(optimize(graph), Gpu()).calls
    return {call.kernel.family for call in calls if isinstance(call.kernel.workload.problem, Product)}


def test_weights_that_do_not_fit_int8_take_an_offset_where_the_product_is_large(device, monkeypatch):
    cases, s = with_unsigned_weights(), Sketch("uint8", seed=3)
    assert product_families(s.finish(s.dense(s.input(256, 512), 256))[0]) == {TensorCores}
    assert all(SharedTiles in product_families(graph) for graph, _ in cases.values())
    monkeypatch.setattr("opkiln.codegen.lowering.byte_products._LEAST_GPU_WORK_TO_OFFSET", 0)
    module = build_graphs({name: graph for name, (graph, _) in cases.items()})
    for name, (graph, feeds) in cases.items():
        assert product_families(graph) == {TensorCores}
        for shift in (0, 1):
            assert_same_outputs(run_poisoned(module, feeds, name, shift), graph.reference(feeds), name)


def test_older_architectures_multiply_bytes_without_tensor_cores(shim):
    (graph, feeds, expected), kernels = products("int8")["dense"], []
    module = build_graphs({"dense": graph}, resolve_target("cuda", arch="sm_75,sm_90"), knobs_for=kernels.append)
    assert kernels[-1].family is SharedTiles
    assert_same_outputs(run_poisoned(module, feeds), expected)


@pytest.mark.parametrize(("name", "precision"), [("float16", "f16"), ("bfloat16", "bf16")])
def test_a_half_precision_model_multiplies_in_its_own_type(name, precision):
    def precisions(text, machine):
        model = model_of(f"({name}[5, 32] x) => ({name}[5, 16] y) {{ {text} }}", w=weights(32, 16).astype(name))
        function = lower(optimize(read_model(model, SizeRequest(), print)), machine)
        return [p.precision for call in function.calls if isinstance(p := call.kernel.workload.problem, Product)]

    widened = "a = Cast<to = 1>(x)\nb = Cast<to = 1>(w)\nc = MatMul(a, b)\ny = CastLike(c, x)"
    assert precisions("y = MatMul(x, w)", Gpu()) == [precision]
    assert precisions("y = MatMul(x, w)", Gpu(architectures=("sm_75",))) == precisions(widened, Gpu()) == ["f32"]
