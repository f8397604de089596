"""Weights of few bits keep their size from the file to the library, and give what their float32 values give."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.compiled import run_compiled
from support.layers import FLOATS, activations, layer
from support.lowered import families_of, lowered
from support.narrow_weights import KINDS, narrow_convolution, narrow_weights
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.open_axes import run_together

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.encodings import encoded_floats, encoded_levels
from opkiln.targets.machines import X86_SSE2
from opkiln.targets.table import Target, resolve_target

DEPTH, COLUMNS = 256, 96


def typed(code, values):
    return values.astype(helper.tensor_dtype_to_np_dtype(code))


def levels(code, low, high, *shape):
    return typed(code, np.random.default_rng(shape).integers(low, high, shape))


def in_blocks(attributes, depth=DEPTH, **others):
    node = f"com.microsoft.MatMulNBits<K={depth}, N={COLUMNS}, bits=4, block_size=32{attributes}>"
    constants = {"q": levels(TensorProto.UINT8, 0, 256, COLUMNS, 8, 16), "steps": weights(COLUMNS, 8), **others}
    part = f"ends = Constant<value_ints=[{depth}]>() part = Slice(x, zero, ends, one)"
    return f"{part} y = {node}(part, {', '.join(constants)})", constants


HALVES = typed(TensorProto.FLOAT16, weights(DEPTH, COLUMNS))
NIBBLES = levels(TensorProto.INT4, -8, 8, DEPTH, COLUMNS)
UNSIGNED_NIBBLES = levels(TensorProto.UINT4, 0, 16, DEPTH, COLUMNS)
PICK = "top = ArgMax<axis=1, keepdims=0>(x)"
# Each has its nodes and its constants.
MODELS = {
    "float16": (
        "w = Cast<to=1>(q) p = MatMul(x, w) s = Mul(p, gain) y = Add(s, gain)",
        {"q": HALVES, "gain": weights(COLUMNS)},
    ),
    "bfloat16": (
        "w = Cast<to=1>(q) y = Gemm<transB=1>(x, w)",
        {"q": typed(TensorProto.BFLOAT16, HALVES.T.astype("f"))},
    ),
    "int8": (
        "w = DequantizeLinear<axis=1>(q, steps) y = MatMul(x, w)",
        {"q": levels(TensorProto.INT8, -128, 128, DEPTH, COLUMNS), "steps": abs(weights(COLUMNS))},
    ),
    "int4": (
        "w = DequantizeLinear<axis=0, block_size=64>(q, steps, zeros) y = MatMul(x, w)",
        {"q": NIBBLES, "steps": weights(4, COLUMNS), "zeros": NIBBLES[:4]},
    ),
    "uint4_table": (
        f"{PICK} y = com.microsoft.GatherBlockQuantized<block_size=32>(q, top, steps, zeros)",
        {"q": UNSIGNED_NIBBLES, "steps": weights(DEPTH, 3), "zeros": UNSIGNED_NIBBLES[:, :3]},
    ),
    "blocks": in_blocks("", DEPTH - 7, zeros=levels(TensorProto.UINT8, 0, 256, COLUMNS, 4)),
    "in_bytes": in_blocks(", accuracy_level=4"),
    "table": (f"{PICK} w = Cast<to=1>(q) y = Gather(w, top)", {"q": HALVES}),
    "block_table": (
        f"{PICK} y = com.microsoft.GatherBlockQuantized<block_size=32>(q, top, steps)",
        {"q": levels(TensorProto.UINT8, 0, 256, DEPTH, COLUMNS // 2), "steps": weights(DEPTH, 3)},
    ),
}


def model_named(name):
    nodes, constants = MODELS[name]
    return model_of(
        f"(float[n,{DEPTH}] x) => (float y) {{ {nodes} }}".replace("float y", "float[n,?] y"),
        21,
        zero=[0],
        one=[1],
        **constants,
    )


def graph_named(name):
    return read_model(model_named(name), SizeRequest(dims={"n": (1, 300)}), print)


@pytest.mark.parametrize("name", MODELS)
def test_constants_are_as_small_as_the_file(name):
    packed = sum(array.nbytes for array in lowered(graph_named(name)).constants)
    assert packed < 1.05 * model_named(name).ByteSize()


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("steps", ["constant", "input"])
def test_tensors_of_a_4_bit_type_stay_packed_in_the_graph(code, steps):
    """With an odd count, the last byte is half used."""
    q, scales = levels(code, 0, 16, 1023, 1001), weights(1023, 4)
    ports = f"(float[1,1023] x{', float[1023,4] steps' * (steps == 'input')}) => (float[1,1001] y)"
    nodes = "w = DequantizeLinear<axis=1, block_size=256>(q, steps) y = MatMul(x, w)"
    model = model_of(f"{ports} {{ {nodes} }}", 21, q=q, **({"steps": scales} if steps == "constant" else {}))
    tracemalloc.start()
    graph = read_model(model, SizeRequest(), print)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert steps == "input" or held < 0.75 * q.size
    feeds = {"x": weights(1, 1023), **({"steps": scales} if steps == "input" else {})}
    expected = feeds["x"] @ (q.astype(np.float64) * scales.repeat(256, 1)[:, :1001])
    np.testing.assert_allclose(graph.reference(feeds)["y"], expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_one_packing_serves_any_number_of_rows():
    calls = [(name, {"x": weights(rows, DEPTH)}) for name in MODELS for rows in (1, 3, 5, 47, 300)]
    results = run_together({name: graph_named(name) for name in MODELS}, calls)
    for (name, feeds), outputs in zip(calls, results, strict=True):
        expected = in_onnx_runtime(model_named(name), feeds)["y"]
        # A tie that rounds the other way moves a sum by one step of its input.
        allowed = (2e-3 if name == "in_bytes" else 1e-5) * abs(expected).max()
        np.testing.assert_allclose(outputs["y"], expected, rtol=0, atol=allowed, err_msg=name)


def test_blocks_of_zeros_and_nan_are_rounded_as_the_reference_does():
    x, graph = weights(4, DEPTH), graph_named("in_bytes")
    x[0], x[1, :32], x[2, 40], x[3, 7] = 0, 1e-42, np.nan, np.inf
    (outputs,) = run_together({"f": graph}, [("f", {"x": x})])
    assert not outputs["y"][0].any() and np.isnan(outputs["y"][2:]).all()
    np.testing.assert_allclose(outputs["y"], graph.reference({"x": x})["y"], atol=1e-3)


@pytest.mark.parametrize("target", ["host", Target(X86_SSE2.name, (X86_SSE2,))], ids=["host", "without-f16c"])
def test_every_finite_float16_is_decoded(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(16, -1)
    graph = layer(MatMul(), activations((16, 16), FLOATS), constant(encoded_floats(halves)))
    assert families_of(lowered(graph)) == ["encoded_product"]
    np.testing.assert_array_equal(run_compiled(graph, {"x": np.eye(16, dtype="f")}, target)["y"], halves)


def test_weights_that_no_kernel_decodes_are_widened():
    infinite, by_row = HALVES.copy(), encoded_levels(NIBBLES.astype("i1"), weights(DEPTH, 1), 0, (1, COLUMNS))
    infinite[5, 5] = np.inf
    for w in (encoded_floats(infinite), by_row):
        graph, feeds = layer(MatMul(), activations((2, DEPTH), FLOATS), constant(w)), {"x": weights(2, DEPTH)}
        assert families_of(lowered(graph)) == ["product"]
        np.testing.assert_allclose(run_compiled(graph, feeds)["y"], graph.reference(feeds)["y"], atol=1e-4)


@pytest.mark.parametrize("target", ["host", "arm64-dotprod"])
def test_a_tied_table_is_stored_once(target):
    rng, feeds = np.random.default_rng(0), {"i": np.int64([[0, -1, 47, 48, 64, -70]])}
    for kind in ("float32", "bfloat16", "4 bits with zero points"):
        table = weights(70, 128) if kind == "float32" else narrow_weights(rng, kind, 70, 128)
        graph = Graph([Tensor("i", (1, 6), "int64")])
        graph.outputs["rows"] = rows = graph.add(Gather(0), constant(table), *graph.inputs)
        graph.outputs["y"] = graph.add(MatMul(), rows, constant(table.transpose()))
        assert len(lowered(graph, resolve_target(target).variants[0]).constants) == 1
        np.testing.assert_array_equal(run_compiled(graph, feeds, target)["rows"], table[feeds["i"]])


def test_only_small_convolutions_are_widened():
    for outputs, family in ((16, "product"), (48, "encoded_product")):
        graph = narrow_convolution(np.random.default_rng(0), "float16", (9, 9), 32, outputs)
        assert families_of(lowered(graph))[-1] == family


def test_a_table_that_differs_in_one_value_is_not_tied():
    table, other, feeds = weights(70, 128), weights(70, 128), {"i": np.int64([69])}
    table[69, 127] = 5
    graph = Graph([Tensor("i", (1,), "int64")])
    graph.outputs["y"] = graph.add(MatMul(), graph.add(Gather(0), constant(table), *graph.inputs), constant(other.T))
    np.testing.assert_allclose(run_compiled(graph, feeds)["y"], graph.reference(feeds)["y"], atol=1e-4)


def test_rows_of_every_kind_of_table():
    rng, indices = np.random.default_rng(0), np.int64([[0, -1, 7], [7, 69, -70]])
    tables = [narrow_weights(rng, kind, 70, 128) for kind in KINDS]
    tables += [narrow_weights(rng, "8 bits by column", 67, 70).transpose(), narrow_weights(rng, "4 bits", 70, 80)]
    graphs = {f"f{i}": layer(Gather(0), constant(t), Tensor("i", (2, 3), "int64")) for i, t in enumerate(tables)}
    results = run_together(graphs, [(name, {"i": indices}) for name in graphs])
    for graph, table, outputs in zip(graphs.values(), tables, results, strict=True):
        np.testing.assert_array_equal(outputs["y"], table[indices])
        assert sum(array.nbytes for array in lowered(graph).constants) < 0.55 * table.nbytes
