"""Graphs of the core operators as equivalent ONNX graphs of standard operators, for other engines to run and judge.

A quantized operator is written as dequantize, float operator, quantize, so an engine may differ from it by one step.
"""

from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Clip, HardSwish, Mul, Sub
from opkiln.codegen.ops.movement import Pad, Reshape, Slice
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.quantized import Lookup
from opkiln.codegen.ops.ranges import HEADROOM, RangeCodes, RangeEnd
from opkiln.errors import InvalidArgument

_OPSET, _IR_VERSION = 19, 9  # the oldest in which onnx.reference dequantizes

Value = str | np.ndarray | np.generic  # the name of an ONNX tensor, or a constant


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """Inputs and outputs keep their names, shapes and types."""
    writer = _Writer([*(x.name for x in graph.inputs), *graph.outputs])
    values: dict[Tensor, Value] = {x: x.name for x in graph.inputs}

    def value_of(x: Tensor) -> Value:
        return values[x] if x.data is None else x.data

    for node in graph.nodes:
        values[node.output] = _written(writer, node, [value_of(x) for x in node.inputs])
    for name, y in graph.outputs.items():
        if not (y in graph.inputs and y.name == name):
            writer.add("Identity", value_of(y), name=name)
    inputs = [_described(x.name, x) for x in graph.inputs]
    outputs = [_described(name, y) for name, y in graph.outputs.items()]
    body = helper.make_graph(writer.nodes, "opkiln", inputs, outputs, writer.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(body, producer_name="opkiln", ir_version=_IR_VERSION, opset_imports=opsets)


def _element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, x: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(x.dtype), x.shape)


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class _Writer:
    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        reserved = set(taken)
        self._names = (name for number in count() if (name := f"t{number}") not in reserved)

    def add(self, operator: str, *inputs: Value, name: str = "", **attributes: Any) -> str:
        name = name or next(self._names)
        self.nodes.append(helper.make_node(operator, list(map(self._named, inputs)), [name], **attributes))
        return name

    def cast(self, x: Value, dtype: str) -> str:
        return self.add("Cast", x, to=_element_type(dtype))

    def _named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name


def _written(writer: _Writer, node: Node, inputs: list[Value]) -> str:
    x, y = node.inputs[0], node.output
    match node.op:
        case Reshape(shape):
            return writer.add("Reshape", *inputs, _integers(*shape), allowzero=1)
        case Slice(axis, start, extent, step) if step > 0:
            return writer.add("Slice", *inputs, *map(_integers, (start, start + extent * step, axis, step)))
        case Pad(pads, value, "constant"):
            return writer.add("Pad", *inputs, _integers(*np.transpose(pads).flat), np.array(value, x.dtype))
        case Cast(dtype):
            return writer.cast(inputs[0], dtype)
        case Clip():
            return writer.add("Clip", inputs[0], *_scalars(writer, inputs[1:]))
        case Clamp() as clamp if (x.dtype, x.quant) == (y.dtype, y.quant):
            return writer.add("Clip", *inputs, *(np.array(bound, y.dtype) for bound in clamp.bounds(y)))
        case Lookup():
            return writer.add("Gather", inputs[1], writer.cast(inputs[0], "int64"))
        case RangeEnd(sign):
            return writer.add("Mul", _reach(writer, _scalars(writer, inputs)), np.float32(sign))
        case RangeCodes(side):
            return _range_codes(writer, side, inputs[0], _scalars(writer, inputs[1:]))
    if y.quant is None:
        return _arithmetic(writer, node, inputs)
    reals = [writer.add("DequantizeLinear", q, *_affine(x)) for q, x in zip(inputs, node.inputs, strict=True)]
    return writer.add("QuantizeLinear", _arithmetic(writer, node, [*reals]), *_affine(y))


def _affine(x: Tensor) -> tuple[Value, Value]:
    return x.affine.scale, np.array(x.affine.zero_point, x.dtype)


def _arithmetic(writer: _Writer, node: Node, inputs: list[Value]) -> str:
    match node.op:
        case Add() | Sub() | Mul():
            return writer.add(node.op.label, *inputs)
        case HardSwish(alpha, beta):
            return writer.add("Mul", *inputs, writer.add("HardSigmoid", *inputs, alpha=float(alpha), beta=float(beta)))
        case Mean(axes):
            return writer.add("ReduceMean", *inputs, _integers(*axes), noop_with_empty_axes=1)
    raise InvalidArgument(f"{node.op.label} {node.name!r} has no ONNX form; only the core operators can be exported")


def _scalars(writer: _Writer, values: list[Value]) -> list[str]:
    return [writer.add("Reshape", value, _integers()) for value in values]


def _reach(writer: _Writer, ends: list[str]) -> str:
    return writer.add("Mul", writer.add("Max", *(writer.add("Abs", end) for end in ends)), np.float32(HEADROOM))


def _half_away(writer: _Writer, x: str) -> str:
    """float64 to int64 with ties away from zero, which ONNX's Round does not do: twice the fraction truncates to 1."""
    whole = writer.cast(x, "int64")
    fraction = writer.add("Sub", x, writer.cast(whole, "float64"))
    return writer.add("Add", whole, writer.cast(writer.add("Add", fraction, fraction), "int64"))


def _range_codes(writer: _Writer, side: str, q: Value, ends: list[str]) -> str:
    """`RangeCodes`, rounding for rounding."""
    add, cast, double = writer.add, writer.cast, np.float64
    low, high = ends[:2] if side == "x" else ends[2:]
    reach = cast(_reach(writer, ends), "float64")
    steps = add("Div", double(2**32), add("Mul", reach, double(2 * 2**32 / (2**32 - 1))))
    scale = add("Mul", cast(add("Sub", high, low), "float64"), double(1 / 255))
    narrow_scale = cast(scale, "float32")
    snapped = _half_away(writer, cast(add("Div", low, narrow_scale), "float64"))
    start = cast(add("Mul", cast(snapped, "float32"), narrow_scale), "float64")
    real = cast(add("Add", start, add("Mul", cast(q, "float64"), scale)), "float32")
    code = _half_away(writer, add("Mul", cast(real, "float64"), steps))
    top = _half_away(writer, add("Mul", reach, steps))
    return cast(add("Sub", add("Add", code, top), np.int64(2**31)), "int32")
