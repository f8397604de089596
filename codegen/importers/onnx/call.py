"""One ONNX node as its translator sees it, with short ways to add the commonest operators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import AfterBlocker, Unsupported, checked_axis, constant_value
from opkiln.codegen.importers.onnx.builder import OnnxBuilder
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.movement import Concat, Reshape, Slice, Transpose

BLOCKED = Tensor("blocked", (), "float32")  # stands for a tensor of which nothing is known, after a blocker

Translator = Callable[["Call"], Tensor | Sequence[Tensor]]


def checked_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    checked = tuple(checked_axis(axis, rank) for axis in axes)
    require(len(set(checked)) == len(checked), f"axes {list(axes)} name an axis twice")
    return checked


@dataclass(frozen=True)
class Call:
    graph: OnnxBuilder
    opset: int
    attributes: Mapping[str, Any]  # with the defaults of this opset
    operands: Sequence[Tensor | None]  # None where an optional input is left out
    output_count: int
    has_extra_outputs: bool = False  # whether it names any but the first
    consulted: set[str | Tensor] = field(default_factory=set)  # the attributes and inputs that were asked for

    def optional(self, index: int) -> Tensor | None:
        operand = self.operands[index] if index < len(self.operands) else None
        if operand is BLOCKED:
            raise AfterBlocker
        self.consulted.update([operand] if operand else [])
        return operand

    def input(self, index: int = 0) -> Tensor:
        operand = self.optional(index)
        require(operand is not None, f"its input {index} is missing")
        assert operand is not None
        return operand

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index, operand in enumerate(self.operands) if operand is not None]

    def on(self, *operands: Tensor | None, **attributes: Any) -> "Call":
        """The same node with other inputs, for a translator that builds on another."""
        return replace(self, operands=operands, attributes={**self.attributes, **attributes})

    def get(self, name: str, default: Any = None) -> Any:
        self.consulted.add(name)
        return self.attributes.get(name, default)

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

    def axis(self, x: Tensor, default: int = 0) -> int:
        return checked_axis(self.get("axis", default), x.rank)

    def add(self, op: Op, *operands: Tensor | float | np.ndarray) -> Tensor:
        """Numbers and arrays become constants of the last tensor's type."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Tensor)][-1]
        return self.graph.add(op, *(x if isinstance(x, Tensor) else constant(x, dtype) for x in operands))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else self.add(Cast(dtype), x)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """One extent may be -1."""
        known = int(np.prod([extent for extent in shape if extent != -1], dtype=object))
        require(list(shape).count(-1) <= bool(known), f"cannot reshape {x.shape} to {tuple(shape)}")
        resolved = tuple(x.size // known if extent == -1 else int(extent) for extent in shape)
        return x if resolved == x.shape else self.add(Reshape(resolved), x)

    def without_axes(self, x: Tensor, axes: Collection[int]) -> Tensor:
        return self.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])

    def along(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """Shaped to broadcast from `axis` on."""
        return self.reshape(vector, [*vector.shape, *[1] * (rank - axis - vector.rank)]) if vector.rank else vector

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return x if list(perm) == list(range(x.rank)) else self.add(Transpose(tuple(perm)), x)

    def slice(self, x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        return x if (start, count, step) == (0, x.shape[axis], 1) else self.add(Slice(axis, start, count, step), x)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        # Exporters write an empty part with any rank.
        filled = [part for part in parts if part.size] or parts
        return filled[0] if len(filled) == 1 else self.add(Concat(axis), *filled)
