"""Elementwise nodes in Python's own notation, for translators whose formulas are long."""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.logic import And, Compare, Div, Maximum, Minimum, Mod, Where
from opkiln.codegen.ops.movement import Reshape, Slice
from opkiln.codegen.ops.run_time_sizes import size_tensor
from opkiln.schedules.sizes import Size, is_open


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor of a graph, to which each operation adds a node. Numbers, arrays and sizes take its type."""

    graph: Graph
    tensor: Tensor

    def operand(self, value: Any) -> Tensor:
        if isinstance(value, Term | Tensor):
            return value if isinstance(value, Tensor) else value.tensor
        if is_open(value):
            return self.graph.add(Cast(self.tensor.dtype), size_tensor(self.graph, value, "int64"))
        return constant(value, self.tensor.dtype)

    def then(self, op: Op, *others: Any) -> "Term":
        return Term(self.graph, self.graph.add(op, self.tensor, *map(self.operand, others)))

    __add__ = partialmethod(then, Add())
    __sub__ = partialmethod(then, Sub())
    __mul__ = partialmethod(then, Mul())
    __truediv__ = partialmethod(then, Div())
    __mod__ = partialmethod(then, Mod())
    __and__ = partialmethod(then, And())
    __lt__ = partialmethod(then, Compare("lt"))
    __le__ = partialmethod(then, Compare("le"))
    __gt__ = partialmethod(then, Compare("gt"))
    __ge__ = partialmethod(then, Compare("ge"))
    equals = partialmethod(then, Compare("eq"))
    at_least = partialmethod(then, Maximum())
    at_most = partialmethod(then, Minimum())

    def __rsub__(self, other: Any) -> "Term":
        return Term(self.graph, self.operand(other)) - self

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        return condition.then(Where(), self, self.operand(otherwise))

    def cast(self, dtype: str) -> "Term":
        return self if self.tensor.dtype == dtype else self.then(Cast(dtype))

    def reshape(self, *shape: Size) -> "Term":
        return self if shape == self.tensor.shape else self.then(Reshape(shape))

    def part(self, axis: int, start: Size, count: Size = 1) -> "Term":
        return self.then(Slice(axis, start, count))
