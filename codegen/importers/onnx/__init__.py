"""ONNX models as graphs. `table` lists the operators, and `qdq` turns quantized models into integer operators."""

import os
from collections.abc import Mapping
from pathlib import Path

import onnx

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.common import Notice, Unsupported, check_node_count, pin_shapes
from opkiln.codegen.importers.onnx.builder import OnnxBuilder
from opkiln.codegen.importers.onnx.files import DTYPES, declared_shape, dtype_for, load_model
from opkiln.codegen.importers.onnx.layer import BLOCKED
from opkiln.codegen.importers.onnx.qdq import fold_quantization
from opkiln.codegen.importers.onnx.translation import Scope, default_opset
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.errors import Error
from opkiln.schedules.sizes import Shape


def read_onnx(source: str | os.PathLike[str] | onnx.ModelProto, shapes: Mapping[str, Shape], notice: Notice) -> Graph:
    if isinstance(source, onnx.ModelProto):
        model, title, folder = source, "the ONNX model", None
    else:
        model, title, folder = load_model(Path(source)), str(source), Path(source).parent
    graph = OnnxBuilder(title)
    scope = Scope(graph, model, folder, _checked_opset(model, title, notice))
    check_node_count(title, len(model.graph.node))
    for tensor in model.graph.initializer:
        scope.store(tensor.name, tensor)
    for sparse in model.graph.sparse_initializer:
        scope.store(sparse.values.name, sparse)
    _declare_inputs(scope, shapes, notice)
    results = scope.run(model.graph.node, [output.name for output in model.graph.output])
    for output, result in zip(model.graph.output, results, strict=True):
        with graph.translating("output", output.name):
            if output.name in scope.refused:
                raise scope.refused[output.name]
            declared = DTYPES.get(output.type.tensor_type.elem_type)
            if declared and declared.is_float and declared.bits < 32:
                result = graph.add(Cast(declared), result, name=output.name)
            graph.outputs[output.name] = result
    return fold_quantization(graph.finished(), graph.integers)


def _checked_opset(model: onnx.ModelProto, title: str, notice: Notice) -> int:
    if not (model.graph.output and model.opset_import):
        missing = "opset" if model.graph.output else "outputs"
        raise Error(f"{title} has no {missing}, so it is truncated or is no ONNX model; export or download it again")
    newest = onnx.defs.onnx_opset_version()
    opset = default_opset(model.opset_import) or newest
    if opset > newest:
        notice(f"{title} has opset {opset}, which is read as {newest}; upgrade the onnx package if that is not right")
    return min(opset, newest)


def _declare_inputs(scope: Scope, shapes: Mapping[str, Shape], notice: Notice) -> None:
    # Older exporters list the weights as inputs too.
    inputs = [value for value in scope.model.graph.input if value.name not in scope.values]
    tensors = {value.name: declared_shape(value.type) for value in inputs if value.type.HasField("tensor_type")}
    pinned = pin_shapes(tensors, shapes, notice)
    for value in inputs:
        scope.values[value.name] = BLOCKED
        with scope.graph.translating("input", value.name):
            if value.name not in tensors:
                raise Unsupported("it is no tensor", "export the model with a tensor for each input")
            scope.enter(Tensor(value.name, pinned[value.name], dtype_for(value.type.tensor_type.elem_type)))
