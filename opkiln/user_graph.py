"""`UserGraph`, which users know as `opkiln.Graph`: the core operators, joined in Python and built into one function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.importers import core as operators
from opkiln.codegen.importers.core import keywords as checks
from opkiln.codegen.importers.core.lists import unknown
from opkiln.codegen.importers.core.rows import RowOperator, shape_in_buffer
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.definition import Definition
from opkiln.codegen.ops.movement import Pad, Reshape, Slice
from opkiln.codegen.ops.ranges import END_NAMES
from opkiln.errors import InvalidArgument
from opkiln.ops.direct import dense, number
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, is_open

_DTYPES = (DType.float32, DType.int8, DType.uint8, DType.int32)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of one graph. Its operators take its scale and zero point unless their keywords give others."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class UserNode:
    """One operator as it was defined."""

    op: str
    dtype: str
    bounds: tuple[float, float] | None  # for clamp, add and global_average_pool
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    keywords: Mapping[str, Any] = field(hash=False)


class UserGraph:
    """Inputs, constants, operators and outputs, for `opkiln.build`.

    The operators take the keywords of `opkiln.ops` but `out`, and give the same bits. Shapes are fixed.
    """

    def __init__(self) -> None:
        self._graph = Graph()
        self._tensors: dict[Value, Tensor] = {}
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._nodes: list[UserNode] = []

    @property
    def inputs(self) -> dict[str, Value]:
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, Value]:
        return dict(self._outputs)

    @property
    def nodes(self) -> tuple[UserNode, ...]:
        return tuple(self._nodes)

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        scale: float | None = None,
        zero_point: int | None = None,
    ) -> Value:
        self._check_name(name)
        sizes = checks.shape(f"the shape of {name!r}", shape)
        require(not is_open(*sizes), f"{name!r} has an open shape; only an operator list has run-time dimensions")
        dtype = _dtype_of(dtype)
        self._graph.inputs.append(tensor := Tensor(name, sizes, dtype, _quant(dtype, scale, zero_point)))
        self._inputs[name] = self._value(tensor, name)
        return self._inputs[name]

    def constant(self, array: ArrayLike, *, scale: float | None = None, zero_point: int | None = None) -> Value:
        """The graph keeps a copy."""
        data, name = dense("a constant", array).copy(), f"constant{len(self._tensors)}"
        quant = _quant(_dtype_of(data.dtype), scale, zero_point)
        return self._value(constant(data, name=name, quant=quant), name)

    def output(self, name: str, value: Value) -> None:
        self._check_name(name)
        self._graph.outputs[name] = self._tensor(value)
        self._outputs[name] = value

    def quantized_add(
        self, x: Value, y: Value, min_x: Value | float, max_x: Value | float, min_y: Value | float, max_y: Value | float
    ) -> tuple[Value, Value, Value]:
        """Each range end is a number, or a float32 input or constant of one element."""
        ends = [
            end if isinstance(end, Value) else self.constant(np.float32(checks.single(name, number(end))))
            for name, end in zip(END_NAMES, (min_x, max_x, min_y, max_y), strict=True)
        ]
        z, min_z, max_z = self._add(operators.QuantizedAdd, [x, y, *ends], {}, y_shape=self._tensor(y).shape)
        return z, min_z, max_z

    def add(self, a: Value, b: Value, **keywords: Any) -> Value:
        keywords = self._with_quantization(keywords, a=a, b=b)
        return self._add(operators.ScaledAdd, [a, b], keywords, b_shape=b.shape)[0]

    def hardswish(
        self,
        x: Value,
        alpha: float = operators.HardSwish.alpha,
        beta: float = operators.HardSwish.beta,
        **keywords: Any,
    ) -> Value:
        keywords = self._with_quantization(keywords, input=x)
        return self._add(operators.HardSwish, [x], {"alpha": alpha, "beta": beta, **keywords})[0]

    def clamp(self, x: Value, min: float | None = None, max: float | None = None, **keywords: Any) -> Value:
        return self._add(operators.Clamp, [x], {"min": min, "max": max, **keywords})[0]

    def split(self, x: Value, axis: int, num_splits: int) -> list[Value]:
        return self._add(operators.Split, [x], {"axis": axis, "num_splits": num_splits})

    def global_average_pool(
        self, x: Value, output_min: float | None = None, output_max: float | None = None, **keywords: Any
    ) -> Value:
        keywords = {"output_min": output_min, "output_max": output_max, **self._with_quantization(keywords, input=x)}
        return self._add(operators.GlobalAveragePool, [x], keywords)[0]

    def apply(self, operator: Any, /, *inputs: Value, **attributes: Any) -> Any:
        """One of your own operators, from `opkiln.operator`. It gives a value, or a tuple of several."""
        definition = getattr(operator, "definition", None)
        if not isinstance(definition, Definition):
            raise InvalidArgument(f"{operator!r} is no operator; decorate its function with opkiln.operator")
        draft = Graph(self._graph.inputs, layer=f"{definition.name}{len(self._nodes)}")
        results = definition.add_to(draft, [self._tensor(value) for value in inputs], attributes)
        outputs = tuple(self._value(y, f"{draft.layer}/y{i}") for i, y in enumerate(results))
        self._graph.nodes += draft.nodes
        given = MappingProxyType(attributes)
        self._nodes.append(UserNode(definition.name, inputs[0].dtype, None, inputs, outputs, given))
        return outputs if len(outputs) > 1 else outputs[0]

    def to_onnx(self) -> Any:
        """An equivalent `onnx.ModelProto` of standard operators."""
        from opkiln.codegen.exporters.onnx import to_onnx

        return to_onnx(finished_graph(self))

    def _check_name(self, name: Any) -> None:
        require(isinstance(name, str) and name, f"a name must be a string that is not empty, not {name!r}")
        require(name not in self._inputs and name not in self._outputs, f"the name {name!r} is taken; choose another")

    def _value(self, tensor: Tensor, name: str) -> Value:
        quant = (float(tensor.quant.scale), tensor.quant.zero_point) if tensor.quant else (None, None)
        self._tensors[value := Value(name, tensor.shape, tensor.dtype, *quant)] = tensor
        return value

    def _tensor(self, value: Any) -> Tensor:
        require(isinstance(value, Value), f"a {type(value).__name__} is no value of a graph; use input() or constant()")
        require(value in self._tensors, f"{value.name!r} belongs to another graph")
        return self._tensors[value]

    def _with_quantization(self, keywords: Mapping[str, Any], **values: Value) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for prefix, value in values.items():
            if self._tensor(value).quant:
                own |= {f"{prefix}_scale": value.scale, f"{prefix}_zero_point": value.zero_point}
        return own | {keyword: value for keyword, value in keywords.items() if value is not None or keyword not in own}

    def _add(
        self, kind: type[operators.Operator], inputs: list[Value], keywords: Mapping[str, Any], **shapes: Any
    ) -> list[Value]:
        tensors, name = [self._tensor(value) for value in inputs], f"{kind.op}{len(self._nodes)}"
        operator = _operator(kind, tensors[0], {key: number(value) for key, value in keywords.items()}, shapes)
        # Nodes reach the graph only once the whole operator is accepted.
        draft = Graph(self._graph.inputs, layer=name)
        for i, wanted in enumerate(operator.operands):
            require(tensors[i].dtype == wanted.dtype, f"{wanted.name} must be {wanted.dtype}, not {tensors[i].dtype}")
            if i == 0 and isinstance(operator, RowOperator):
                tensors[0] = _rows_in(draft, tensors[0], wanted.shape, operator.row_strides[0])
            if wanted.quant and wanted.quant != tensors[i].quant:
                tensors[i] = draft.add(Reshape(wanted.shape), tensors[i], name=f"{name}/{wanted.name}", like=wanted)
        results = zip(operator.add_nodes(draft, *tensors), operator.results, strict=True)
        outputs = [self._value(tensor, f"{name}/{y.name}") for tensor, y in results]
        self._graph.nodes += draft.nodes
        given = MappingProxyType({key: value for key, value in keywords.items() if value is not None})
        self._nodes.append(UserNode(kind.op, operator.dtype, operator.bounds, tuple(inputs), tuple(outputs), given))
        return outputs


def finished_graph(graph: UserGraph) -> Graph:
    """A copy that later changes to the user's graph do not reach."""
    require(graph._outputs, "the graph has no outputs; name one with graph.output(name, value)")
    return Graph([*graph._graph.inputs], {**graph._graph.outputs}, graph._graph.nodes).pruned()


def _dtype_of(dtype: Any) -> DType:
    try:
        return checks.element_type(np.dtype(dtype).name, _DTYPES)
    except TypeError:
        raise InvalidArgument(f"{dtype!r} is no type; use one of {', '.join(_DTYPES)}") from None


def _quant(dtype: DType, scale: Any, zero_point: Any) -> Quant | None:
    if scale is None and zero_point is None:
        return None
    require(dtype.is_byte, f"scale and zero_point are for int8 and uint8, not for {dtype}")
    return checks.quantization("input", dtype, number(scale), number(zero_point))


def _operator(
    kind: type[operators.Operator], x: Tensor, keywords: dict[str, Any], shapes: dict[str, Any]
) -> operators.Operator:
    known = [field.name for field in fields(kind) if field.name not in ("name", "dtype", "shape", *shapes)]
    for keyword in keywords:
        require(keyword in known, f"{kind.op} has the {unknown('keyword', keyword, known)}")
    shape = x.shape
    if keywords.get("channels") is not None:
        shape = shape_in_buffer(shape, keywords["channels"], keywords.get("input_stride"), keywords.get("width"))
    operator = kind(dtype=x.dtype, shape=shape, **shapes, **keywords)
    if isinstance(operator, RowOperator):
        input_stride, output_stride = operator.row_strides
        require(input_stride == operator.columns or operator.channels, "input_stride needs channels")
        require(
            output_stride == operator.columns,
            "a graph's results are dense; leave output_stride out, or use opkiln.ops or an operator list",
        )
    return operator


def _rows_in(graph: Graph, buffer: Tensor, shape: Shape, stride: int) -> Tensor:
    if buffer.shape == shape:
        return buffer
    padded = (*shape[:-1], stride)
    if missing := int(np.prod(padded)) - buffer.size:
        buffer = graph.add(Pad(((0, missing),)), buffer)
    return graph.add(Slice(len(shape) - 1, 0, shape[-1]), graph.add(Reshape(padded), buffer))
