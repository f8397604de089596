"""What the forms of attention share: its operands, and a softmax that takes the keys a few at a time."""

import math
from collections.abc import Callable
from typing import cast

from tvm import tirx

from opkiln.schedules.combining import combine
from opkiln.schedules.cuda.operands import Index, WorkloadGrid
from opkiln.schedules.cuda.statements import Statements, across_lanes
from opkiln.schedules.expressions import real
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Attention, Expr, Reader


class Head:
    """One matrix of each operand."""

    def __init__(self, grid: WorkloadGrid, batch: Index) -> None:
        self.problem, self.batch = cast(Attention, grid.problem), batch
        self.q, self.k, self.v, *self._sides = grid.sources
        self.queries, self.width = grid.shape[-2:]
        self.keys, self.depth = self.problem.keys, self.problem.depth

    def score(self, product: Expr, query: Expr, key: Expr) -> Expr:
        """A key past the end gets no share."""
        index = (*self.batch, tirx.min(query, self.queries - 1), tirx.min(key, self.keys - 1))
        score = with_opaque_names(self.problem.scoring([product, *(side.stored(*index) for side in self._sides)]))
        return tirx.call_pure_extern("float32", "either", key < self.keys, score, real(-math.inf))

    def result(self, mean: Expr, highest: Expr, query: Expr) -> Expr:
        """Where the highest score is not finite, the mean was taken with shares of 0."""
        stands = tirx.any(_is_finite(highest), tirx.convert(self.keys) <= 0)
        if self.problem.flagged:
            flag = self._sides[-1].stored(*self.batch, tirx.min(query, self.queries - 1), 0)
            stands = tirx.any(stands, flag != 0)
        elif self.problem.zeroes_nan:
            return mean
        return tirx.Select(stands, mean, real(math.nan))


def _is_finite(value: Expr) -> Expr:
    return tirx.abs(value) < real(math.inf)


def _exp(value: Expr) -> Expr:
    return tirx.call_pure_extern("float32", "exp2f", value * real(1 / math.log(2)))


class RunningSoftmax:
    """For each of a thread's rows, which `sharers` neighbouring lanes have in common.

    The shares so far always add up to 1, so the weighted mean of the values cannot overflow.
    """

    def __init__(self, grid: WorkloadGrid, code: Statements, name: str, rows: int, sharers: int = 1) -> None:
        self._code, self._rows, self._sharers = code, rows, sharers
        self.highest, self.total, self.kept = (
            grid.array(f"{name}_{part}", "float32", rows) for part in ("highest", "total", "kept")
        )
        self._found, self._added = (grid.array(f"{name}_{part}", "float32", 1)(0) for part in ("found", "added"))
        with code.loop("row", rows) as row:
            code.set(self.highest(row), -math.inf)
            code.set(self.total(row), 0)

    def take(self, scores: Reader, count: int, weight: Callable[[Expr], Expr] | None = None) -> None:
        """Turn scores by (row, key) into shares, beside which the mean so far has the share `kept`."""
        code, found, added = self._code, self._found, self._added
        with code.loop("row", self._rows) as row:
            highest, total, kept = self.highest(row), self.total(row), self.kept(row)

            def if_finite(value: Expr) -> Expr:
                return tirx.Select(_is_finite(found), value, real(0))

            code.set(found, highest)
            with code.loop("key", count) as key:
                code.set(found, combine("max", found, scores(row, key)))
            across_lanes(code, found, "max", self._sharers)
            code.set(added, 0)
            with code.loop("key", count) as key:
                power = _exp(scores(row, key) - found)
                code.set(scores(row, key), if_finite(power if weight is None else power * weight(key)))
                code.set(added, added + scores(row, key))
            across_lanes(code, added, "sum", self._sharers)
            code.set(kept, if_finite(total * _exp(highest - found)))
            code.set(total, kept + added)
            code.set(highest, found)
            code.set(added, if_finite(real(1) / total))
            code.set(kept, kept * added)
            with code.loop("key", count) as key:
                code.set(scores(row, key), scores(row, key) * added)
