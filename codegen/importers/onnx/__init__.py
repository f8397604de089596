"""ONNX models as graphs. `table` lists the operators, and `qdq` turns quantized models into integer operators."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.common import Unsupported, check_node_count
from opkiln.codegen.importers.cuts import Wiring, advice
from opkiln.codegen.importers.dimensions import Dimensions
from opkiln.codegen.importers.input_shapes import Notice, check_dimension_names, stated_shapes
from opkiln.codegen.importers.onnx.builder import OnnxBuilder
from opkiln.codegen.importers.onnx.cuts import cut_model, wiring
from opkiln.codegen.importers.onnx.files import (
    DTYPES,
    declared_shape,
    dtype_for,
    initializers,
    load_model,
    model_inputs,
    running_order,
)
from opkiln.codegen.importers.onnx.layer import BLOCKED
from opkiln.codegen.importers.onnx.precision import own_precision
from opkiln.codegen.importers.onnx.qdq import fold_quantization
from opkiln.codegen.importers.onnx.translation import Scope, default_opset
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.settings import ignore
from opkiln.errors import Error


def read_onnx(source: str | os.PathLike[str] | onnx.ModelProto, request: SizeRequest, notice: Notice) -> Graph:
    if isinstance(source, onnx.ModelProto):
        model, title, folder = source, "the ONNX model", None
    else:
        model, title, folder = load_model(Path(source)), str(source), Path(source).parent
    opset = _checked_opset(model, title, notice)
    check_node_count(title, len(model.graph.node))
    if request.cut:
        whole, model = model, _cut(model, title, folder, opset, request, notice)
        request = request.after_cut(_dropped(whole, model))
    return _imported(model, title, folder, opset, request, notice)


def cut_file(path: Path, request: SizeRequest) -> bytes:
    """The part that `read_onnx` reads, with its weights, for another engine."""
    model = onnx.load(path, "protobuf")
    opset = _checked_opset(model, str(path), ignore)
    return _cut(model, str(path), path.parent, opset, request, ignore).SerializeToString()


def _cut(
    model: onnx.ModelProto, title: str, folder: Path | None, opset: int, request: SizeRequest, notice: Notice
) -> onnx.ModelProto:
    def measure(head: onnx.ModelProto) -> Mapping[str, Tensor]:
        of_head = request.after_cut({*_dropped(model, head), *request.cut.inputs})
        return _imported(head, title, folder, opset, of_head, notice).outputs

    return cut_model(model, request, measure, notice)


def _dropped(whole: onnx.ModelProto, part: onnx.ModelProto) -> set[str]:
    return {x.name for x in whole.graph.input} - {x.name for x in part.graph.input}


def _imported(
    model: onnx.ModelProto, title: str, folder: Path | None, opset: int, request: SizeRequest, notice: Notice
) -> Graph:
    declared = {value.name: declared_shape(value.type) for value in model_inputs(model) if _is_tensor(value)}
    check_dimension_names(request, declared)
    dimensions = Dimensions(request, stated_shapes(declared, request, notice))
    return dimensions.imported(lambda: _read(Scope(OnnxBuilder(title, dimensions), model, folder, opset)), notice)


def _read(scope: Scope) -> Graph:
    graph, model = scope.graph, scope.model
    for name, tensor in initializers(model.graph, scope.folder):
        scope.store(name, tensor)
    for sparse in model.graph.sparse_initializer:
        scope.store(sparse.values.name, sparse)
    _declare_inputs(scope)
    graph.names |= {output.name for output in model.graph.output}
    results = scope.run(model.graph.node, [output.name for output in model.graph.output])
    for output, result in zip(model.graph.output, results, strict=True):
        with graph.translating("output", output.name):
            if output.name in scope.refused:
                raise scope.refused[output.name]
            declared = DTYPES.get(output.type.tensor_type.elem_type)
            if declared and declared.is_float and declared.bits < 32:
                result = graph.add(Cast(declared), result, name=output.name)
            graph.outputs[output.name] = result
    finished = fold_quantization(graph.finished(lambda: _advice(scope)), graph.integers)
    seed = graph.seed.name if graph.seed else None
    return replace(finished, calling=replace(finished.calling, seed=seed, precision=own_precision(model.graph)))


def _advice(scope: Scope) -> str:
    inputs, outputs = [x.name for x in model_inputs(scope.model)], [y.name for y in scope.model.graph.output]
    layers = wiring(running_order(scope.model.graph.node, scope.values, outputs))
    return advice(layers, Wiring(inputs, outputs), scope.graph.refused, str)


def _checked_opset(model: onnx.ModelProto, title: str, notice: Notice) -> int:
    if not (model.graph.output and model.opset_import):
        missing = "opset" if model.graph.output else "outputs"
        raise Error(f"{title} has no {missing}, so it is truncated or is no ONNX model; export or download it again")
    newest = onnx.defs.onnx_opset_version()
    opset = default_opset(model.opset_import) or newest
    if opset > newest:
        notice(f"{title} has opset {opset}, which is read as {newest}; upgrade the onnx package if that is not right")
    return min(opset, newest)


def _is_tensor(value: onnx.ValueInfoProto) -> bool:
    return value.type.HasField("tensor_type")


def _declare_inputs(scope: Scope) -> None:
    for value in model_inputs(scope.model):
        scope.values[value.name] = BLOCKED
        with scope.graph.translating("input", value.name):
            if not _is_tensor(value):
                raise Unsupported("it is no tensor", "export the model with a tensor for each input")
            shape = scope.graph.dimensions.shape_of(value.name)
            scope.enter(Tensor(value.name, shape, dtype_for(value.type.tensor_type.elem_type)))
