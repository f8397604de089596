"""Walks a graph or a function's body, hands each node to its translator, and carries on past those that fail."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper, numpy_helper
from onnx.defs import OpSchema

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import AfterBlocker, Unsupported, check_node_count
from opkiln.codegen.importers.onnx import files
from opkiln.codegen.importers.onnx.builder import OnnxBuilder
from opkiln.codegen.importers.onnx.control import Subgraph
from opkiln.codegen.importers.onnx.files import names_read, node_name
from opkiln.codegen.importers.onnx.layer import BLOCKED, OnnxLayer
from opkiln.codegen.importers.onnx.table import BY_DEFINITION, HARMLESS, OLDEST_OPSET, TRANSLATORS, refusal
from opkiln.codegen.importers.plugins import BY_ONNX_NAME, undefined
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.definition import Definition
from opkiln.errors import Error, InvalidArgument
from opkiln.schedules.sizes import is_open, most, require_fixed

_DEEPEST_CALL = 64
_LARGEST_PARAMETER = 64  # elements of a constant that may decide a shape


def default_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)


def _operator(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _schema(node: NodeProto, opset: int) -> OpSchema | None:
    with suppress(onnx.defs.SchemaError):
        if node.domain == "ai.onnx.preview":
            return onnx.defs.get_schema(node.op_type, node.domain)
        return onnx.defs.get_schema(_operator(node), opset)
    return None


def _type_of(x: Tensor) -> onnx.TypeProto:
    shape = [str(size) if is_open(size) else size for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype.numpy), shape)


def _definition(schema: OpSchema, node: NodeProto, opset: int, operands: Sequence[Tensor | None]) -> FunctionProto:
    """The standard's own body for an operator, in its newest version that is no newer than the model."""
    # The stubs of onnx lack these members.
    members: Any = schema
    versions = members.context_dependent_function_opset_versions or members.function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if not members.has_context_dependent_function:
        return FunctionProto.FromString(members.get_function_with_opset_version(version))
    types = [(_type_of(x) if x else onnx.TypeProto()).SerializeToString() for x in operands]
    body = members.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not body:
        require_fixed("for the standard's definition", *(extent for x in operands if x for extent in x.shape))
        raise Unsupported("the standard does not define it for these inputs and attributes")
    return FunctionProto.FromString(body)


def _bound(node: NodeProto, arguments: Mapping[str, AttributeProto], omitted: set[str]) -> NodeProto:
    """A function's node with the caller's attributes in place of references, and less the inputs that it omitted."""
    bound = NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload, name=node.name)
    bound.input.extend("" if name in omitted else name for name in node.input)
    bound.output.extend(node.output)
    for attribute in node.attribute:
        if given := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
            for step in [] if attribute.ref_attr_name else bound.attribute[-1].g.node:
                step.CopyFrom(_bound(step, arguments, omitted))
    return bound


def _refuse_unread(node: NodeProto, defaults: Mapping[str, AttributeProto], layer: OnnxLayer) -> None:
    """What a translator has not looked at may change the result, as a newer opset's attribute would."""
    harmless, value = HARMLESS.get(_operator(node), ()), helper.get_attribute_value
    for attribute in node.attribute:
        name = attribute.name
        if name in layer.consulted or name in harmless:
            continue
        if name not in defaults or value(attribute) != value(defaults[name]):
            raise Unsupported(f"its attribute {name!r} is not supported", "export the model without it")
    for index, x in enumerate(layer.operands):
        if x and x.size and x is not BLOCKED and x not in layer.consulted and index not in harmless:
            raise Unsupported(f"its input {node.input[index]!r} is not supported", "export the model without it")


@dataclass
class Scope:
    """The main graph, a body, or one call of a function."""

    graph: OnnxBuilder
    model: onnx.ModelProto
    folder: Path | None
    opset: int
    values: dict[str, Tensor] = field(default_factory=dict)
    refused: dict[str, Unsupported] = field(default_factory=dict)  # constants that block whatever reads them
    callers: tuple[str, ...] = ()

    def store(self, name: str, tensor: onnx.TensorProto | onnx.SparseTensorProto | np.ndarray) -> None:
        try:
            if isinstance(tensor, onnx.TensorProto | onnx.SparseTensorProto):
                tensor = files.tensor_values(tensor, self.folder)
            self.values[name] = self._widened(constant(tensor, name=name))
        except Unsupported as reason:
            self.values[name], self.refused[name] = BLOCKED, reason

    def enter(self, x: Tensor) -> None:
        """An input of the model. Whatever is computed from an empty one is known already."""
        self.graph.inputs.append(x)
        self.values[x.name] = self._widened(x if x.size else self.graph.empty(x))

    def _widened(self, x: Tensor) -> Tensor:
        """Half-precision models are computed in float32."""
        if not (x.dtype.is_float and x.dtype.bits < 32):
            return x
        self.graph.narrow_floats.add(x.dtype)
        return self.graph.add(Cast("float32"), x)

    def run(self, nodes: Sequence[NodeProto], wanted: Sequence[str]) -> list[Tensor]:
        ordered = files.running_order(nodes, self.values, wanted)
        used = {*wanted, *(name for node in ordered for name in names_read(node))}
        for node in ordered:
            first_node, blockers, results = len(self.graph.nodes), len(self.graph.blockers), {}
            with self.graph.translating(_operator(node), "/".join([*self.callers, node_name(node)])):
                made = dict(zip(node.output, self._translate(node), strict=False))
                if lacking := [name for name in node.output if name in used and name not in made]:
                    raise Unsupported(f"its extra output {lacking[0]!r} is not supported", "export it without")
                results = {name: x for name, x in made.items() if name in used}
            if len(self.graph.blockers) > blockers and not self.callers:
                self.graph.refused.update(node.output)
            named = self.graph.named(first_node, {x: name for name, x in results.items()})
            self.values |= {name: named[x] for name, x in results.items()} or self._stand_ins(node)
            check_node_count(self.graph.model, len(self.graph.nodes))
        return [self.values[name] for name in wanted]

    def _translate(self, node: NodeProto) -> Sequence[Tensor]:
        operator, schema = _operator(node), _schema(node, self.opset)
        key = (node.domain, node.op_type, node.overload)
        function = next((f for f in self.model.functions if (f.domain, f.name, f.overload) == key), None)
        custom = BY_ONNX_NAME.get(f"{node.domain}::{node.op_type}")
        if not (custom or function or operator in TRANSLATORS or (schema and operator in BY_DEFINITION)):
            if node.domain not in ("", "ai.onnx"):
                raise undefined("onnx", f"{node.domain}::{node.op_type}", refusal())
            raise refusal()
        if self.opset < OLDEST_OPSET and (later := _schema(node, OLDEST_OPSET)) and later.since_version > self.opset:
            reason = f"its form in opset {self.opset} is older than opset {OLDEST_OPSET}"
            raise Unsupported(reason, "upgrade the model with onnx.version_converter")
        for name in self.refused.keys() & set(node.input):
            raise self.refused[name]
        operands = [self.values[name] if name else None for name in node.input]
        defaults = {name: a.default_value for name, a in schema.attributes.items()} if schema else {}
        defaults |= {attribute.name: attribute for attribute in function.attribute_proto} if function else {}
        defaults = {name: attribute for name, attribute in defaults.items() if attribute.type}
        attributes = defaults | {attribute.name: attribute for attribute in node.attribute}
        if schema and not schema.deprecated:
            self._check(node)
        if custom:
            return self._custom(custom, node, attributes, operands)
        if operator in TRANSLATORS:
            values = {name: self._value(node, attribute) for name, attribute in attributes.items()}
            layer = OnnxLayer(self.graph, values, self.opset, operands, len(node.output), any(node.output[1:]))
            results = layer.translated(TRANSLATORS[operator])
            _refuse_unread(node, defaults, layer)
            return [self._widened(x) for x in results]
        if schema and not function:
            if any(x is BLOCKED for x in operands):
                raise AfterBlocker
            function = _definition(schema, node, self.opset, operands)
        assert function is not None
        return self._by_body(function, node, attributes, operands)

    def _custom(
        self,
        custom: Definition,
        node: NodeProto,
        attributes: Mapping[str, AttributeProto],
        operands: Sequence[Tensor | None],
    ) -> Sequence[Tensor]:
        if any(x is BLOCKED for x in operands):
            raise AfterBlocker
        inputs = [self.graph.labelled(x, None) for x in operands if x]
        require(all(operands[: len(inputs)]), "it leaves out an input before its last")
        return custom.add_to(self.graph, inputs, {name: self._value(node, each) for name, each in attributes.items()})

    def _subgraph(self, node: NodeProto, attribute: AttributeProto) -> Subgraph:
        def run(*inputs: Tensor) -> list[Tensor]:
            body, name = attribute.g, node_name(node)
            require(len(inputs) == len(body.input), f"its {attribute.name} has {len(body.input)} inputs")
            values = {read: self.values[read] for read in names_read(node)}
            inner = replace(self, values=values, refused=dict(self.refused), callers=(*self.callers, name))
            for tensor in body.initializer:
                inner.store(tensor.name, tensor)
            for sparse in body.sparse_initializer:
                inner.store(sparse.values.name, sparse)
            values |= {value.name: x for value, x in zip(body.input, inputs, strict=True)}
            for output in inner.refused.keys() & {value.name for value in body.output}:
                raise inner.refused[output]
            results = inner.run(body.node, [value.name for value in body.output])
            if any(y is BLOCKED for y in results):
                raise AfterBlocker
            return results

        return Subgraph(attribute.g, run)

    def _check(self, node: NodeProto) -> None:
        if node.domain or node.op_type == "Constant":  # the checker would look for external data in the wrong folder
            return
        if any(attribute.HasField("g") for attribute in node.attribute):  # and would miss the names around a body
            return
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            reason = f"it is not valid in opset {self.opset} ({str(error).splitlines()[0]})"
            raise Unsupported(reason, "export the model again") from None

    def _value(self, node: NodeProto, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return files.tensor_values(value, self.folder)
            case AttributeProto.GRAPH:
                return self._subgraph(node, attribute)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
        return value

    def _by_body(
        self,
        function: FunctionProto,
        node: NodeProto,
        attributes: Mapping[str, AttributeProto],
        operands: Sequence[Tensor | None],
    ) -> Sequence[Tensor]:
        if len(self.callers) >= _DEEPEST_CALL:
            raise Error(f"the function {function.name!r} calls itself; export the model without recursion")
        given = {name: x for name, x in zip(function.input, operands, strict=False) if x}
        opset, callers = default_opset(function.opset_import) or self.opset, (*self.callers, node_name(node))
        inner = Scope(self.graph, self.model, self.folder, opset, given, callers=callers)
        wanted = [name for name, used in zip(function.output, node.output, strict=False) if used]
        body = [_bound(step, attributes, set(function.input) - given.keys()) for step in function.node]
        results = dict(zip(wanted, inner.run(body, wanted), strict=True))
        return [results.get(name, BLOCKED) for name in function.output]

    def _stand_ins(self, node: NodeProto) -> dict[str, Tensor]:
        """Tensors of the right types for a blocked node's outputs, so that the blockers behind it show as well."""
        types = {value.name: value.type for value in self.model.graph.value_info if value.name in node.output}
        operands = {name: self.values.get(name, BLOCKED) for name in node.input if name}
        if (schema := _schema(node, self.opset)) and all(x is not BLOCKED for x in operands.values()):
            known = {name: x.data for name, x in operands.items() if most(x.size) <= _LARGEST_PARAMETER}
            data = {name: numpy_helper.from_array(values) for name, values in known.items() if values is not None}
            with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
                given = {name: _type_of(x) for name, x in operands.items()}
                types |= onnx.shape_inference.infer_node_outputs(schema, node, given, data)
        stand_ins = dict.fromkeys(node.output, BLOCKED)
        # What a blocked node makes from constants alone might have been a constant, which a stand-in is not.
        for name, declared in types.items() if any(x.data is None for x in operands.values()) else ():
            dims = files.declared_shape(declared)
            if dims is not None and len(shape := tuple(dim for dim in dims if isinstance(dim, int))) == len(dims):
                with suppress(Unsupported, InvalidArgument):
                    dtype = files.dtype_for(declared.tensor_type.elem_type)
                    stand_ins[name] = self._widened(Tensor(name, shape, dtype))
        return stand_ins
