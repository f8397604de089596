"""What a kernel is asked to compute: small frozen records that every target's families understand.

A kernel computes one value for each index of `Workload.shape`. The problem gives a first value, the epilogue combines
it with side operands, and the result is stored. Pointer arguments come in this order: the problem's operands, the
epilogue's operands, the output. Each open size follows as an int32. Strides count elements, so views and channel
strides change no family.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import Encoding
from opkiln.schedules.keys import Keyed
from opkiln.schedules.packings import Packing
from opkiln.schedules.sizes import Shape, Size, dense_strides

Expr = Any  # a TVM scalar expression
Combiner = Literal["sum", "max", "min", "prod"]


def identity(combiner: Combiner, dtype: str) -> float:
    """The result of combining nothing."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    return DType(dtype).limits[combiner == "min"]


@dataclass(frozen=True)
class Access(Keyed, key="Access(dtype, strides)"):
    """An operand whose element at an index lies at the sum of index times stride. A stride of 0 broadcasts."""

    dtype: DType
    strides: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", DType(self.dtype))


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
class Epilogue(Keyed, key="Epilogue(formula, operands, output)"):
    formula: Formula
    operands: tuple[Access, ...]  # over the kernel's shape
    output: Access


class Combination(NamedTuple):
    combiner: Combiner
    extents: Shape
    accumulator: DType


class Problem(Keyed):
    """Its plain tensor expression is `term`, or the terms of all steps of its `combination`, in order."""

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        """Its operands in a kernel of that shape, each with a shape of its own."""
        return []

    @property
    def combination(self) -> Combination | None:
        return None

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        """At an index of the kernel's shape, and a step within the combination's extents."""
        return None

    def work(self, shape: Shape) -> Size:
        return math.prod((*shape, *(self.combination.extents if self.combination else ())))


@dataclass(frozen=True)
class Elementwise(Problem, key="Elementwise"):
    """No value of its own: the epilogue is the whole kernel. Copies and transposes are this too."""


@dataclass(frozen=True)
class Indexed(Problem, key="Indexed(rule, operands, shapes)"):
    """Any operator whose plain expression picks elements of its operands."""

    rule: Indexing
    operands: tuple[Access, ...]  # each over its own shape
    shapes: tuple[Shape, ...]

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return list(zip(self.operands, self.shapes, strict=True))

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        return self.rule.element(operands, self.shapes, index)


@dataclass(frozen=True)
class Reduction(Problem, key="Reduction(combiner, x, extents, accumulator, ordered)"):
    """Combine `x` over `extents`. Its strides cover the kernel's shape and then the extents."""

    combiner: Combiner
    x: Access
    extents: Shape
    accumulator: DType
    ordered: bool = False  # floats are added one by one in index order, so the bits never vary

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return [(self.x, (*shape, *self.extents))]

    @property
    def combination(self) -> Combination:
        return Combination(self.combiner, self.extents, self.accumulator)

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        return operands[0](*index, *step).astype(self.accumulator)


@dataclass(frozen=True)
class Contraction(Reduction, key="Contraction(combiner, x, extents, accumulator, ordered, operands, formula)"):
    """Combine a formula of several operands. `x` is the one among them by whose strides a family chooses."""

    operands: tuple[Access, ...] = field(kw_only=True)
    formula: Formula = field(kw_only=True)

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return [(operand, (*shape, *self.extents)) for operand in self.operands]

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        return self.formula([read(*index, *step) for read in operands])


@dataclass(frozen=True)
class TileSchedule:
    """A user's schedule for a tile over the last axes of a stage."""

    machines: tuple[str, ...]
    tile: Shape
    steps: str  # TVM's trace, as JSON


@dataclass(frozen=True)
class Scheduled(Problem, key="Scheduled(terms, tile, steps)"):
    """A contraction, whose extents may be none, with the user's schedule for this machine."""

    terms: Contraction
    tile: Shape
    steps: str

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return self.terms.sources(shape)

    @property
    def combination(self) -> Combination | None:
        return self.terms.combination if self.terms.extents else None

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        return self.terms.term(operands, index, step)


@dataclass(frozen=True)
class Product(Problem, key="Product(x, depth, w, w_dtype, small; precision, encoding)"):
    """A matrix product or a convolution over padded input. The kernel's shape is (groups, *rows, columns).

    Integer `x` lies in the workspace, so a kernel may read up to 64 bytes past it and multiply those by zero.
    """

    x: Access  # over (groups, *rows, *depth); for integers the last stride is 1
    depth: Shape
    w: Access | None  # over (groups, *depth, columns); None for constant weights, which the family packs
    w_dtype: DType
    small: bool = False  # integers so small that any x plus any w fits int16
    precision: str = "f32"  # float operands may be rounded to this, and are summed in float32
    encoding: Encoding | None = None  # constant float32 weights come as an `EncodedArray`, and may be packed in this
    packing: Packing | None = None  # in which another variant has packed the constant weights, for this one too

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        weights = (shape[0], *self.depth, shape[-1])
        return [(self.x, (*shape[:-1], *self.depth)), (self.w or Access(self.w_dtype, dense_strides(weights)), weights)]

    @property
    def holds_bfloat16(self) -> bool:
        """Kernels see only the bits of that type."""
        return self.precision == "bf16" and self.x.dtype == self.w_dtype == DType.bfloat16.stored

    @property
    def combination(self) -> Combination:
        is_float = self.x.dtype.is_float or self.holds_bfloat16
        return Combination("sum", self.depth, DType.float32 if is_float else DType.int32)

    def widened(self, factor: Expr) -> Expr:
        if self.holds_bfloat16:
            return tirx.reinterpret("float32", factor.astype("uint32") << tirx.const(16, "uint32"))
        return factor.astype(self.combination.accumulator)

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        (x, w), (group, *row, column) = operands, index
        return self.widened(x(group, *row, *step)) * self.widened(w(group, *step, column))


@dataclass(frozen=True)
class BlockProduct(Product, key="BlockProduct(x, depth, w, w_dtype, encoding, steps)"):
    """A matrix product whose `x` is signed bytes, with a float32 step for each block of the weights' encoding.

    The steps follow the weights. So do int32 offsets, which are minus the middle level times the sum of each block.
    """

    steps: Access = field(kw_only=True)  # over (groups, *rows, blocks), as are the offsets

    @property
    def block(self) -> int:
        assert self.encoding
        return self.encoding.block

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        blocks = (*shape[:-1], self.depth[0] // self.block)
        return [*super().sources(shape), (self.steps, blocks), (Access(DType.int32, self.steps.strides), blocks)]

    @property
    def combination(self) -> Combination:
        return Combination("sum", self.depth, DType.float32)

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        return super().term(operands[:2], index, step) * operands[2](*index[:-1], tirx.truncdiv(step[0], self.block))


@dataclass(frozen=True)
class Window(
    Problem, key="Window(combiner, x, image, size, strides, dilations, pads, weighted, accumulator; group, zero_points)"
):
    """A depthwise convolution or a pooling. The kernel's shape is (batch, height, width, channels).

    In a `group` of several channels, each tap has that many sets of weights. Set j takes each channel to the one that
    lies j before it, around its group.
    """

    combiner: Combiner
    x: Access
    image: tuple[int, int]
    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    pads: tuple[int, int]  # top and left
    weighted: bool
    accumulator: DType
    group: int = 1
    zero_points: tuple[int, int] | None = None  # of x and of the weights, if both are bytes and yet to be centered

    @property
    def weight_type(self) -> DType:
        return DType.float32 if DType(self.accumulator).is_float else DType.int8 if self.zero_points else DType.int16

    def tap(self, x: Expr, weight: Callable[[], Expr]) -> Expr:
        """One term, in the accumulator's type."""
        x, *weights = (value.astype(self.accumulator) for value in ((x, weight()) if self.weighted else (x,)))
        if self.zero_points:
            return (x - self.zero_points[0]) * (weights[0] - self.zero_points[1])
        return x * weights[0] if weights else x

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        taps = (*self.size, self.group, shape[3])
        weights = [(Access(self.weight_type, dense_strides(taps)), taps)] if self.weighted else []
        return [(self.x, (shape[0], *self.image, shape[3])), *weights]

    @property
    def combination(self) -> Combination:
        return Combination(self.combiner, (*self.size, self.group)[: 2 + (self.group > 1)], self.accumulator)

    def term(self, operands: Sequence[Reader], index: Sequence[Expr], step: Sequence[Expr]) -> Expr:
        image, *pixel, channel = index
        y, x = (
            pixel[axis] * self.strides[axis] + step[axis] * self.dilations[axis] - self.pads[axis] for axis in (0, 1)
        )
        turn = step[2] if self.group > 1 else 0
        if self.group > 1:
            channel += (channel + turn) % self.group - channel % self.group
        tap = self.tap(operands[0](image, y, x, channel), lambda: operands[1](*step[:2], turn, channel))
        inside = tirx.all(y >= 0, y < self.image[0], x >= 0, x < self.image[1])
        return tirx.if_then_else(inside, tap, tirx.const(identity(self.combiner, self.accumulator), self.accumulator))


@dataclass(frozen=True)
class Source:
    """The padded image that a convolution reads."""

    x: Access
    channels: int


@dataclass(frozen=True)
class Transform(Problem, key="Transform(forward)"):
    """A change of basis before or after a faster form of a `Product`. It has no plain expression of its own."""

    forward: bool


@dataclass(frozen=True)
class TileTransform(Transform, key="TileTransform(forward, size, x, image)"):
    """Winograd's, for a 3x3 convolution whose output is covered by tiles of `size` squared.

    Forward, x is the padded input, and the kernel's shape is (batch, tiles down, tiles across, points * channels).
    Backward, x has that form, and the kernel's shape is the convolution's.

    With a `source`, tiles that an outlier would spoil are summed directly. Three more operands follow x: the weights
    as the product between the transforms has packed them, the columns in one of its panels as an int32, and the image.
    """

    size: int
    x: Access
    image: tuple[int, int]  # of the convolution's output
    source: Source | None = None


@dataclass(frozen=True)
class Attention(Problem, key="Attention(q, k, v, sides, keys, depth, scoring, zeroes_nan, flagged; precision)"):
    """softmax(scoring(q @ k.T, *sides)) @ v. The kernel's shape is (*batch, queries, width), with some batch axis.

    Its plain form is three workloads, into which it is spelled out for a machine that has no family for it.

    A row whose scores hold NaN or +infinity, or are all -infinity, has shares that are all NaN, or all 0 with
    `zeroes_nan`. A share of 0 still meets its value, which may be NaN. With no keys, the result is 0.
    """

    MOST_FEATURES: ClassVar[int] = 256  # in the depth and the width, which are fixed

    q: Access  # over (*batch, queries, depth)
    k: Access  # over (*batch, keys, depth); like v, it stays put along an axis of heads that share it
    v: Access  # over (*batch, keys, width)
    sides: tuple[Access, ...]  # over (*batch, queries, keys)
    keys: Size
    depth: int
    scoring: Formula  # for any values of the sides, it only rises or only falls with the product
    zeroes_nan: bool
    flagged: bool  # `zeroes_nan` holds only in rows for which the last side, the same for all keys, is not 0
    precision: str = "f32"  # the operands of both products may be rounded to this

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        *batch, queries, width = shape
        matrices = [(queries, self.depth), (self.keys, self.depth), (self.keys, width)]
        matrices += [(queries, self.keys)] * len(self.sides)
        return [(x, (*batch, *each)) for x, each in zip((self.q, self.k, self.v, *self.sides), matrices, strict=True)]

    def work(self, shape: Shape) -> Size:
        return math.prod((*shape[:-1], self.keys, self.depth + shape[-1]))


@dataclass(frozen=True)
class Normalization(Problem, key="Normalization(x, epsilon, centered)"):
    """Each row along the kernel's last axis, less its mean if `centered`, over sqrt(its mean square + epsilon).

    Like attention, its plain form is several workloads.
    """

    SHORTEST_ROW: ClassVar[int] = 16  # it has a fixed length, which fills a vector of any machine

    x: Access
    epsilon: float
    centered: bool

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return [(self.x, shape)]

    def work(self, shape: Shape) -> Size:
        return (2 + self.centered) * math.prod(shape)


Kind = TypeVar("Kind", bound=Problem)


@dataclass(frozen=True)
class Workload(Keyed, key="Workload(shape, problem, epilogue)"):
    """One kernel's whole arithmetic. Equal workloads share their code and their tuning."""

    shape: Shape
    problem: Problem
    epilogue: Epilogue

    def problem_of(self, kind: type[Kind]) -> Kind:
        """For a family that has accepted the workload."""
        assert isinstance(self.problem, kind)
        return self.problem

    @property
    def steps(self) -> Size:
        """Multiply-adds, or elements visited."""
        return self.problem.work(self.shape)
