"""What a core operator is: a checked record of keywords, which becomes a graph."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from opkiln.codegen.graph import Calling, Graph, Node, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.program import Port
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, open_sizes, pinned

Arrays = dict[str, np.ndarray]


class GeneralCall(NamedTuple):
    """A call of one of an operator's `general_graphs`, with all its inputs and parameters."""

    graph: int
    dims: Shape
    outputs: slice = slice(None)


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """The fields are the user's keywords, and making the record checks them.

    Arrays have the ports' shapes, whatever their strides. Samples and references need pinned dimensions.
    """

    op: ClassVar[str]
    dtypes: ClassVar[tuple[DType, ...]] = (DType.float32, DType.int8, DType.uint8)

    name: str = ""  # its table's, in a list
    dtype: DType = DType.float32
    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", keywords.element_type(self.dtype, self.dtypes))
        for keyword, shape in self._shapes().items():
            object.__setattr__(self, keyword, keywords.shape(keyword, shape))
        self.check()
        _ = self.bounds  # reading them checks them
        for limit in self.limits():
            limit.check()

    def _shapes(self) -> dict[str, Shape]:
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.name.endswith("shape")}
        return {keyword: shape for keyword, shape in given.items() if shape is not None or keyword == "shape"}

    def check(self) -> None:  # noqa: B027
        """Raise `InvalidArgument` for a keyword that is invalid whatever the run-time dimensions are."""

    def _tensor(self, name: str, shape: Shape, prefix: str) -> Tensor:
        """Quantized by the keywords {prefix}_scale and {prefix}_zero_point, if the operator has them."""
        given = [getattr(self, key) for key in (f"{prefix}_scale", f"{prefix}_zero_point") if hasattr(self, key)]
        return Tensor(name, shape, self.dtype, keywords.quantization(prefix, self.dtype, *given) if given else None)

    @property
    def operands(self) -> list[Tensor]:
        return [self._tensor("x", self.shape, "input")]

    @property
    def results(self) -> list[Tensor]:
        return [self._tensor("y", self.result_shape, "output")]

    @property
    def result_shape(self) -> Shape:
        return self.shape

    @property
    def strides(self) -> dict[str, Shape]:
        """Of the operands and results that are not dense."""
        return {}

    @property
    def inputs(self) -> list[Port]:
        return [Port.of(x, x.name, self.strides.get(x.name)) for x in self.operands]

    @property
    def outputs(self) -> list[Port]:
        return [Port.of(y, y.name, self.strides.get(y.name)) for y in self.results]

    @abstractmethod
    def add_nodes(self, graph: Graph, *inputs: Any) -> list[Tensor]:
        """Compute the results in a graph, from tensors that have the operands' shapes and quantization."""

    def parameters(self) -> list[np.ndarray]:
        """The keywords in the form in which the general graphs take them, after the operands."""
        return []

    @abstractmethod
    def general_graphs(self) -> list[Graph]:
        """What `opkiln.ops` compiles and caches. They depend on nothing but `op` and `dtype`."""

    @abstractmethod
    def general_calls(self) -> list[GeneralCall]:
        """How the general graphs compute this record."""

    def _general_graph(self, dims: Shape, shapes: list[Shape], nodes: Callable[..., Tensor], **strides: Shape) -> Graph:
        """`nodes` is given the graph, operands x0, x1, ... of these shapes and the parameters, and returns y."""
        inputs = [Tensor(f"x{i}", shape, self.dtype) for i, shape in enumerate(shapes)]
        inputs += [Tensor(f"p{i}", value.shape, DType(value.dtype.name)) for i, value in enumerate(self.parameters())]
        graph = Graph(inputs, layer=self.op, calling=Calling(dims=tuple(map(str, dims)), strides=strides))
        graph.outputs["y"] = nodes(graph, *inputs)
        return graph

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The least and the greatest output, for an operator that has such keywords."""
        return None

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        """How far each output element may lie from the reference."""
        return 0.0

    def limits(self) -> Iterator[Limit]:
        for size in self._dimensions:
            yield Limit(str(size), size)
        for x in [*self.operands, *self.results]:
            span = (x.shape[0], self.strides[x.name][0]) if x.name in self.strides else x.shape
            yield Limit(f"the number of elements of {x.name}", math.prod(span))
            yield Limit(f"the number of rows of {x.name}", math.prod(x.shape[:-1]))

    @property
    def _dimensions(self) -> Shape:
        return tuple(open_sizes(tuple(self._shapes().values())))

    @property
    def dims(self) -> list[str]:
        """The run-time dimensions, in the order of the function's arguments."""
        return [str(size) for size in self._dimensions]

    def pinned(self, values: Mapping[str, int]) -> Self:
        """With numbers in place of these run-time dimensions."""
        shapes = self._shapes().items()
        changes: dict[str, Any] = {keyword: [pinned(size, values) for size in shape] for keyword, shape in shapes}
        return replace(self, **changes)

    def sample_inputs(self, rng: np.random.Generator) -> Arrays:
        feeds = {}
        for x in self.operands:
            if x.dtype.is_float:
                feeds[x.name] = rng.uniform(-8, 8, x.shape).astype(np.float32)
            else:
                feeds[x.name] = rng.integers(0, 256, x.shape, np.uint8).view(x.dtype)
        return feeds

    def graph(self) -> Graph:
        """For every value of the run-time dimensions, which its function checks before it writes anything."""
        dims, limits = tuple(self.dims), tuple(self.limits())
        calling = Calling(self.name, not self.name, dims=dims, limits=limits, strides=self.strides)
        graph = Graph(self.operands, layer=self.name or self.op, calling=calling)
        results = self.add_nodes(graph, *graph.inputs)
        graph.outputs = {y.name: result for y, result in zip(self.results, results, strict=True)}
        return graph

    def example_node(self) -> Node:
        """The graph's first node at any valid size, for what the node works out from scales and zero points."""
        return self.pinned(dict.fromkeys(self.dims, 1)).graph().nodes[0]

    def reference(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        return self.graph().reference(feeds)
