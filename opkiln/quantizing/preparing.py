"""The float model in the form that quantizing starts from."""

from collections import Counter
from collections.abc import MutableSequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, version_converter

from opkiln.codegen.importers.onnx.files import load_model, model_inputs, names_read, node_name, with_external_data
from opkiln.codegen.importers.onnx.translation import default_opset
from opkiln.errors import Error, InvalidArgument
from opkiln.quantizing.engine import folded

LEAST_OPSET = 14  # has scales by channel, and HardSwish
BLOCKS_OPSET = 21  # has 4-bit integers and scales by block
_QUANTIZED = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul")


def read_float_model(source: Path | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(source, Path):
        if source.suffix.lower() != ".onnx":
            raise InvalidArgument(f"cannot quantize {source}; give an ONNX model, whose name ends in .onnx")
        source = with_external_data(load_model(source), source.parent)
    if not (source.graph.output and default_opset(source.opset_import)):
        raise Error("the model has no outputs or no opset, so it is truncated or is no ONNX model; export it again")
    if any(node.op_type in _QUANTIZED for node in source.graph.node):
        raise InvalidArgument("the model is quantized already; give the float model that it was made from")
    return source


def prepared(source: onnx.ModelProto, least_opset: int) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(source)
    _keep_only(model.graph.input, {value.name for value in model_inputs(model)})
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs
    if (opset := default_opset(model.opset_import) or 0) < least_opset:
        try:
            model = version_converter.convert_version(model, least_opset)
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise Error(
                f"cannot convert the model from opset {opset} ({error}); export it with opset {least_opset} or later"
            ) from None
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", least_opset)])
    model.ir_version = max(model.ir_version, needed)
    model = folded(model)
    _keep_only(model.graph.input, {value.name for value in model_inputs(source)})
    _join_hardswishes(model.graph, {node.output[0]: node_name(node) for node in source.graph.node if node.output})
    del model.graph.value_info[:]
    return model


def _keep_only(values: MutableSequence[onnx.ValueInfoProto], names: set[str]) -> None:
    for value in [value for value in values if value.name not in names]:
        values.remove(value)


def _join_hardswishes(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Exporters and ONNX Runtime write x * HardSigmoid(x), which would be rounded twice."""
    reads = Counter([*(name for node in graph.node for name in names_read(node)), *(y.name for y in graph.output)])
    gates = {node.output[0]: node for node in graph.node if _is_gate(node) and reads[node.output[0]] == 1}
    for node in [node for node in graph.node if node.op_type == "Mul"]:
        for x, other in (tuple(node.input), tuple(node.input)[::-1]):
            if other in gates and gates[other].input[0] == x:
                name = node.name or names.get(node.output[0])
                node.CopyFrom(helper.make_node("HardSwish", [x], list(node.output), name))
                graph.node.remove(gates.pop(other))
                break


def _is_gate(node: onnx.NodeProto) -> bool:
    given = {attribute.name: attribute.f for attribute in node.attribute}
    return node.op_type == "HardSigmoid" and np.allclose(
        [given.get("alpha", 0.2), given.get("beta", 0.5)], [1 / 6, 0.5]
    )
