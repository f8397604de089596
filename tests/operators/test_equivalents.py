"""One operator as a graph's node, in a list, as an ONNX graph and in a model file, against the direct call."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.compiled import run_compiled
from support.core_operators import add_to_graph, assert_same_bits, build_operators, call_directly, check_fenced
from support.tflite_files import TfliteFile

import opkiln
from opkiln.codegen.exporters.onnx import to_onnx
from opkiln.codegen.importers.core import Clamp, GlobalAveragePool, HardSwish, QuantizedAdd, ScaledAdd, Split

IMAGE = (2, 7, 5, 42)
X, Y, B = (0.05, 7), (0.03, 11), (0.02, 100)
SCALES = {"input_scale": X[0], "input_zero_point": X[1], "output_scale": Y[0], "output_zero_point": Y[1]}
ADD_SCALES = {name.replace("input", "a"): value for name, value in SCALES.items()} | {
    "b_scale": B[0],
    "b_zero_point": B[1],
}

OPERATORS = {
    operator.name: operator
    for operator in [
        HardSwish(name="tengine", shape=IMAGE),
        HardSwish(name="hardswish_f32", shape=IMAGE, alpha=1 / 6),
        HardSwish(name="hardswish_s8", dtype="int8", shape=IMAGE, alpha=1 / 6, **SCALES),
        HardSwish(name="hardswish_u8", dtype="uint8", shape=(77,), alpha=0.3, beta=0.1, **SCALES),
        Clamp(name="clamp_f32", shape=IMAGE, min=0, max=6),
        Clamp(name="clamp_s8", dtype="int8", shape=(3, 50), min=7, max=127, input_stride=129, output_stride=117),
        Clamp(name="clamp_u8", dtype="uint8", shape=IMAGE, min=5, max=250),
        Split(name="split_f32", shape=IMAGE, axis=-1, num_splits=3),
        Split(name="split_s8", dtype="int8", shape=IMAGE, axis=0, num_splits=2),
        GlobalAveragePool(name="pool_f32", shape=IMAGE),
        GlobalAveragePool(name="pool_one_channel", shape=(1, 300, 1), output_min=-4),
        GlobalAveragePool(name="pool_s8", dtype="int8", shape=IMAGE, **SCALES),
        GlobalAveragePool(name="pool_u8", dtype="uint8", shape=(3, 9, 20), output_min=5, output_max=6.5, **SCALES),
        ScaledAdd(name="add_s8", dtype="int8", shape=IMAGE, b_shape=IMAGE[-1:], output_min=0, **ADD_SCALES),
        ScaledAdd(name="add_u8", dtype="uint8", shape=IMAGE, **ADD_SCALES),
        QuantizedAdd(name="tf_equal", shape=(3, 41)),
        QuantizedAdd(name="tf_rows", shape=(5, 2), y_shape=(2, 5, 2)),
        QuantizedAdd(name="tf_x_alone", shape=(1, 1), y_shape=(41,)),
        QuantizedAdd(name="tf_y_alone", shape=(41,), y_shape=()),
        QuantizedAdd(name="tf_both_alone", shape=(1,)),
    ]
}


def together(names, rng):
    """The inputs and the direct calls' outputs of several operators, each under its own name."""
    all_feeds, all_outputs = {}, {}
    for name in names:
        feeds = OPERATORS[name].sample_inputs(rng)
        all_feeds |= {f"{name}.{port}": value for port, value in feeds.items()}
        all_outputs |= {f"{name}.{port}": value for port, value in call_directly(OPERATORS[name], feeds).items()}
    return all_feeds, all_outputs


def test_one_node_graphs(rng):
    graph = opkiln.Graph()
    for name, operator in OPERATORS.items():
        add_to_graph(graph, operator, f"{name}.")
    feeds, expected = together(OPERATORS, rng)
    assert_same_bits(run_compiled(graph, feeds), expected, "the graph")


def test_a_list_with_fixed_shapes(rng):
    operators = [OPERATORS[name] for name in ("tengine", "clamp_s8", "pool_one_channel", "tf_x_alone", "tf_both_alone")]
    check_fenced(build_operators(operators), operators, rng)


def run_in_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("run", [run_in_onnxruntime, lambda model, feeds: ReferenceEvaluator(model).run(None, feeds)])
@pytest.mark.parametrize("name", OPERATORS)
def test_the_onnx_graph(rng, run, name):
    operator, graph = OPERATORS[name], opkiln.Graph()
    add_to_graph(graph, operator)
    feeds = operator.sample_inputs(rng)
    expected = call_directly(operator, feeds).values()
    for model in (graph.to_onnx(), to_onnx(operator.graph())):
        onnx.checker.check_model(model, full_check=True)
        # ONNX's quantized operators round in float, and so may be a step away.
        tolerance = 1 if operator.outputs[0].scale else 2 * operator.tolerance(feeds)
        for found, wanted in zip(run(model, feeds), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert (np.abs(found.astype(np.float64) - wanted) <= tolerance).all()


def test_a_tflite_file(rng, tmp_path):
    file, names = TfliteFile(), []

    def add(name, kind, table="", before=(), after=(), quant=Y, **options):
        operator = OPERATORS[name]
        quants = [None] if operator.dtype == "float32" else [X, B]
        ports = zip(operator.inputs, quants, strict=False)
        inputs = [file.input(port.shape, port.dtype, q, f"{name}.{port.name}") for port, q in ports]
        operands = [*map(file.constant, before), *inputs, *map(file.constant, after)]
        file.add(kind, operands, table, quant=quants[0] and quant, outputs=len(operator.outputs), **options)
        names.append(name)

    for suffix in ("f32", "s8"):
        split = OPERATORS[f"split_{suffix}"]
        add(split.name, "SPLIT", "SplitOptions", before=[split.axis], quant=X, NumSplits=split.num_splits)
        add(f"hardswish_{suffix}", "HARD_SWISH")
        add(f"clamp_{suffix}", "RELU6", quant=X)
        add(f"pool_{suffix}", "MEAN", "ReducerOptions", after=[[1, 2]], KeepDims=True)
    add("add_s8", "ADD", "AddOptions", FusedActivationFunction=1)
    add("add_u8", "ADD", "AddOptions")
    feeds, expected = together(names, rng)
    found = run_compiled(file.save(tmp_path / "operators.tflite"), feeds)
    assert_same_bits(dict(zip(expected, found.values(), strict=True)), expected, "the TFLite file")


def test_an_onnx_file(rng, tmp_path):
    nodes, constants = [], []

    def add(name, kind, *values, **attributes):
        operator, extras = OPERATORS[name], [f"{name}.constant{i}" for i in range(len(values))]
        constants.extend(onnx.numpy_helper.from_array(np.asarray(v), n) for v, n in zip(values, extras, strict=True))
        outputs = [f"{name}.{port.name}" for port in operator.outputs]
        nodes.append(helper.make_node(kind, [f"{name}.x", *extras], outputs, name, **attributes))

    def described(arrays):
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
        return [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in arrays.items()]

    add("hardswish_f32", "HardSwish")
    add("clamp_f32", "Clip", np.float32(0), np.float32(6))
    add("clamp_u8", "Clip", np.uint8(5), np.uint8(250))
    add("split_f32", "Split", axis=-1, num_outputs=3)
    add("split_s8", "Split", axis=0, num_outputs=2)
    add("pool_f32", "GlobalAveragePool")
    feeds, expected = together([node.name for node in nodes], rng)
    feeds["pool_f32.x"], expected["pool_f32.y"] = (
        image.transpose(0, 3, 1, 2) for image in (feeds["pool_f32.x"], expected["pool_f32.y"])
    )
    body = helper.make_graph(nodes, "operators", described(feeds), described(expected), constants)
    onnx.save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / "operators.onnx")
    found = run_compiled(tmp_path / "operators.onnx", feeds)
    # A model may add up its floats in any order.
    np.testing.assert_allclose(found.pop("pool_f32.y"), expected.pop("pool_f32.y"), atol=4e-6)
    assert_same_bits(found, expected, "the ONNX file")
