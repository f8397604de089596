"""Equal parts along one axis, each a dense copy."""

from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import Operator, port
from opkiln.codegen.operators.formulas import Applied
from opkiln.codegen.operators.launches import Launch, pointers
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Slice
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import Limit, Sizes, product, quotient
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import Operand, SizedElementwise

MAX_PARTS = 100_000  # as many as a model may have nodes


def _copied(x: Expr) -> Expr:
    return x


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
        yield Limit("the number of elements of x", product(self.shape))

    @property
    def _parts(self) -> int:
        return int(self.num_splits)

    @property
    def _axis(self) -> int:
        return int(self.axis) % len(self.shape)

    @property
    def _part_shape(self) -> Sizes:
        axis = self._axis
        return (*self.shape[:axis], quotient(self.shape[axis], self._parts), *self.shape[axis + 1 :])

    @property
    def inputs(self) -> list[Port]:
        return [port("x", self.dtype, self.shape)]

    @property
    def outputs(self) -> list[Port]:
        return [port(f"y{i}", self.dtype, self._part_shape) for i in range(self._parts)]

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        count = x.shape[self._axis] // self._parts
        return [graph.add(Slice(self._axis, i * count, count), x) for i in range(self._parts)]

    def launches(self) -> list[Launch]:
        workload = SizedElementwise(Applied(_copied), (Operand(self.dtype, "rows"),), self.dtype)
        rows, stride = product(self.shape[: self._axis]), product(self.shape[self._axis :])
        columns = product(self._part_shape[self._axis :])
        return [
            Launch(workload, pointers(1, 0, output=i), (rows, columns, product([columns, i]), stride, columns))
            for i in range(self._parts)
        ]
