"""One ONNX node as its translator sees it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import AfterBlocker, Unsupported, constant_value
from opkiln.codegen.importers.layer import Axes, Layer, checked_axis
from opkiln.codegen.importers.onnx.builder import OnnxBuilder
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import Compare, Where
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Size

BLOCKED = Tensor("blocked", (), DType.float32)  # stands for a tensor of which nothing is known, after a blocker


def checked_axes(axes: Sequence[int], rank: int) -> Axes:
    checked = tuple(checked_axis(axis, rank) for axis in axes)
    require(len(set(checked)) == len(checked), f"axes {list(axes)} name an axis twice")
    return checked


@dataclass(frozen=True)
class OnnxLayer(Layer):
    """Its attributes include the defaults of its opset."""

    graph: OnnxBuilder
    opset: int
    operands: Sequence[Tensor | None]  # None where an optional input is left out
    output_count: int
    has_extra_outputs: bool = False  # whether it names any but the first

    def optional(self, index: int) -> Tensor | None:
        operand = self.operands[index] if index < len(self.operands) else None
        if operand is BLOCKED:
            raise AfterBlocker
        self.consulted.update([operand] if operand else [])
        return operand

    def input(self, index: int = 0) -> Tensor:
        if operand := self.optional(index):
            return operand
        raise InvalidArgument(f"its input {index} is missing")

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index, operand in enumerate(self.operands) if operand is not None]

    def on(self, *operands: Tensor | None, **attributes: Any) -> "OnnxLayer":
        """The same node with other inputs, for a translator that builds on another."""
        return replace(self, operands=operands, attributes={**self.attributes, **attributes})

    def choice(self, name: str, supported: Collection[Any], default: Any = None) -> Any:
        value = self.get(name, default)
        if value not in supported:
            options = " or ".join(map(repr, supported))
            raise Unsupported(f"{name} {value!r} is not supported", f"export the model with {name} {options}")
        return value

    def precision(self, name: str) -> None:
        """Checks an attribute that names the type to compute in, which is float32 whatever narrower one it names."""
        self.choice(name, (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16), 0)

    def parameter(self, name: str, index: int) -> list[Any] | None:
        """Numbers that older opsets give as an attribute, and newer ones as an input, which must be constant."""
        if name in self.attributes:
            return np.ravel(self.get(name)).tolist()
        operand = self.optional(index)
        return None if operand is None else constant_value(operand, name).ravel().tolist()

    def required(self, name: str, index: int) -> list[Any]:
        values = self.parameter(name, index)
        require(values is not None, f"it has no {name}")
        return values or []

    def sizes(self, name: str, index: int) -> list[Any] | None:
        """A `parameter` that may also hold open sizes."""
        operand = None if name in self.attributes else self.optional(index)
        return self.parameter(name, index) if operand is None else self.graph.sizes_in(operand, name)

    def required_sizes(self, name: str, index: int) -> list[Any]:
        return self.sizes(name, index) or self.required(name, index)

    def axis(self, x: Tensor, default: int = 0) -> int:
        return checked_axis(self.get("axis", default), x.rank)

    def checked(self, indices: Tensor, extent: Size) -> Tensor:
        return self.from_start(self.in_range(indices, extent, from_end=True), extent)

    def from_start(self, indices: Tensor, extent: Size) -> Tensor:
        """ONNX counts negative indices from the end."""
        indices = self.cast(indices, "int64")
        return self.add(Where(), self.add(Compare("lt"), indices, 0), self.add(Add(), indices, extent), indices)
