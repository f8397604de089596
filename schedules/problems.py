"""What a kernel is asked to compute: small frozen records that every target's families understand.

A kernel computes one value for each index of `Workload.shape`. The problem gives a first value, the epilogue combines
it with side operands, and the result is stored. Pointer arguments come in this order: the problem's operands, the
epilogue's operands, the output. Strides count elements, so views and channel strides change no family.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

Expr = Any  # a TVM scalar expression
Shape = tuple[int, ...]
Combiner = Literal["sum", "max", "min", "prod"]


def identity(combiner: Combiner, dtype: str) -> float:
    """The result of combining nothing."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if dtype.startswith("float"):
        return np.inf if combiner == "min" else -np.inf
    return np.iinfo(dtype).max if combiner == "min" else np.iinfo(dtype).min


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


@dataclass(frozen=True)
class Access:
    """An operand whose element at an index lies at the sum of index times stride. A stride of 0 broadcasts."""

    dtype: str
    strides: Shape


class Reader(Protocol):
    """An operand as a function of its own index."""

    def __call__(self, *index: Expr) -> Expr: ...


class Formula(Protocol):
    """The fused elementwise operators' own expressions. It is hashable, and equal for equal arithmetic."""

    def __call__(self, values: Sequence[Expr]) -> Expr:
        """The result from the problem's value, if it has one, followed by the side operands' values."""


class Indexing(Protocol):
    """An operator's own expression for one element of its output."""

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr: ...


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    operands: tuple[Access, ...]  # over the kernel's shape
    output: Access


@dataclass(frozen=True)
class Elementwise:
    """No value of its own: the epilogue is the whole kernel. Copies and transposes are this too."""


@dataclass(frozen=True)
class Indexed:
    """Any operator whose plain expression picks elements of its operands."""

    rule: Indexing
    operands: tuple[Access, ...]  # each over its own shape
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Reduction:
    """Combine `x` over `extents`. Its strides cover the kernel's shape and then the extents."""

    combiner: Combiner
    x: Access
    extents: Shape
    accumulator: str
    ordered: bool = False  # floats are added one by one in index order, so the bits never vary


@dataclass(frozen=True)
class Product:
    """A matrix product or a convolution over padded input. The kernel's shape is (groups, *rows, columns).

    y[g, *r, n] = sum over k in `depth` of x[g, *r, *k] * w[g, *k, n], in float32 or, for integers, exactly in int32.
    Integer `x` lies in the workspace, so a kernel may read up to 64 bytes past it and multiply those by zero.
    """

    x: Access  # over (groups, *rows, *depth); for integers the last stride is 1
    depth: Shape
    w: Access | None  # over (groups, *depth, columns); None for constant weights, which the family packs
    w_dtype: str
    small: bool = False  # integers so small that any x plus any w fits int16


@dataclass(frozen=True)
class Window:
    """A depthwise convolution or a pooling. The kernel's shape is (batch, height, width, channels).

    Taps outside the image are left out. With weights, which are dense [height, width, channels], the taps are
    multiplied by them. `x` is converted to the accumulator's type first.
    """

    combiner: Combiner
    x: Access
    image: tuple[int, int]
    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    pads: tuple[int, int]  # top and left
    weighted: bool
    accumulator: str

    @property
    def weight_type(self) -> str:
        return "float32" if self.accumulator == "float32" else "int16"


@dataclass(frozen=True)
class Source:
    """The padded image that a convolution reads."""

    x: Access
    channels: int


@dataclass(frozen=True)
class TileTransform:
    """Winograd's change of basis for a 3x3 convolution whose output is covered by tiles of `size` squared.

    Forward, x is the padded input, and the kernel's shape is (batch, tiles down, tiles across, points * channels).
    Backward, x has that form, and the kernel's shape is the convolution's.

    With a `source`, tiles that an outlier would spoil are summed directly. Three more operands follow x: the weights
    as the product between the transforms has packed them, the columns in one of its panels as an int32, and the image.
    """

    forward: bool
    size: int
    x: Access
    image: tuple[int, int]  # of the convolution's output
    source: Source | None = field(default=None, metadata={"affects_tuning": False})


Problem = Elementwise | Indexed | Reduction | Product | Window | TileTransform
Kind = TypeVar("Kind", bound=Problem)


@dataclass(frozen=True)
class Workload:
    """One kernel's whole arithmetic. Equal workloads share their code and their tuning."""

    shape: Shape
    problem: Problem
    epilogue: Epilogue

    def problem_of(self, kind: type[Kind]) -> Kind:
        """For a family that has accepted the workload."""
        assert isinstance(self.problem, kind)
        return self.problem

    @property
    def steps(self) -> int:
        """Multiply-adds, or elements visited."""
        match self.problem:
            case Product(depth=inner) | Reduction(extents=inner) | Window(size=inner):
                return math.prod(self.shape) * math.prod(inner)
        return math.prod(self.shape)
