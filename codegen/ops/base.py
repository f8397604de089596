"""What an operator is. Each states its shape rule, its numpy reference and its plain tensor expression together.

An operator is either a composite, which `expand`s into others, or a primitive of one of the kinds that kernels are
made from: `Elementwise`, `View`, `Indexed`, `ScalarSetup`, or a concatenation, reduction, pooling or product.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Tensor
from opkiln.errors import InvalidArgument
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape


class Type(NamedTuple):
    shape: Shape
    dtype: str
    quant: Quant | None = None


def same_elements(x: Tensor, shape: Sequence[int]) -> Type:
    return Type(tuple(shape), x.dtype, x.quant)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgument(message)


def broadcast_shape(*tensors: Tensor) -> Shape:
    extents = [set(axis) - {1} for axis in zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)]
    if any(len(each) > 1 for each in extents):
        raise InvalidArgument(f"shapes {' and '.join(str(t.shape) for t in tensors)} do not broadcast")
    return tuple(each.pop() if each else 1 for each in reversed(extents))


@dataclass(frozen=True)
class Op(Keyed, ABC):
    """Fields are hashable and axes are never negative. Quantization belongs to the tensors, not to the operator.

    An `Elementwise` or `Indexed` one becomes part of a workload, so it states a key.
    """

    @property
    def label(self) -> str:
        return type(self).__name__

    @abstractmethod
    def infer(self, *inputs: Any) -> Type:
        """The output's type from the input tensors, or `InvalidArgument`."""

    @abstractmethod
    def reference(self, node: Node, *values: Any) -> np.ndarray:
        """The result in numpy, wider than any kernel computes it. It is cast to the output's type afterwards."""

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        """Add simpler nodes that compute this one, and return their result. A primitive returns None."""
        return None


@dataclass(frozen=True)
class Elementwise(Op):
    """One value from one value of each input, with numpy's broadcasting."""

    def infer(self, *inputs: Any) -> Type:
        return same_elements(inputs[0], broadcast_shape(*inputs))

    @abstractmethod
    def expression(self, *values: Any) -> Expr: ...


class Strided(NamedTuple):
    """Where a tensor's elements lie in a buffer, counted in elements."""

    offset: int
    strides: Shape


@dataclass(frozen=True)
class View(Op):
    """The same elements at other indices, which usually costs no copy."""

    @abstractmethod
    def view(self, source: Strided, shape: Shape) -> Strided | None:
        """The output's place from the input's place and shape, or None if the input must be made dense first."""


@dataclass(frozen=True)
class Indexed(Op):
    """Each output element is an expression of input elements that it picks itself."""

    @abstractmethod
    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        """The value at `index` (int32). It stays on vector code where only the last indices use `index[-1]`."""


@dataclass(frozen=True)
class ScalarSetup(Op):
    """A few values worked out once a call, in written C. It may refuse them, so no output is written earlier."""

    @property
    def sizes(self) -> Shape:
        return ()

    @abstractmethod
    def c_function(self) -> tuple[str, str]:
        """Parameters (pointers to each input and the output, then `sizes`) and a body that returns 0 or a status."""
