"""TFLite files as converters have written them, and files that must be refused."""

import itertools

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.tflite_cases import make
from support.tflite_files import TfliteFile, run_litert

from opkiln.codegen.graph import Quant
from opkiln.codegen.importers import common, read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite.records import OMITTED, FileOperator
from opkiln.errors import Error, UnsupportedModel


@pytest.fixture
def read(tmp_path):
    def read(content, shapes=None, notice=pytest.fail, name="model.tflite"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.bytes())
        return read_model(path, SizeRequest(shapes or {}), notice)

    return read


def unpacked(file):
    return schema.ModelT.InitFromPackedBuf(file.bytes())


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def assert_same_results(graph, file):
    feeds = file.random_inputs(np.random.default_rng(0))
    for name, want in run_litert(file.bytes(), feeds).items():
        np.testing.assert_allclose(graph.reference(feeds)[name], want, atol=1 if want.itemsize == 1 else 1e-4)


def relu(shape=(1, 4), signature=None):
    file = TfliteFile()
    file.add("RELU", [file.input(shape, name="x", signature=signature)], name="y")
    return file


@pytest.mark.parametrize("emptied", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_opcode_field_may_be_left_out(read, emptied):
    file = make("poolings-int8")
    model = unpacked(file)
    for code in model.operatorCodes:
        setattr(code, emptied, 0)
    assert_same_results(read(packed(model)), file)


def test_buffers_may_lie_after_the_flatbuffer(read):
    file = make("convolutions-float32")
    model, start, appended = unpacked(file), 2**14, b""
    for buffer in model.buffers[1:]:
        appended += b"?"  # which leaves the floats unaligned
        buffer.offset, buffer.size = start + len(appended), len(buffer.data)
        appended += buffer.data.tobytes()
        buffer.data = None
    content = packed(model).ljust(start, b"\0") + appended
    assert_same_results(read(content), file)
    with pytest.raises(Error, match="truncated"):
        read(content[:-1])


def test_a_bias_may_name_the_axis_of_its_weights(read):
    file = make("convolutions-int8")
    model = unpacked(file)
    for tensor in model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.INT32:
            (count,), quantization = tensor.shape, tensor.quantization
            quantization.scale, quantization.zeroPoint, quantization.quantizedDimension = [1e-4] * count, [0] * count, 3
    assert_same_results(read(packed(model)), file)


@pytest.mark.parametrize("declared", ["int8", "uint8"])
def test_weight_only_quantization_is_dequantized(read, declared):
    weights, file = np.array([[-127, 5], [64, -1]], np.int8), TfliteFile()
    stored = file.constant(weights.view(declared), declared, Quant((0.5, 0.25), (0, 0), 0))
    file.add("FULLY_CONNECTED", [file.input((1, 2), name="x"), stored, OMITTED], name="y")
    assert read(file).reference({"x": np.float32([[1, 2]])})["y"].tolist() == [[-58.5, 15.5]]


def test_four_bit_weights_are_unpacked(read):
    file = TfliteFile()
    file.add("DEQUANTIZE", [file.constant([0] * 3, "int8", (0.5, 0))], dtype="float32", name="y")
    model = unpacked(file)
    model.subgraphs[0].tensors[0].type, model.buffers[1].data = schema.TensorType.INT4, [0x79, 0x0F]
    assert read(packed(model)).reference({})["y"].tolist() == [-3.5, 3.5, -0.5]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sparse_weights_are_unpacked(read, dtype):
    def level(size=0, segments=None, indices=None):
        if segments is None:
            return schema.DimensionMetadataT(denseSize=size)
        kind, vector = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT
        return schema.DimensionMetadataT(
            schema.DimensionType.SPARSE_CSR, 0, kind, vector(segments), kind, vector(indices)
        )

    file = TfliteFile()
    dense = file.add("DENSIFY", [file.constant(np.arange(1, 13), dtype)], shape=(4, 4), dtype=dtype)
    if dtype == "float16":
        dense = file.add("DEQUANTIZE", [dense], shape=(4, 4), dtype="float32")
    file.add("ADD", [file.input((4, 4), name="x"), dense], "AddOptions", name="y")
    model = unpacked(file)
    sparse = model.subgraphs[0].tensors[0]
    levels = [level(2), level(segments=[0, 2, 3], indices=[0, 1, 1]), level(2), level(2)]  # three of four 2x2 blocks
    sparse.shape, sparse.sparsity = [4, 4], schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
    feeds = {"x": np.zeros((4, 4), np.float32)}
    np.testing.assert_array_equal(read(packed(model)).reference(feeds)["y"], run_litert(packed(model), feeds)["y"])


def test_tensorflows_erf_needs_no_tensorflow(read):
    file = TfliteFile()
    file.add("FlexErf", [file.input((2,), name="x")], name="y", custom=b"")
    np.testing.assert_allclose(read(file).reference({"x": np.float32([1, -0.5])})["y"], [0.8427008, -0.5204999], 1e-6)


def test_an_open_batch_is_one_unless_it_is_pinned(read):
    notices = []
    assert read(relu(signature=(-1, 4)), notice=notices.append).outputs["y"].shape == (1, 4)
    assert len(notices) == 1 and "--shape x=Nx4" in notices[0]
    assert read(relu(signature=(-1, 4)), {"x": (3, 4)}).outputs["y"].shape == (3, 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"open shape \[\?, \?, 4\]; pass --shape x=1xD1x4"),
        ({"x": (1, 2, 5)}, "does not fit input 'x'"),
        ({"x": (2, 4)}, "does not fit input 'x'"),
        ({"z": (1, 2, 4)}, "'z', which is no input of the model; its inputs are 'x'"),
        ({"x": (2**15, 2**14, 4)}, "fewer than 2\\^31"),
    ],
)
def test_shapes_that_cannot_be_used_are_refused(read, shapes, message):
    with pytest.raises(Error, match=message):
        read(relu((1, 1, 4), (-1, -1, 4)), shapes)


def test_outputs_that_share_a_name_stay_apart(read):
    file = relu()
    file.add("NEG", file.inputs, name="y")
    assert list(read(file, name="My Modèle.TFLITE").outputs) == ["y", "y_2"]


def test_every_blocker_is_reported_at_once(read):
    file = TfliteFile()
    x = file.input((1, 4), name="scores")
    kept = file.add("SEGMENT_SUM", [x], dtype="int32", shape=(2,), name="kept")
    file.add("RESHAPE", [x, kept], name="no blocker of its own")
    file.add("Detect", [file.add("RELU", [kept])], custom=b"", name="boxes")
    file.add("WHILE", [x], name="loop")
    file.add("RESHAPE", [x, file.input((2,), "int32", name="dims")], name="flat")
    file.add("QUANTIZE", [x], dtype="int16", quant=(0.1, 3), name="wide")
    file.add("ADD", [x, file.input((3,))], name="sum")
    file.add("UNIDIRECTIONAL_SEQUENCE_LSTM", [x], name="memory")
    with pytest.raises(UnsupportedModel) as refusal:
        read(file)
    reasons = {blocker.node: str(blocker) for blocker in refusal.value.blockers}
    expected = {
        "kept": "depends on the data",
        "boxes": "Detect 'boxes': this custom operator",
        "loop": "names no subgraph",
        "flat": "--data-limit",
        "wide": "quantized to 16 bits",
        "sum": "do not broadcast",
        "memory": "do not fit its inputs",
    }
    assert list(reasons) == list(expected)
    assert all(expected[node] in reasons[node] for node in expected), reasons


def test_an_option_that_is_not_read_is_refused(read):
    file = TfliteFile()
    file.add("SQUARED_DIFFERENCE", [file.input([2])] * 2, "SubOptions", FusedActivationFunction=3)
    with pytest.raises(UnsupportedModel, match="its option FusedActivationFunction is not supported"):
        read(file)


def test_what_a_newer_schema_adds_is_refused(read):
    models = [unpacked(make("fully_connected-int8")) for _ in range(3)]
    newer_field, newer_table, blocks = (model.subgraphs[0] for model in models)
    newer_field.operators[0].builtinOptions.quantSpec = [1]
    newer_table.operators[0].builtinOptionsType = 250
    blocks.tensors[1].quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    reasons = ("option number 6 of FullyConnectedOptions", "table of an unknown kind", "quantized in blocks")
    for model, reason in zip(models, reasons, strict=True):
        with pytest.raises(UnsupportedModel, match=reason):
            read(packed(model))


@pytest.mark.parametrize("offset", [False, True])
def test_strided_slices_take_what_litert_takes(read, offset):
    """With `offset`, LiteRT leaves part of its output unwritten if the length does not fit, which is refused."""
    feeds, compared = {"x": np.arange(4, dtype=np.float32)}, 0
    for *bounds, masks in itertools.product(range(-5, 6, 2), range(-4, 5), (-1, 1, 2), range(3)):
        file, options = TfliteFile(), {"Offset": offset, "BeginMask": masks & 1, "EndMask": masks >> 1}
        inputs = [file.input([4], name="x"), *(file.constant([bound]) for bound in bounds)]
        file.add("STRIDED_SLICE", inputs, "StridedSliceOptions", name="y", **options)
        try:
            actual = read(file).reference(feeds)["y"]
        except UnsupportedModel as refusal:
            assert offset and "does not fit an axis of 4" in str(refusal)
            continue
        assert actual.tolist() == run_litert(file.bytes(), feeds)["y"].tolist(), (bounds, options)
        compared += bool(actual.size)
    assert compared >= 60


@pytest.mark.parametrize("bounds", [(0, 1, 0), (0, 1, -1), (0, np.inf, 1), (np.nan, 1, 1)])
def test_a_range_that_never_ends_is_refused(read, bounds):
    file = TfliteFile()
    file.add("RANGE", [file.constant(bound, "float32") for bound in bounds])
    with pytest.raises(UnsupportedModel, match="do not lead from"):
        read(file)


def test_a_cycle_is_refused(read):
    file = relu()
    file.operators[0] = FileOperator("ADD", (0, 1), (1,))
    with pytest.raises(Error, match=r"has a cycle.*'y'"):
        read(file.bytes(outputs=[1]))


def test_a_huge_constant_is_refused_before_it_is_made(read):
    file = TfliteFile()
    file.add("FILL", [file.constant([2**15, 2**14]), file.constant(1, "float32")], dtype="float32")
    with pytest.raises(UnsupportedModel, match="the limit is 1 GiB"):
        read(file)


def test_too_many_nodes_are_refused(read, monkeypatch):
    monkeypatch.setattr(common, "MAX_NODES", 5)
    with pytest.raises(Error, match="has 6 nodes, and the limit is 5"):
        read(make("convolutions-float32"))


def test_a_file_over_two_gibibytes_is_refused_unread(tmp_path):
    with (tmp_path / "big.tflite").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    with pytest.raises(Error, match="the limit for a model file is 2 GiB"):
        read_model(tmp_path / "big.tflite", SizeRequest(), pytest.fail)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.tflite", b"", "is empty"),
        ("model.tflite", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("model.tflite", b"\n<!DOCTYPE html><html>", "a web page"),
        ("model.tflite", b"PK\x03\x04....", "zip archive"),
        ("model.tflite", b"\x08\x08\x12\x07pytorch", "not a TFLite model"),
        ("model.onnx", relu().bytes(), "rename it to end in .tflite"),
        ("model.pb", relu().bytes(), "ends in .onnx or .tflite"),
    ],
)
def test_other_files_are_named_for_what_they_are(read, name, content, message):
    with pytest.raises(Error, match=message):
        read(content, name=name)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(Error, match="No such file"):
        read_model(tmp_path / "absent.tflite", SizeRequest(), pytest.fail)


def test_a_truncated_file_is_refused(read):
    content = make("fully_connected-int8").bytes()
    for size in range(8, len(content), 13):
        with pytest.raises(Error, match="truncated or corrupt"):
            read(content[:size])


@pytest.mark.parametrize("name", ["convolutions-int8", "slices-float32", "blocks-uint8", "shape_arithmetic-float32"])
def test_a_damaged_file_is_imported_or_refused_but_never_crashes(read, name):
    content, rng, refused = make(name).bytes(), np.random.default_rng(5), 0
    for _ in range(100):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(8, len(content), 2)] = rng.choice([0, 1, 2, 5, 128, 255], 2)
        try:
            read(damaged.tobytes(), notice=print)
        except Error:
            refused += 1
    assert refused >= 20
