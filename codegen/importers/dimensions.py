"""A model's open dimensions, and what its layers turn out to need of them.

What is learned of the inputs' dimensions changes their shapes, and the model is then imported again: a dimension gets
narrower bounds, goes in steps, or gives way to an expression of the others. Whatever else must hold is a `Limit`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.input_shapes import Notice, identifiers
from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.errors import InvalidArgument, UnsupportedModel
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import (
    NeedsFixedSize,
    Shape,
    Size,
    dimension,
    dimensions_in,
    exact_quotient,
    is_open,
    least,
    maximum,
    minimum,
    most,
    pinned,
    values_at,
)

_SAMPLES = 512
_MOST_TRIED = 2**22  # values of one dimension
_LARGEST_FACTOR = 256  # by which one relation may widen a dimension's steps


class _Related(Exception):
    """The inputs' shapes have changed, so the import starts again."""


class Dimensions:
    """One function's. The builders of its loops' and branches' bodies share it."""

    def __init__(self, request: SizeRequest, stated: Mapping[str, StatedShape]) -> None:
        self.request = request
        names = identifiers(dict.fromkeys(size for shape in stated.values() for size in shape if isinstance(size, str)))
        self._shapes = {x: tuple(names.get(n, n) if isinstance(n, str) else n for n in s) for x, s in stated.items()}
        self._asked = {word: range(request.dims[name][0], request.dims[name][1] + 1) for name, word in names.items()}
        self._values = dict(self._asked)  # that each may take
        self._narrowed: dict[str, range] = {}  # for the next import
        self._replaced: dict[str, Size] = {}
        self._is_conditional = False
        self.limits: list[Limit] = []
        self.notes: list[str] = []  # for the user, once the import has ended

    @property
    def names(self) -> set[str]:
        """Of the inputs and their dimensions."""
        return {*self._shapes, *self._asked}

    def _stated(self, size: int | str) -> Size:
        """As the caller gives it."""
        return dimension(size, self._values[size][0], self._values[size][-1]) if isinstance(size, str) else size

    def _inner(self, size: int | str) -> Size:
        """As the graph has it."""
        if not isinstance(size, str):
            return size
        if size in self._replaced:
            others = dimensions_in(self._replaced[size])
            return pinned(self._replaced[size], {each.name: self._inner(each.name) for each in others})
        step, rest = self._values[size].step, self._values[size].start % self._values[size].step
        return (self._stated(size) - rest) // step * step + rest

    def shape_of(self, name: str) -> Shape:
        return tuple(map(self._inner, self._shapes[name]))

    def imported(self, read: Callable[[], Graph], notice: Notice) -> Graph:
        """The graph that `read` makes with these dimensions, and how it is called."""
        while True:
            self._values |= self._narrowed
            self._narrowed, self.limits, self.notes = {}, [], []
            for name in self._replaced:
                self.require(Limit(name, self._inner(name), self._values[name][0], self._values[name][-1]))
            try:
                graph = read()
            except _Related:
                continue
            except UnsupportedModel:
                if not self._narrowed:
                    raise
            if not self._narrowed:
                break
        for note in dict.fromkeys(self.notes):
            notice(note)
        for name, values in self._values.items():
            if values != self._asked[name]:
                steps = f" in steps of {values.step}" * (values.step > 1)
                notice(f"the model's layers take {name!r} only from {values[0]} to {values[-1]}{steps}")
        dims = tuple(name for name, values in self._values.items() if len(values) > 1)
        limits = tuple(dict.fromkeys([*self._own_limits(dims), *self.limits]))
        stated = {name: tuple(map(self._stated, shape)) for name, shape in self._shapes.items()}
        shapes = {name: shape for name, shape in stated.items() if shape != self.shape_of(name)}
        return replace(graph, calling=replace(graph.calling, dims=dims, limits=limits, shapes=shapes))

    def _own_limits(self, dims: Sequence[str]) -> Iterator[Limit]:
        for name in dims:
            values, size = self._values[name], self._stated(name)
            rest = values.start % values.step
            yield Limit(name, size, values[0], values[-1], 1 if rest else values.step)
            if rest:
                yield Limit(str(size - rest), size - rest, multiple=values.step)
        for name in self._replaced:
            yield Limit.equal(self._stated(name), self._inner(name))

    @contextmanager
    def conditionally(self) -> Iterator[list[Limit]]:
        """For layers that some calls skip. What they need changes no dimension, and ends up in the list."""
        first, before, found = len(self.limits), self._is_conditional, list[Limit]()
        self._is_conditional = True
        try:
            yield found
        finally:
            found += self.limits[first:]
            self.limits, self._is_conditional = self.limits[:first], before

    def lowest(self, size: Size) -> int:
        """As `least`, in the calls that the limits let through."""
        bounds, used = [least(size)], set(dimensions_in(size))
        for limit in (limit for limit in self.limits if used and used.issuperset(dimensions_in(limit.size))):
            bounds += [limit.least + least(size - limit.size), least(size + limit.size) - limit.most]
        return max(bounds)

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.lowest(b - a) >= 0 else b if self.lowest(a - b) >= 0 else minimum(a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.lowest(a - b) >= 0 else b if self.lowest(b - a) >= 0 else maximum(a, b)

    def require(self, limit: Limit) -> None:
        """Now if the size is a number, and otherwise at each call that could break it."""
        limit.check()
        size = limit.size
        if self.lowest(size) >= limit.least and self.lowest(-size) >= -limit.most and not size % limit.multiple:
            return
        rule = f"{limit.what} needs {limit}"
        if most(size) < limit.least or least(size) > limit.most:
            raise InvalidArgument(f"{rule}, which holds for no size within the bounds")
        if limit.multiple == 1 and not self._is_conditional:
            self._narrow(size, lambda values: (values >= limit.least) & (values <= limit.most), rule)
        self.limits.append(limit)

    def _narrow(self, size: Size, holds: Callable[[np.ndarray], np.ndarray], rule: str) -> bool:
        """If the size follows from one dimension, whose allowed values lie together."""
        name, *others = (each.name for each in dimensions_in(size))
        if others or name not in self._values or len(self._values[name]) > _MOST_TRIED:
            return False
        values = self._narrowed.get(name, self._values[name])
        allowed = np.flatnonzero(holds(values_at(size, {name: np.arange(values.start, values.stop, values.step)})))
        if len(allowed) < 2:
            only = f"only for {name} = {values[allowed[0]]}" if len(allowed) else f"for no {name} within its bounds"
            raise NeedsFixedSize(f"{rule}, which holds {only}", f"pin {name!r} with --shape, in place of --dim")
        if np.ptp(allowed) >= len(allowed):
            return False
        if len(allowed) < len(values):
            self._narrowed[name] = values[allowed[0] : allowed[-1] + 1]
        return True

    def equate(self, a: Size, b: Size, problem: str) -> None:
        """Afterwards the two have the same value in every call that is let through, or `problem` is raised."""
        difference, rule = a - b, f"{problem} unless {a} == {b}"
        names = [each.name for each in dimensions_in(difference)]
        if self.lowest(difference) > 0 or self.lowest(-difference) > 0:
            stated = [size for size in (a, b) if is_open(size) and dimensions_in(size)[0].name in self._values]
            raise NeedsFixedSize(problem, NeedsFixedSize.of(stated[0]).remedy) if stated else InvalidArgument(problem)
        is_free = not self._is_conditional and set(names) <= self._values.keys()
        if is_free and not self._equal(difference, {}).all():
            if self._replace(difference) or self._restrict(difference, rule):
                raise _Related
            if not is_open(a) or not is_open(b) or not self._equal(difference, {}).any():
                raise NeedsFixedSize(rule, NeedsFixedSize.of(difference).remedy)
        self.require(Limit.equal(a, b))

    def _equal(self, difference: Size, values: Mapping[str, range]) -> np.ndarray:
        """Whether it is 0, at random sizes. That only guides the search: a limit checks what bounds do not prove."""
        random, samples = np.random.default_rng(0), {}
        for each in dimensions_in(difference):
            choices = values.get(each.name, self._values[each.name])
            samples[each.name] = choices.start + choices.step * random.integers(len(choices), size=_SAMPLES)
        return values_at(difference, samples) == 0

    def _replace(self, difference: Size) -> bool:
        """Solves for one dimension: a sum rather than its part, and otherwise the latest."""
        solutions = {}
        for name in reversed(self._values):
            rest = pinned(difference, {name: 0})
            factor = pinned(difference, {name: 1}) - rest
            is_linear = factor != 0 and difference == factor * self._stated(name) + rest
            if is_linear and is_open(solution := exact_quotient(-rest, factor) or 0):
                solutions[name] = solution
        if solutions:
            name = min(solutions, key=lambda name: "-" in str(solutions[name]))
            self._replaced[name] = solutions[name]
        return bool(solutions)

    def _restrict(self, difference: Size, rule: str) -> bool:
        """To a part of a dimension's range, or to the narrowest steps with which the difference is 0."""
        if self._narrow(difference, lambda values: values == 0, rule):
            return True
        names = [each.name for each in dimensions_in(difference)]
        for kept in self._coarser(names):
            if min(map(len, kept.values())) > 1 and self._equal(difference, kept).all():
                for name in names:  # such as the batch, which is a mere factor
                    fewer = {other: values for other, values in kept.items() if other != name}
                    kept = fewer if self._equal(difference, fewer).all() else kept
                self._narrowed |= kept
                return True
        return False

    def _coarser(self, names: Sequence[str]) -> Iterator[dict[str, range]]:
        """Multiples first, then what is one more or less, as a side of 2^n + 1 is. Short ranges stay as they are."""
        for rest in (0, 1, -1):
            for factor in range(2, _LARGEST_FACTOR + 1):
                step = factor * min(self._values[name].step for name in names)
                if kept := {name: part for name in names if len(part := _part(self._values[name], step, rest)) > 1}:
                    yield kept


def _part(values: range, step: int, rest: int) -> range:
    """Those that leave this remainder."""
    stride = math.lcm(step, values.step) // values.step
    first = next((index for index, value in enumerate(values[:stride]) if (value - rest) % step == 0), len(values))
    return values[first::stride]
