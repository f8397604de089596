"""Sizes that only a call can tell. Each value becomes one dimension, and what follows from it an expression of that."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.importers.shape_tensors import MOST_SIZES, Computed, Tabulated, is_size
from opkiln.codegen.importers.value_ranges import value_range
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.functions import Neg
from opkiln.codegen.ops.movement import Pad, Reshape, Slice
from opkiln.codegen.ops.run_time_sizes import Measure, inner_size
from opkiln.schedules.sizes import (
    MAX_ELEMENTS,
    Size,
    dimension,
    dimensions_in,
    exact_quotient,
    is_open,
    least,
    maximum,
    open_sizes,
    pinned,
)

if TYPE_CHECKING:
    from opkiln.codegen.importers.common import GraphBuilder

_ARITHMETIC: dict[type[Op], Callable[..., Size]] = {
    Add: operator.add,
    Mul: operator.mul,
    Neg: operator.neg,
    Sub: operator.sub,
}


def _is_small(x: Tensor) -> bool:
    return not is_open(*x.shape) and x.size <= MOST_SIZES


class Measurer:
    """For one question about the graph as it stands.

    A value is first written as a formula: a polynomial of sizes and of unknowns, which stand for the elements that
    no sum or product explains. So `start + length - start` is `length`, whatever `start` is.
    """

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self._unknowns: dict[str, Computed] = {}
        self._formulas: dict[Computed, Size] = {}

    def known(self, x: Tensor, index: int = 0) -> Size | None:
        """An element as a size, if that takes no further measuring, or only of integers with bounds of their own."""
        formula = self._formula(Computed(x, index))
        for name in self._names_in(formula) if self._explained(formula) is None else ():
            value = self._unknowns[name]
            low, high = value_range(self._producers, value.tensor)
            if value.tensor.dtype.is_integer and low >= 0 and high < MAX_ELEMENTS:
                self._measure(value, None, is_exact=True)
        return self._explained(formula)

    def difference(self, a: Tensor, b: Tensor) -> Size | None:
        """Of two single elements, if it takes no measuring."""
        return self._explained(self._formula(Computed(a, 0)) - self._formula(Computed(b, 0)))

    def size(self, x: Tensor, index: int = 0, bound: int | None = None) -> Size:
        """A negative value ends the call. `bound` is one that its use gives."""
        if (size := self.known(x, index)) is not None:
            return size
        formula = self._formula(Computed(x, index))
        for name in self._names_in(formula) if bound is None else ():
            factor = exact_quotient(formula, self._unknown(name))
            if factor is not None and not self._names_in(factor) and least(factor) > 0:
                return factor * self._measure(self._unknowns[name], None, is_exact=True)
        return self._measure(Computed(x, index), bound, is_exact=True)

    def count(self, x: Tensor, bound: int | None = None, role: str = "count") -> Size:
        """Of one element, of which a negative value counts as 0."""
        size = self.known(x) if bound is None else self._explained(self._formula(Computed(x, 0)))
        return self._measure(Computed(x, 0), bound, False, role) if size is None else maximum(size, 0)

    def _measure(self, value: Computed, bound: int | None, is_exact: bool, role: str = "count") -> Size:
        formula, graph = self._formula(value), self.graph
        for node, op, measured in self._measures():
            if measured == formula and (op.is_exact_value or not is_exact):
                return op.size
            if measured == formula and node in graph.nodes:  # one outside this body also runs when the body does not
                graph.nodes[graph.nodes.index(node)] = replace(node, op=replace(op, is_exact_value=True))
                return op.size
        low, high = value_range(self._producers, self._source(value).tensor)
        high = min(high, math.inf if bound is None else bound)
        limit = int(max(high, 1)) if high < MAX_ELEMENTS else graph.data_limit("a size in it")
        x = value.tensor
        one = graph.add(Slice(0, value.index, 1), graph.add(Reshape((x.size,)), x)) if x.size > 1 else x
        one = one if one.dtype == "int64" else graph.add(Cast("int64"), one)
        # With a least of 1, what follows need not allow for an empty tensor.
        lowest, name = int(low >= 1 and limit > 1), graph.new_name(f"{graph.layer}_{role}")
        size = inner_size(graph, one, name, limit, lowest, is_exact or low >= 0)
        self._producers |= graph.producers()
        self._formulas[Computed(one, 0)] = formula
        return size

    @property
    def _nodes(self) -> list[Node]:
        return [node for nodes in (*self.graph.enclosing, self.graph.nodes) for node in nodes]

    def _measures(self) -> list[tuple[Node, Measure, Size]]:
        """Each with the formula of its value."""
        found = ((node, node.op) for node in self._nodes if isinstance(node.op, Measure))
        return [(node, op, self._formula(Computed(node.inputs[0], 0))) for node, op in found]

    @cached_property
    def _producers(self) -> dict[Tensor, Node]:
        return {node.output: node for node in self._nodes}

    @cached_property
    def _numbers(self) -> dict[Tensor, int]:
        return _value_numbers(self._nodes)

    def _unknown(self, name: str) -> Size:
        return dimension(name, -MAX_ELEMENTS, MAX_ELEMENTS)

    def _names_in(self, formula: Size) -> list[str]:
        return [each.name for each in dimensions_in(formula) if each.name in self._unknowns]

    def _explained(self, formula: Size) -> Size | None:
        """In the dimensions that are measured already."""
        if not self._names_in(formula):
            return formula
        for _, op, measured in self._measures():
            if not (op.is_exact_value and set(names := self._names_in(measured)) & set(self._names_in(formula))):
                continue
            if measured == self._unknown(names[0]):
                formula = pinned(formula, {names[0]: op.size})
            elif factor := exact_quotient(self._unknown_part(formula), self._unknown_part(measured)):
                formula += factor * (op.size - measured)
        return None if self._names_in(formula) else formula

    def _unknown_part(self, formula: Size) -> Size:
        return formula - pinned(formula, dict.fromkeys(self._unknowns, 0))

    def _source(self, value: Computed) -> Computed:
        """The same element before it was moved about or widened."""
        while node := self._producers.get(value.tensor):
            op, (x, *_) = node.op, node.inputs
            moved = op.data_operands(node)
            others = [each.data for each in node.inputs[len(moved) :]]
            if op == Cast("int64") and x.dtype.is_integer and x.dtype != "uint64":
                value = Computed(x, value.index)
            elif op.moves and not isinstance(op, Pad) and all(map(_is_small, moved)) and _all_known(node, others):
                places = (np.reshape([Computed(t, i) for i in range(t.size)], t.shape) for t in moved)
                value = np.ravel(op.reference(node, *places, *others))[value.index]
            else:
                break
        return value

    def _formula(self, value: Computed) -> Size:
        if value not in self._formulas:
            self._formulas[value] = self._new_formula(value)
        return self._formulas[value]

    def _new_formula(self, value: Computed) -> Size:
        if (size := _stated(value)) is not None or (size := _stated(value := self._source(value))) is not None:
            return size
        y, node = value.tensor, self._producers.get(value.tensor)
        if node and isinstance(node.op, Add | Sub | Mul | Neg) and y.dtype in ("int32", "int64"):
            places = (np.broadcast_to(np.arange(x.size).reshape(x.shape), y.shape) for x in node.inputs)
            sources = (Computed(x, int(each.flat[value.index])) for x, each in zip(node.inputs, places, strict=True))
            return _ARITHMETIC[type(node.op)](*map(self._formula, sources))
        self._unknowns[name := f"value {self._numbers.setdefault(y, ~len(self._numbers))} {value.index}"] = value
        return self._unknown(name)


def _all_known(node: Node, others: list[np.ndarray | None]) -> bool:
    return all(each is not None for each in others) and not open_sizes(node.op)


def _stated(value: Computed) -> Size | None:
    """What folding and shape arithmetic have found."""
    x = value.tensor
    each = x.data.item(value.index) if x.data is not None else None if x.sizes is None else x.sizes.flat[value.index]
    each = each.as_size() if isinstance(each, Tabulated) else each
    return each if is_size(each) else None


def _value_numbers(nodes: Sequence[Node]) -> dict[Tensor, int]:
    """The same number for the results of equal operators on equal inputs. Exporters repeat such nodes freely."""
    kinds: dict[Hashable, int] = {}
    numbers: dict[Tensor, int] = {}
    for node in nodes:
        for x in (x for x in node.inputs if x not in numbers):
            contents = (x.shape, x.dtype, x.data.tobytes()) if x.data is not None and _is_small(x) else x
            numbers[x] = kinds.setdefault((contents, x.quant), len(kinds))
        numbers[node.output] = kinds.setdefault(
            (node.op, node.output.quant, *map(numbers.get, node.inputs)), len(kinds)
        )
    return numbers
