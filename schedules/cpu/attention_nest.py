"""What both forms of attention's kernel share: a task, its running softmax, and the writing of its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from opkiln.schedules.addressing import offset, unravel, with_variables
from opkiln.schedules.cpu.nests import Store, runs
from opkiln.schedules.cpu.scratch import ScratchNest
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named, real
from opkiln.schedules.intrinsics import ROUNDING_SHIFT, int32, sequence
from opkiln.schedules.kernel import PrimFunc, Stmt, Tensor
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Attention, Expr, Workload
from opkiln.schedules.sizes import ceil_div, most
from opkiln.targets.machines import Cpu

_LOWEST = -(2 - 2.0**-23) * 2.0**127
_MOST_HEADROOM = 16
# Of 2^f for f from -1/2 to 1/2, within 2e-7, the constant term first.
_POWER_OF_TWO = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)


@dataclass(frozen=True)
class AttentionKnobs:
    vectors: int  # of queries in a task
    block: int  # keys between two updates of the softmax; a multiple of 8, and of the lanes


def _decay(x: Expr, halvings: int, keeps_nan: bool) -> Expr:
    """e^x / 2^halvings for x up to 0. It is 0 below the normal numbers, and for NaN unless that is kept."""
    bias = 126 - halvings  # the power of two is one too low and the series doubled, so that no product is subnormal
    low, shift, slope = real(-bias * math.log(2)), real(ROUNDING_SHIFT + bias), real(1 / math.log(2))

    def series(f: Expr, first: float, *others: float) -> Expr:
        if len(others) == 1:
            return f * real(2 * others[0]) + real(2 * first)
        return named(series(f, *others), lambda total: total * f + real(2 * first))

    def from_shifted(x: Expr, shifted: Expr) -> Expr:
        power = tirx.reinterpret("float32", tirx.reinterpret("uint32", shifted) << tirx.const(23, "uint32"))
        fraction = named(shift - shifted, lambda negated: x * slope + negated)
        return named(named(fraction, lambda f: series(f, *_POWER_OF_TWO)), lambda mantissa: mantissa * power)

    limited = named(x, lambda x: tirx.Select(x < low, low, x) if keeps_nan else tirx.Select(x > low, x, low))
    return named(limited, lambda x: named(x * slope + shift, lambda shifted: from_shifted(x, shifted)))


@dataclass(frozen=True)
class AttentionTask:
    """`count` queries from `first` on, at one index of the batch axes. The problem's open sizes are variables."""

    nest: ScratchNest
    machine: Cpu
    knobs: AttentionKnobs
    problem: Attention
    shape: Sequence[Expr]
    most_keys: int
    batch: Sequence[Expr]
    first: Expr
    count: Expr

    @classmethod
    def function(
        cls, workload: Workload, machine: Cpu, knobs: AttentionKnobs, body: Callable[["AttentionTask"], Stmt]
    ) -> PrimFunc:
        most_keys = most(workload.problem_of(Attention).keys)
        workload, sizes = with_variables(workload)
        nest, (*batch, queries, _), tile = ScratchNest(workload, sizes), workload.shape, knobs.vectors * machine.lanes

        def located(*index: Expr) -> Stmt:
            *outer, first, count = index
            problem = workload.problem_of(Attention)
            return body(cls(nest, machine, knobs, problem, workload.shape, most_keys, outer, first, count))

        def task(number: Expr) -> Stmt:
            *outer, part = unravel(number, (*batch, tiles := ceil_div(queries, tile)))
            if isinstance(tiles, int) and tiles == 1:
                return nest.lets([*outer, 0, queries], located)
            return nest.lets([*outer, part * tile, tirx.min(queries - part * tile, tile)], located)

        return nest.function(nest.span("task", nest.begin, nest.end, task))

    @property
    def width(self) -> int:
        return self.shape[-1]

    def over_blocks(self, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
        """Run `body(first key, number of keys)`."""
        keys, size = self.problem.keys, self.knobs.block

        def block(number: Expr) -> Stmt:
            if isinstance(keys, int) and (keys <= size or keys % size == 0):
                return self.nest.lets([number * size, min(keys, size)], body)
            return self.nest.lets([number * size, tirx.min(keys - number * size, size)], body)

        return self.nest.loop("block", ceil_div(keys, size), block)

    def score(self, product: Expr, sides: Sequence[Expr]) -> Expr:
        return with_opaque_names(self.problem.scoring([product, *sides]))

    def write(self, batch: Sequence[Expr], query: Expr, result: Callable[[Expr], Expr], total: Expr) -> Stmt:
        """One query's weighted sums of values, given the sum of their weights."""
        factor, keys = real(1) / total, self.problem.keys
        if self.problem.zeroes_nan:
            flag = self.nest.readers[-1](*batch, query, 0) if self.problem.flagged else None
            otherwise = (
                real(0) if flag is None else tirx.Select(flag > tirx.const(0, DType.of(flag)), real(0), real(math.nan))
            )
            factor = tirx.Select(total > real(0), factor, otherwise)
        if not isinstance(keys, int):
            factor = tirx.Select(keys > 0, factor, real(0))
        share = te.compute((1,), lambda _: factor, "share")

        def part(start: int, count: int, length: int) -> Store:
            return self.nest.store(
                f"y{start}",
                (count, length),
                lambda run, lane: result(start + run * length + lane) * share(0),
                lambda access, run, lane: offset((*batch, query, start + run * length + lane), access.strides),
            )

        return self.nest.tile([part(*run) for run in runs(self.width, self.machine.lanes, min(4, self.machine.lanes))])


class RunningSoftmax:
    """A softmax for each lane of a few vectors. Weights are relative to the highest score so far.

    For each block the caller fills `scores` and raises `top` to the highest of them. `update` turns the scores into
    weights in their place, and leaves in `fading` the factor for all that was summed before.
    """

    def __init__(self, task: AttentionTask, vectors: int, scores: int) -> None:
        self.nest, self.lanes, self.vectors = task.nest, task.machine.lanes, vectors
        self.zeroes_nan = task.problem.zeroes_nan
        # Weights are so small that their sum is at most 1. Sums of values then overflow no sooner than as written.
        self.headroom = min((task.most_keys - 1).bit_length(), _MOST_HEADROOM)
        self.scores = self.nest.scratch("scores", scores)
        names = ("top", "peak", "fading", "total", "added", "witness")
        arrays = (self.nest.scratch(name, vectors * self.lanes) for name in names)
        self.top, self.peak, self.fading, self.total, self._added, self._witness = arrays

    def each_lane(self, array: Tensor, vectors: int, value: Callable[[Expr], Expr]) -> Store:
        lanes = self.lanes
        return self.nest.keep(array, (vectors, lanes), lambda v, i: value(v * lanes + i), lambda v, i: v * lanes + i)

    def _filled(self, vectors: int, value: float, *arrays: Tensor) -> list[Store]:
        return [self.each_lane(array, vectors, lambda _: real(value)) for array in arrays]

    def start(self) -> Stmt:
        """From a finite peak, scores of -infinity are infinitely far, and not NaN."""
        vectors = self.vectors
        return self.nest.tile(
            [*self._filled(vectors, _LOWEST, self.top, self.peak), *self._filled(vectors, 0, self.total)]
        )

    def update(
        self,
        vectors: int,
        steps: Expr,
        by_step: int,
        by_vector: int,
        beside: Callable[[Expr], list[Store]] = lambda _: [],
    ) -> Stmt:
        """Each of the vectors has `steps` scores in each lane. A step leaves time for the stores `beside` it."""
        nest, lanes, top, keeps_nan = self.nest, self.lanes, self.top, not self.zeroes_nan

        def weigh(step: Expr) -> Stmt:
            def place(vector: Expr, lane: Expr) -> Expr:
                return step * by_step + vector * by_vector + lane

            def below(vector: Expr, lane: Expr) -> Expr:
                return self.scores(place(vector, lane)) - top(vector * lanes + lane)

            def weight(vector: Expr, lane: Expr) -> Expr:
                return with_opaque_names(_decay(below(vector, lane), self.headroom, keeps_nan))

            def add(sums: Tensor, term: Callable[[Expr, Expr], Expr]) -> Store:
                return nest.keep(
                    sums, (vectors, lanes), lambda v, i: sums(v * lanes + i) + term(v, i), lambda v, i: v * lanes + i
                )

            # Where weights drop NaN, a sum of the distances remembers it.
            stores = [] if keeps_nan else [add(self._witness, below)]
            stores.append(nest.keep(self.scores, (vectors, lanes), weight, place))
            return nest.tile([*beside(step), *stores, add(self._added, lambda v, i: self.scores(place(v, i)))])

        def total(lane: Expr) -> Expr:
            value = self.total(lane) * self.fading(lane) + self._added(lane)
            return value if keeps_nan else tirx.Select(self._witness(lane) <= real(0), value, real(math.nan))

        def fading(lane: Expr) -> Expr:
            return with_opaque_names(_decay(self.peak(lane) - top(lane), 0, keeps_nan))

        before = [self.each_lane(self.fading, vectors, fading), *self._filled(vectors, 0, self._added, self._witness)]
        after = [self.each_lane(self.total, vectors, total), self.each_lane(self.peak, vectors, top)]
        return sequence([nest.tile(before), nest.loop("step", steps, weigh), nest.tile(after)])


def held_below(index: Expr, end: Expr) -> Expr:
    """An index that stays in range by repeating the last."""
    return min(index, end - 1) if isinstance(index + end, int) else tirx.min(int32(index), int32(end - 1))


def is_always(size: Expr, number: int) -> bool:
    return isinstance(size, int) and size == number
