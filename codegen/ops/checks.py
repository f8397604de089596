"""Values that the model formats call errors. A constant is refused at build time, and any other value by a status.

A check gives back its input, so whatever reads the checked tensor comes after it and keeps it in the graph.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Op, ScalarSetup, Strided, Type, View, require, same_elements
from opkiln.codegen.ops.logic import Compare, Or
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.run_time_sizes import size_beside
from opkiln.codegen.status import Status
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import Shape


class Check(Op):
    status: ClassVar[Status]

    def infer(self, x: Tensor) -> Type:
        return same_elements(x, x.shape)

    @abstractmethod
    def faults(self, graph: Graph, x: Tensor) -> Tensor:
        """Add the nodes that tell which elements are errors."""

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        found = graph.add(Cast("uint8"), self.faults(graph, x))
        if x.size != 1:
            found = graph.add(Reduce("max", tuple(range(x.rank))), found)
        return graph.add(Approved(), x, graph.add(Verdict(self.status), found), like=node.output)


class CheckIndices(Check):
    """For an axis of this extent."""

    extent: int
    from_end: bool  # whether negative ones are allowed
    status = Status.BAD_INDEX

    @property
    def lowest(self) -> int:
        return -self.extent if self.from_end else 0

    def infer(self, x: Tensor) -> Type:
        require(x.dtype in ("int32", "int64"), f"indices are {x.dtype}")
        return super().infer(x)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if (outside := x[(x < self.lowest) | (x >= self.extent)]).size:
            allowed = f"{self.lowest} to {self.extent - 1}"
            raise InvalidArgument(f"the index {outside[0]} in {node.inputs[0].name!r} is outside the range {allowed}")
        return x

    def faults(self, graph: Graph, x: Tensor) -> Tensor:
        below = graph.add(Compare("lt"), x, size_beside(graph, x, self.lowest, x.dtype))
        return graph.add(Or(), below, graph.add(Compare("ge"), x, size_beside(graph, x, self.extent, x.dtype)))


class CheckDivisor(Check):
    status = Status.DIVISION_BY_ZERO

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        require(x.all(), f"the integer divisor {node.inputs[0].name!r} holds a zero")
        return x

    def faults(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.add(Compare("eq"), x, constant(0, x.dtype))


def checked_divisor(graph: Graph, dividend: Tensor, divisor: Tensor) -> Tensor:
    """Floats may be divided by zero."""
    return graph.add(CheckDivisor(), divisor) if divisor.dtype.is_integer and dividend.size else divisor


class Verdict(ScalarSetup):
    """Ends the call with a status unless its one byte is 0."""

    status: Status

    def infer(self, found: Tensor) -> Type:
        return Type((), "uint8")

    def reference(self, node: Node, found: np.ndarray) -> np.ndarray:
        require(not found.any(), self.status.meaning)
        return found.reshape(())

    def c_function(self) -> tuple[str, str]:
        body = f"*verdict = *found;\nreturn *found ? {self.status.c_name} : 0;"
        return "const uint8_t *found, uint8_t *verdict", body


class Approved(View):
    """(x, verdict) -> x."""

    def infer(self, x: Tensor, verdict: Tensor) -> Type:
        return same_elements(x, x.shape)

    def reference(self, node: Node, x: np.ndarray, verdict: np.ndarray) -> np.ndarray:
        return x

    def view(self, source: Strided, shape: Shape) -> Strided:
        return source


def unless(graph: Graph, x: Tensor, is_wrong: Tensor) -> Tensor:
    """`x`, in a call that one true bool ends for a bad argument."""
    return graph.add(Approved(), x, graph.add(Verdict(Status.BAD_ARGUMENT), graph.add(Cast("uint8"), is_wrong)))
