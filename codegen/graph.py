"""The graph: typed tensors, and nodes in the order in which they run. Every node has one output."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Any

import numpy as np

from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray, as_held
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import (
    MAX_ELEMENTS,
    NeedsFixedSize,
    Shape,
    Size,
    is_open,
    least,
    most,
    open_sizes,
    pinned,
    solved,
    with_sizes,
)

if TYPE_CHECKING:
    from opkiln.codegen.ops.base import Op

MAX_RANK = 8
MAX_FOLDED_BYTES = 2**30
_LARGEST_COPIED_BYTES = 2**20  # larger weights are transposed only once, as they are packed


@dataclass(frozen=True)
class Quant:
    """An integer q stands for scale * (q - zero_point). With an axis, each index along it has its own pair."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @classmethod
    def of(cls, scale: float, zero_point: int) -> Quant:
        return cls((float(np.float32(scale)),), (int(zero_point),))

    @property
    def scale(self) -> np.float32:
        (scale,) = self.scales
        return np.float32(scale)

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point

    def arrays(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Scales and zero points, shaped to broadcast against the tensor."""
        shape = [] if self.axis is None else [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, np.float32).reshape(shape), np.array(self.zero_points, np.int32).reshape(shape)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Tensors are compared by identity; names are only for people and for a graph's inputs and outputs."""

    name: str
    shape: Shape
    dtype: DType
    quant: Quant | None = None
    data: np.ndarray | None = field(default=None, repr=False)  # set for a constant; narrow weights hold an EncodedArray
    sizes: np.ndarray | None = field(default=None, repr=False)  # what an importer knows of a shape tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", DType(self.dtype))
        if len(self.shape) > MAX_RANK:
            raise InvalidArgument(f"tensor {self.name!r} has rank {len(self.shape)}; the limit is {MAX_RANK}")
        if min(map(most, self.shape), default=0) < 0:
            raise InvalidArgument(f"tensor {self.name!r} would have the negative shape {self.shape}")
        if least(self.size) > MAX_ELEMENTS:
            raise InvalidArgument(f"tensor {self.name!r} has {self.size} elements; it must have fewer than 2^31")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.bytes

    @property
    def affine(self) -> Quant:
        """The quantization of a tensor that must have one."""
        if self.quant is None:
            raise InvalidArgument(f"tensor {self.name!r} has no scale and zero point")
        return self.quant

    def with_sizes(self, replacement: Callable[[Size], Size]) -> Tensor:
        # A branch that is not taken may have negative sizes.
        shape = tuple(size if is_open(size) else max(size, 0) for size in with_sizes(self.shape, replacement))
        return self if shape == self.shape else replace(self, shape=shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{'x'.join(map(str, self.shape))}]"


def constant(value: Any, dtype: str | None = None, name: str = "constant", quant: Quant | None = None) -> Tensor:
    data = as_held(value, dtype)
    return Tensor(name, data.shape, DType(data.dtype.name), quant, data)


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # the model's own name for the layer that this came from
    op: Op
    inputs: tuple[Tensor, ...]
    output: Tensor


Adjustment = Callable[[Node, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class State:
    """An output that is the next call's input. Both lie in the caller's state buffer, and are no arguments."""

    input: str
    output: str
    initial: np.ndarray | None = field(default=None, compare=False)  # zeros, at the least sizes, if there is none


@dataclass(frozen=True)
class Calling:
    """How a graph is called: by which name, with which other names for its tensors, and with which sizes."""

    function: str = ""
    is_main: bool = True  # it becomes NAME_run
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    outputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    dims: tuple[str, ...] = ()  # the run-time dimensions, in the order of the function's arguments
    limits: tuple[Limit, ...] = ()  # a call that breaks one is refused
    strides: Mapping[str, Shape] = field(default_factory=dict)  # of the inputs and outputs that are not dense
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of inputs, in dimensions that a relation has replaced
    states: tuple[State, ...] = ()
    seed: str | None = None  # the input from which its random numbers follow, which a caller may leave out
    precision: str = "f32"  # in which the model itself multiplies

    def stated_shape(self, x: Tensor) -> Shape:
        """An input's shape as its caller knows it."""
        return self.shapes.get(x.name, x.shape)


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)  # a tensor may be an input, a constant, or here twice
    nodes: list[Node] = field(default_factory=list)
    layer: str = ""  # names the nodes that are added next
    calling: Calling = Calling()
    siblings: tuple[Graph, ...] = ()  # the other signatures of the file that it was read from

    @classmethod
    def body_for(cls, like: Sequence[Tensor], layer: str) -> Graph:
        """An empty one, whose inputs have these tensors' shapes and types."""
        return cls([Tensor(f"input{i}", x.shape, x.dtype) for i, x in enumerate(like)], layer=layer)

    @property
    def functions(self) -> list[Graph]:
        """It and its siblings, each on its own."""
        return [replace(self, siblings=()), *self.siblings] if self.siblings else [self]

    def add(self, op: Op, *inputs: Tensor, name: str = "", like: Tensor | None = None) -> Tensor:
        """Append a node. `like` gives the output's name, type and quantization; its shape is not used."""
        shape, dtype, quant = op.infer(*inputs)
        if like is not None:
            name, dtype, quant = name or like.name, like.dtype, like.quant
        shape = tuple(size if is_open(size) else int(size) for size in shape)
        output = Tensor(name or f"{self.layer}/{op.label}", shape, DType(dtype), quant)
        self.nodes.append(Node(self.layer or output.name, op, inputs, output))
        return output

    def producers(self) -> dict[Tensor, Node]:
        return {node.output: node for node in self.nodes}

    def consumers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, each once. Being an output of the graph does not count."""
        readers = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(node)
        return readers

    def pruned(self) -> Graph:
        """Without the nodes that no output needs. Those that measure a size stay."""
        needed, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if node.output in needed or node.op.defines:
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, self.outputs, kept[::-1])

    def rewritten(self, *rules: Rule) -> Graph:
        """A new graph, in which the first rule that answers a node gives the tensor that replaces its output."""
        new = Rewrite(self)
        for node in self.nodes:
            new.visit(node, rules)
        new.outputs = {name: new.replaced.get(tensor, tensor) for name, tensor in self.outputs.items()}
        return new.pruned()

    def with_inputs(self, others: Mapping[Tensor, Tensor]) -> Graph:
        """With these of its inputs replaced, wherever they are read."""
        nodes = [replace(node, inputs=tuple(others.get(x, x) for x in node.inputs)) for node in self.nodes]
        outputs = {name: others.get(y, y) for name, y in self.outputs.items()}
        return Graph([others.get(x, x) for x in self.inputs], outputs, nodes)

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Graph:
        """With each body of its loops and branches changed."""
        return replace(self, nodes=[node.op.with_bodies(node, change) for node in self.nodes])

    def with_sizes(self, replacement: Callable[[Size], Size]) -> Graph:
        made = cache(lambda tensor: tensor.with_sizes(replacement))
        nodes = [
            Node(node.name, with_sizes(node.op, replacement), tuple(map(made, node.inputs)), made(node.output))
            for node in self.nodes
        ]
        outputs = {name: made(y) for name, y in self.outputs.items()}
        return replace(self, inputs=[*map(made, self.inputs)], outputs=outputs, nodes=nodes)

    def pinned(self, values: Mapping[str, Size]) -> Graph:
        """With these sizes for its dimensions."""
        return self.with_sizes(cache(lambda size: pinned(size, values)))

    def sizes_of(self, feeds: Mapping[str, np.ndarray]) -> dict[str, int]:
        """The dimensions that the inputs' shapes tell."""
        shapes = [(shape, x.name) for x in self.inputs for shape in (self.calling.shapes.get(x.name, ()), x.shape)]
        return solved(pair for shape, name in shapes for pair in zip(shape, np.shape(feeds[name]), strict=False))

    def evaluate(
        self, feeds: Mapping[str, np.ndarray], adjust: Adjustment | None = None, sizes: Mapping[str, int] | None = None
    ) -> dict[Tensor, np.ndarray]:
        """Every tensor's value, by the numpy references. Later nodes read what `adjust` makes of each result."""
        values = {tensor: np.asarray(feeds[tensor.name]) for tensor in self.inputs}
        sizes = {**self.sizes_of(feeds), **(sizes or {})}
        for node in self.nodes:
            values.update({t: t.data for t in node.inputs if t.data is not None})
            fixed = with_sizes(node, lambda size: pinned(size, sizes)) if sizes else node
            result = evaluate_node(fixed, [values[t] for t in node.inputs], adjust)
            values[node.output] = adjust(node, result) if adjust else result
            if node.op.defines:
                sizes[node.op.defines.name] = int(values[node.output])
        values.update({t: np.asarray(t.data) for t in self.outputs.values() if t.data is not None})
        return values

    def call(
        self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int] | None = None, adjust: Adjustment | None = None
    ) -> list[np.ndarray]:
        """The reference, by position."""
        values = self.evaluate({x.name: value for x, value in zip(self.inputs, inputs, strict=True)}, adjust, sizes)
        return [values[y] for y in self.outputs.values()]

    def reference(self, feeds: Mapping[str, np.ndarray], adjust: Adjustment | None = None) -> dict[str, np.ndarray]:
        values = self.evaluate(feeds, adjust)
        return {name: values[tensor] for name, tensor in self.outputs.items()}

    def __str__(self) -> str:
        lines = [f"input {tensor}" for tensor in self.inputs]
        lines += [f"{n.output} = {n.op}({', '.join(t.name for t in n.inputs)})" for n in self.nodes]
        return "\n".join(lines + [f"output {name} = {tensor}" for name, tensor in self.outputs.items()]) + "\n"


def evaluate_node(node: Node, values: Sequence[np.ndarray], adjust: Adjustment | None = None) -> np.ndarray:
    values = [np.asarray(value) if isinstance(value, EncodedArray) else value for value in values]
    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        return np.asarray(node.op.adjusted_reference(node, values, adjust)).astype(node.output.dtype, copy=False)


def is_known(node: Node) -> bool:
    """Whether its output is empty, or follows from constants and empty tensors, and from no open size."""
    follows = not node.output.size or all(x.data is not None or not x.size for x in node.inputs)
    return follows and not node.op.defines and not open_sizes(node if node.output.size else node.output.shape)


def kept_narrow(node: Node) -> Tensor | None:
    """The output of a node that `is_known`, if it can be held in fewer bits than its type has."""
    values = [x.data for x in node.inputs]
    result = node.op.encoded(node, *values) if node.output.size and all(x is not None for x in values) else None
    return replace(node.output, data=as_held(result)) if isinstance(result, EncodedArray) else None


def folded(node: Node) -> Tensor:
    """The output of a node that `is_known`, as a constant."""
    y = node.output
    if narrow := kept_narrow(node):
        return narrow
    if not y.size:
        return replace(y, data=np.zeros(y.shape, y.dtype))
    values = [np.zeros(x.shape, x.dtype) if x.data is None else x.data for x in node.inputs]
    stays_a_view = node.op.keeps_encoding and y.nbytes > _LARGEST_COPIED_BYTES
    return replace(y, data=np.asarray(evaluate_node(node, values), order=None if stays_a_view else "C"))


class Rewrite(Graph):
    """The graph that a rule adds to. The node that a rule sees already reads this graph's tensors."""

    def __init__(self, old: Graph) -> None:
        super().__init__(old.inputs)
        self.replaced: dict[Tensor, Tensor] = {}
        self._producers: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, int] = defaultdict(int)
        for tensor in [*(t for node in old.nodes for t in set(node.inputs)), *old.outputs.values()]:
            self._readers[tensor] += 1

    def add(self, op: Op, *inputs: Tensor, name: str = "", like: Tensor | None = None) -> Tensor:
        output = super().add(op, *inputs, name=name, like=like)
        self._producers[output] = self.nodes[-1]
        return output

    def producer(self, tensor: Tensor, kind: type | UnionType = object) -> Node | None:
        """The node that makes the tensor, if its operator is of this kind."""
        node = self._producers.get(tensor)
        return node if node and isinstance(node.op, kind) else None

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether more than one node or output of the old graph reads it."""
        return self.reader_count(tensor) > 1

    def reader_count(self, tensor: Tensor) -> int:
        return self._readers[tensor]

    def first_answer(self, node: Node, rules: Sequence[Rule]) -> Tensor | None:
        for rule in rules:
            with suppress(NeedsFixedSize):  # what it has added is pruned
                if answer := rule(self, node):
                    return answer
        return None

    def visit(self, old: Node, rules: Sequence[Rule]) -> None:
        node = replace(old, inputs=tuple(self.replaced.get(tensor, tensor) for tensor in old.inputs))
        self.layer = node.name
        result = self.first_answer(node, rules)
        if result is None:
            self.nodes.append(node)
            self._producers[node.output] = node
            return
        assert (result.shape, result.dtype) == (node.output.shape, node.output.dtype), f"{result} for {node.output}"
        self.replaced[node.output] = result
        self._readers[result] += self._readers[node.output]


Rule = Callable[[Rewrite, Node], Tensor | None]  # None leaves the node as it is
