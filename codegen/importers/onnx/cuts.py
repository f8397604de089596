"""The part of an ONNX model that `--inputs-at` and `--outputs` ask for, as a model of its own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.cuts import Cut, Wiring, check_read, leading_to
from opkiln.codegen.importers.input_shapes import Notice
from opkiln.codegen.importers.onnx.files import declared_shape, model_inputs, names_read
from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.errors import Error
from opkiln.schedules.sizes import is_open

Measure = Callable[[ModelProto], Mapping[str, Tensor]]  # imports a model, and gives its outputs

_LARGEST_PARAMETER = 1024  # bytes of a constant that may decide a shape


def wiring(nodes: Sequence[onnx.NodeProto]) -> list[Wiring]:
    return [Wiring(names_read(node), list(filter(None, node.output))) for node in nodes]


def cut_model(model: ModelProto, request: SizeRequest, measure: Measure, notice: Notice) -> ModelProto:
    graph, own = model.graph, {value.name: value for value in model_inputs(model)}
    cut = request.cut.resolved(dict.fromkeys([*own, *(y for node in graph.node for y in node.output if y)]))
    types = _inferred(model, request.shapes) | {value.name: value for value in (*graph.output, *own.values())}
    for name in (name for name in cut.inputs if name not in own):
        if not _is_complete(declared := types.get(name), request):
            with suppress(Error):  # the layers before the cut need not be supported
                types[name] = declared = _described(name, measure(_part(model, Cut((), (name,)), types))[name])
        if declared is None or not declared.type.tensor_type.elem_type:
            notice(f"the model does not tell the type of {name!r}, which is taken as float32")
            types[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    return _part(model, cut, types)


def _is_complete(value: ValueInfoProto | None, request: SizeRequest) -> bool:
    if value is None or (shape := declared_shape(value.type)) is None:
        return False
    return value.name in request.shapes or all(isinstance(size, int) or size in request.dims for size in shape)


def _described(name: str, x: Tensor) -> ValueInfoProto:
    shape = [str(size) if is_open(size) else size for size in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype.numpy), shape)


def _part(model: ModelProto, cut: Cut, types: Mapping[str, ValueInfoProto]) -> ModelProto:
    graph, outputs = model.graph, cut.outputs or [value.name for value in model.graph.output]
    nodes = [graph.node[place] for place in sorted(leading_to(wiring(graph.node), outputs, cut.inputs))]
    read = {*outputs, *(name for node in nodes for name in names_read(node))}
    check_read(cut.inputs, read)
    inputs = [*cut.inputs, *(x.name for x in graph.input if x.name in read and x.name not in cut.inputs)]
    declared = {value.name: value for value in graph.input} | dict(types)
    written = {y for node in nodes for y in node.output} - {*inputs, *outputs}
    part = GraphProto(
        name=graph.name,
        node=nodes,
        input=[declared[name] for name in inputs],
        output=[_unshaped(types.get(name, ValueInfoProto(name=name))) for name in outputs],
        initializer=[tensor for tensor in graph.initializer if tensor.name in read],
        sparse_initializer=[tensor for tensor in graph.sparse_initializer if tensor.values.name in read],
        value_info=[value for value in graph.value_info if value.name in written],
    )
    for node in part.node:  # one that stays for its other outputs must not write a new input
        node.output[:] = [f"{name} (before the cut)" if name in cut.inputs else name for name in node.output]
    return _with_graph(model, part)


def _unshaped(value: ValueInfoProto) -> ValueInfoProto:
    """An output's shape follows from the inputs', which the flags may change."""
    code = value.type.tensor_type.elem_type
    return helper.make_tensor_value_info(value.name, code, None) if code else value


def _with_graph(model: ModelProto, graph: GraphProto) -> ModelProto:
    return ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=graph
    )


def _inferred(model: ModelProto, shapes: Mapping[str, StatedShape]) -> dict[str, ValueInfoProto]:
    """What ONNX's own rules tell of the inner tensors. They are given only the shapes of large weights."""
    graph = model.graph
    inputs = [
        helper.make_tensor_value_info(x.name, x.type.tensor_type.elem_type, shapes[x.name]) if x.name in shapes else x
        for x in model_inputs(model)
    ]
    small = {x.name: x for x in graph.initializer if x.ByteSize() <= _LARGEST_PARAMETER and not x.external_data}
    large = (x for x in graph.initializer if x.name not in small)
    inputs += [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large]
    light = GraphProto(node=graph.node, input=inputs, initializer=small.values(), value_info=graph.value_info)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        light = onnx.shape_inference.infer_shapes(_with_graph(model, light), data_prop=True).graph
    return {value.name: value for value in light.value_info}
