"""What an operator is. Each states its shape rule, its numpy reference and its plain tensor expression together.

An operator is either a composite, which `expand`s into others, or a primitive of one of the kinds that kernels are
made from: `Elementwise`, `View`, `Indexed`, `ScalarSetup`, or a concatenation, reduction, pooling or product.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, dataclass_transform

import numpy as np

from opkiln.codegen.graph import Adjustment, Graph, Node, Quant, Tensor
from opkiln.errors import InvalidArgument
from opkiln.schedules.deferred import tirx
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.keys import Keyed
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Dimension, Shape, Size

Order = tuple[int, ...]  # of axes, as `np.transpose` takes it


class Type(NamedTuple):
    shape: Shape
    dtype: str
    quant: Quant | None = None


def same_elements(x: Tensor, shape: Sequence[int]) -> Type:
    return Type(tuple(shape), x.dtype, x.quant)


def with_extent(shape: Shape, axis: int, *extents: Size) -> Shape:
    """With these in place of one axis."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def permuted(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgument(message)


class Unequal(InvalidArgument):
    """Two sizes that a shape rule needs equal. If one is open, an importer may relate them."""

    def __init__(self, message: str, wanted: Size = 0, found: Size = 0) -> None:
        super().__init__(message)
        self.wanted, self.found = wanted, found


def require_equal(wanted: Sequence[Size], found: Sequence[Size], message: str) -> None:
    require(len(wanted) == len(found), message)
    for pair in zip(wanted, found, strict=True):
        if pair[0] != pair[1]:
            raise Unequal(message, *pair)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for axis in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        extent, *others = dict.fromkeys(size for size in axis if size != 1) or [1]
        if others:
            raise Unequal(f"shapes {' and '.join(map(str, shapes))} do not broadcast", extent, others[0])
        result.append(extent)
    return tuple(reversed(result))


def broadcast_shape(*tensors: Tensor) -> Shape:
    return broadcast_shapes(*(tensor.shape for tensor in tensors))


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op(Keyed, ABC):
    """Each subclass is a frozen dataclass, whose axes are never negative. Quantization belongs to the tensors.

    An `Elementwise` or `Indexed` one becomes part of a workload, so it states a key. The attributes and the methods
    after `expand` are all that passes, fusion and checks know of an operator that they do not rewrite by name.
    """

    moves = False  # it only rearranges, repeats or pads its `data_operands`
    keeps_encoding = False  # its reference asks only what an `EncodedArray` can do without decoding
    pools = False  # each output is an extreme, a sum or a mean of some inputs
    has_empty_windows = False  # some outputs may be pooled from no input
    reads_images = False  # its first input must have its channels last
    is_kernel = True  # otherwise a primitive is only a place in memory, or written C
    is_idle_on_same_type = False  # an output of the input's shape, type and scale is that input
    rescales = False  # it has an integer form, from quantized inputs to any scale and zero point
    rounds_one_way = False  # IEEE 754 fixes its results, so only a pass that merges factors can change them
    jumps = False  # an input's last bit can move the result by a whole step
    rounds_to_nearest = False  # and the steps lie at halves

    def __init_subclass__(cls, key: str = "") -> None:
        super().__init_subclass__(key)
        dataclass(frozen=True)(cls)

    @property
    def label(self) -> str:
        return type(self).__name__

    @property
    def may_refuse(self) -> bool:
        """Whether it can end a call with a status, so that it must run before any output is written."""
        return False

    @property
    def defines(self) -> Dimension | None:
        """The dimension that takes its output's value."""
        return None

    @abstractmethod
    def infer(self, *inputs: Any) -> Type:
        """The output's type from the input tensors, or `InvalidArgument`."""

    @abstractmethod
    def reference(self, node: Node, *values: Any) -> np.ndarray:
        """The result in numpy, wider than any kernel computes it. It is cast to the output's type afterwards."""

    def adjusted_reference(self, node: Node, values: Sequence[np.ndarray], adjust: Adjustment | None) -> np.ndarray:
        """The reference, with `adjust` applied to the nodes in its bodies."""
        return self.reference(node, *values)

    def encoded(self, node: Node, *values: Any) -> Any:
        """The result for constants, if it can be an `EncodedArray`. Moving narrow weights may keep them so."""
        return self.reference(node, *values) if self.keeps_encoding and isinstance(values[0], EncodedArray) else None

    def limits(self, node: Node) -> Iterable[Limit]:
        """What the shape rule needs of open sizes, where their bounds do not decide it."""
        return ()

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        """Add simpler nodes that compute this one, and return their result. A primitive returns None."""
        return None

    @property
    def selects(self) -> bool:
        """Whether each output is an input or padding, the same one after any increasing function of them all."""
        return self.moves

    @property
    def is_exact(self) -> bool:
        """Whether a float result has the same bits however it is computed."""
        return self.selects

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        """It passes over these several times, so they are best left contiguous."""
        return ()

    def data_operands(self, node: Node) -> tuple[Tensor, ...]:
        """The inputs, less any indices or table, which come last."""
        return node.inputs

    def is_pointwise(self, node: Node) -> bool:
        """Whether each output element depends only on the elements of `data_operands` at its own index."""
        return False

    def keeps_channels_apart(self, node: Node) -> bool:
        """Given equally long last axes: whether each output channel reads only that channel of the first input."""
        return self.is_pointwise(node)

    def in_order(self, node: Node, order: Order) -> "Op | None":
        """The operator for `data_operands` and an output that are transposed by `order`, if there is one."""
        return self if self.is_pointwise(node) else None

    def with_bodies(self, node: Node, change: Callable[[Graph], Graph]) -> Node:
        return node

    def multiply_adds(self, node: Node) -> Size:
        return 0


class AlongAxis(Op):
    """It treats all other axes alike."""

    axis: int

    def in_order(self, node: Node, order: Order) -> Op | None:
        return replace(self, axis=order.index(self.axis))


class Pointwise(Op):
    def is_pointwise(self, node: Node) -> bool:
        return True


class Elementwise(Pointwise):
    """One value from one value of each input, with numpy's broadcasting.

    If it has a `dtype`, it gives plain numbers of that type, and otherwise such elements as its first input has.
    """

    def infer(self, *inputs: Any) -> Type:
        shape, dtype = broadcast_shape(*inputs), getattr(self, "dtype", None)
        return Type(shape, dtype) if dtype else same_elements(inputs[0], shape)

    @abstractmethod
    def expression(self, *values: Any) -> Expr: ...


def tvm_function(name: str) -> Any:
    """As an operator's `expression`. Naming it does not load TVM."""
    return staticmethod(lambda *values: getattr(tirx, name)(*values))


# Operators in order. Each reads earlier values by number: first the operands', then the results.
Steps = tuple[tuple[Elementwise, tuple[int, ...]], ...]


class Strided(NamedTuple):
    """Where a tensor's elements lie in a buffer, counted in elements."""

    offset: int
    strides: Shape


class View(Op):
    """The same elements at other indices, which usually costs no copy."""

    moves, is_kernel = True, False

    @abstractmethod
    def view(self, source: Strided, shape: Shape) -> Strided | None:
        """The output's place from the input's place and shape, or None if the input must be made dense first."""

    def data_operands(self, node: Node) -> tuple[Tensor, ...]:
        return node.inputs[:1]


class Indexed(Op):
    """Each output element is an expression of input elements that it picks itself."""

    @abstractmethod
    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        """The value at `index` (int32). It stays on vector code where only the last indices use `index[-1]`."""

    def carried_axes(self, rank: int) -> int:
        """How many of its first operand's last axes are also the last of its output, index for index."""
        return 0


class ScalarSetup(Op):
    """A few values worked out once a call, in written C. It may refuse them, so no output is written earlier."""

    is_exact, is_kernel = True, False

    @property
    def may_refuse(self) -> bool:
        return True

    @property
    def sizes(self) -> Shape:
        return ()

    @abstractmethod
    def c_function(self) -> tuple[str, str]:
        """Parameters (pointers to each input and the output, then `sizes`) and a body that returns 0 or a status."""
