"""Equal parts along one axis, each a dense copy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import GeneralCall, Operator
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Slice
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, dimensions

MAX_PARTS = 100_000  # as many as a model may have nodes


@dataclass(frozen=True, kw_only=True)
class Split(Operator):
    op = "split"

    axis: int
    num_splits: int

    def check(self) -> None:
        rank, axis = len(self.shape), keywords.integer("axis", self.axis)
        require(rank, "a tensor of rank 0 has no axis to split")
        require(-rank <= axis < rank, f"axis must be from {-rank} to {rank - 1} for rank {rank}, not {axis}")
        Limit("num_splits", keywords.integer("num_splits", self.num_splits), 1, MAX_PARTS).check()

    def limits(self) -> Iterator[Limit]:
        for size in self.shape:
            yield Limit("each dimension", size, least=1)
        yield Limit(
            f"with num_splits = {self.num_splits}, axis {self.axis}", self.shape[self.axis], multiple=self._parts
        )
        yield Limit("the number of elements of x", math.prod(self.shape))

    @property
    def _parts(self) -> int:
        return int(self.num_splits)

    @property
    def _axis(self) -> int:
        return int(self.axis) % len(self.shape)

    @property
    def result_shape(self) -> Shape:
        axis = self._axis
        return (*self.shape[:axis], self.shape[axis] // self._parts, *self.shape[axis + 1 :])

    @property
    def results(self) -> list[Tensor]:
        return [Tensor(f"y{i}", self.result_shape, self.dtype) for i in range(self._parts)]

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        count = x.shape[self._axis] // self._parts
        return [graph.add(Slice(self._axis, i * count, count), x) for i in range(self._parts)]

    def general_graphs(self) -> list[Graph]:
        rows, length, start, count = dims = dimensions("rows", "length", "start", "count")
        return [self._general_graph(dims, [(rows, length)], lambda graph, x: graph.add(Slice(1, start, count), x))]

    def general_calls(self) -> list[GeneralCall]:
        rows, length = math.prod(self.shape[: self._axis]), math.prod(self.shape[self._axis :])
        count = length // self._parts
        return [GeneralCall(0, (rows, length, i * count, count), slice(i, i + 1)) for i in range(self._parts)]
