"""A product whose block first computes its own rows of x, which saves the launch that would have stored them.

What feeds it may be a depthwise convolution, a pooling, elementwise work or another product, each with its epilogue.
Blocks that share rows repeat that work, so this pays only for small layers, whose time is mostly their launch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import combine
from opkiln.schedules.cuda.operands import Index, StridedPointer, WorkloadGrid, along_last, below
from opkiln.schedules.cuda.product import ProductBlock, SharedTiles, word_of
from opkiln.schedules.cuda.product_tiles import WORDS, TileKnobs, WordCounts
from opkiln.schedules.cuda.statements import Statements, across_lanes
from opkiln.schedules.cuda.tiled_products import L2_BYTES_PER_CYCLE, L2_CYCLES, ProductSize
from opkiln.schedules.intrinsics import substituted
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Access, Expr, Product, Reader, Reduction, Window, Workload, identity
from opkiln.schedules.sizes import Shape, ceil_div, rounded_up

_MOST_SLICES = 8
_MOST_TERMS = 32  # for each thread and vector, all of which are unrolled


@dataclass(frozen=True)
class FedProduct(Product, key="FedProduct(x, depth, w, w_dtype, feeder)"):
    """`x` is the dense result of `feeder`, and is never stored. Its operands take x's place, around the weights."""

    feeder: Workload = field(kw_only=True)

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        feeder = self.feeder
        first, *others = [*feeder.problem.sources(feeder.shape), *((x, feeder.shape) for x in feeder.epilogue.operands)]
        return [first, super().sources(shape)[1], *others]

    def work(self, shape: Shape) -> int:
        return super().work(shape) + self.feeder.steps


def _terms(feeder: Workload) -> int:
    return math.prod(feeder.problem.combination.extents) if feeder.problem.combination else 0


def _slices(feeder: Workload) -> int:
    """Threads that share each of its sums."""
    is_whole = isinstance(feeder.problem, Window) or (isinstance(feeder.problem, Reduction) and feeder.problem.ordered)
    return 1 if is_whole else min(1 << (max(_terms(feeder) // 8, 1).bit_length() - 1), _MOST_SLICES)


def can_feed(feeder: Workload) -> bool:
    if isinstance(feeder.problem, Window) and feeder.problem.group > 1:  # a vector's channels would turn
        return False
    return 0 < ceil_div(_terms(feeder), _slices(feeder)) <= _MOST_TERMS or feeder.problem.combination is None


def _fed_lanes(problem: FedProduct, lanes: int) -> int:
    return math.gcd(4, lanes, problem.depth[0], problem.feeder.shape[-1])


@dataclass(frozen=True)
class _FedCounts(WordCounts):
    vectors: int  # in a row of x
    slices: int
    fetched: int  # bytes from the L2 cache, for each vector
    instructions: int  # for each vector, in each of its slices

    def copies(self, knobs: TileKnobs) -> int:
        return ceil_div(knobs.words * knobs.column_threads, knobs.threads)

    def shared_bytes(self, knobs: TileKnobs) -> int:
        """The other steps of x lie there too."""
        return super().shared_bytes(knobs) + 4 * knobs.height * (self.steps(knobs) - knobs.stages_x) * knobs.words

    def cycles(self, knobs: TileKnobs) -> float:
        rounds = ceil_div(knobs.height * self.vectors * self.slices, knobs.threads)
        issuing = rounds * self.instructions * knobs.threads / 128
        fetching = knobs.height * self.vectors * self.fetched / L2_BYTES_PER_CYCLE
        waiting = rounds * (L2_CYCLES + 2 * self.instructions)
        return super().cycles(knobs) + math.hypot(waiting, self.load(knobs) * (issuing + fetching))


class FedTiles(SharedTiles):
    name = "cuda-fed-tiles"
    solves = FedProduct

    def counts(self, workload: Workload, size: ProductSize) -> _FedCounts:
        problem = workload.problem_of(FedProduct)
        feeder, lanes = problem.feeder, _fed_lanes(problem, size.lanes)
        terms, slices = _terms(feeder), _slices(feeder)
        # The L1 cache serves the taps that neighbours in a row share.
        reads = terms // feeder.problem.size[1] if isinstance(feeder.problem, Window) else max(terms, 1)
        return _FedCounts(
            **vars(super().counts(workload, size)),
            vectors=problem.depth[0] // lanes,
            slices=slices,
            fetched=reads * lanes * problem.sources(workload.shape)[0][0].dtype.bytes,
            instructions=ceil_div(terms, slices) * (10 + lanes) + 12 * lanes * len(feeder.epilogue.operands) + 40,
        )

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        _FedBlock(grid, workload, knobs).add_stages()


class _FedBlock(ProductBlock):
    def __init__(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        super().__init__(grid, workload, knobs)
        problem, chunk = workload.problem_of(FedProduct), WORDS * word_of(self.problem)
        self.feeder, self.lanes = problem.feeder, _fed_lanes(problem, knobs.lanes)
        self.length = self.steps * knobs.words * self.word
        self.pitch = (self.length // chunk | 1) * chunk  # which puts neighbouring rows in different banks
        self.fed = grid.shared_array("fed", problem.x.dtype, knobs.height * self.pitch)
        self.operands = [grid.sources[0], *grid.sources[2:]]

    def x_of_step(self, step: Expr) -> tuple[Reader, int]:
        return lambda row, k: self.fed(row * self.pitch + step * self.knobs.words * self.word + k), WORDS * self.word

    def sums(self) -> Reader:
        grid, tile, lanes, slices = self.grid, self.tile, self.lanes, _slices(self.feeder)
        shape = (self.knobs.height, tile.depth // lanes, slices)
        rounds, results = ceil_div(math.prod(shape), grid.threads), grid.array("feed", self.problem.x.dtype, lanes)
        padding = self.knobs.height * (self.length - tile.depth)
        with grid.written() as code:
            with code.loop("round", rounds, unrolled=False) as round_:
                number, is_dealt = grid.spread(math.prod(shape), 1, round_ * grid.threads)(0)
                row, vector, _ = unravel(number, shape)
                position = tirx.min(tile.top + row, tile.rows - 1) * tile.depth + vector * lanes
                self._feed(code, results, unravel(position, self.feeder.shape), part := grid.thread % slices)
                with code.when(tirx.all(is_dealt, part == 0)):
                    code.copy(lanes, self.fed(row * self.pitch + vector * lanes), results(0))
            if padding:
                with code.loop("i", ceil_div(padding, grid.threads), unrolled=False) as i:
                    row, k = unravel(i * grid.threads + grid.thread, (self.knobs.height, self.length - tile.depth))
                    with code.when(row < self.knobs.height):
                        code.set(self.fed(row * self.pitch + tile.depth + k), 0)
            code.barrier()
        return super().sums()

    def _feed(self, code: Statements, results: Any, index: Index, part: Expr) -> None:
        """One vector of the feeder's results, by its plain expression."""
        feeder, lanes, count = self.feeder, self.lanes, len(self.feeder.problem.sources(self.feeder.shape))
        sides = [self._loaded(code, side, index, len(index) - 1) for side in self.operands[count:]]
        values = [self._combined(code, index, part), *sides] if count else sides
        with code.loop("lane", lanes) as lane:
            code.set(results(lane), with_opaque_names(feeder.epilogue.formula([read(lane) for read in values])))

    def _combined(self, code: Statements, index: Index, part: Expr) -> Any:
        problem, slices = self.feeder.problem, _slices(self.feeder)
        assert problem.combination
        (combiner, extents, accumulator), terms = problem.combination, _terms(self.feeder)
        totals = self.grid.array("fed_totals", accumulator, self.lanes)
        with code.loop("lane", self.lanes) as lane:
            code.set(totals(lane), identity(combiner, accumulator))
        with code.loop("term", ceil_div(terms, slices)) as turn:
            number, exists = turn * slices + part, below(turn * slices + part, terms, rounded_up(terms, slices))
            step = unravel(tirx.min(number, terms - 1), extents)
            loaded = list(self._operands_of_term(code, index, step))
            with code.when(exists), code.loop("lane", self.lanes) as lane:
                readers = [lambda *_, read=read: read(lane) for read in loaded]
                term = problem.term(readers, along_last(index, lane), step)
                code.set(totals(lane), combine(combiner, totals(lane), term))
        with code.loop("lane", self.lanes) as lane:
            across_lanes(code, totals(lane), combiner, slices)
        return totals

    def _operands_of_term(self, code: Statements, index: Index, step: Index) -> Iterator[Reader]:
        """Each is loaded whether or not the term uses it, from the nearest place inside, so that no load waits."""
        sources, last = self.feeder.problem.sources(self.feeder.shape), tirx.Var("last", index[-1].ty.dtype)
        wanted: dict[int, Sequence[Expr]] = {}

        def noting(number: int, *at: Expr) -> Expr:
            wanted[number] = at
            return tirx.const(0, sources[number][0].dtype)

        self.feeder.problem.term(
            [lambda *at, i=i: noting(i, *at) for i in range(len(sources))], [*index[:-1], last], step
        )
        for number, (_, shape) in enumerate(sources):
            axis = next((axis for axis, i in enumerate(wanted[number]) if last.same_as(i)), None)
            at = [substituted(tirx.convert(i), {last: index[-1]}) for i in wanted[number]]
            if isinstance(self.feeder.problem, Window):
                at = [
                    i if own == axis else tirx.max(tirx.min(i, n - 1), 0)
                    for own, (i, n) in enumerate(zip(at, shape, strict=True))
                ]
            yield self._loaded(code, self.operands[number], at, axis)

    def _loaded(self, code: Statements, x: StridedPointer, index: Index, axis: int | None) -> Reader:
        """By lane, where the lanes lie along that axis, if along any."""
        values = self.grid.array(f"{x.pointer.name}_fed", x.dtype, self.lanes)
        if axis is None or not x.moves(axis):
            code.set(values(0), x.stored(*index))
            return lambda *_: values(0)
        self.grid.rely_on(x.pointer, width := x.width(self.lanes, axis))
        for lane in range(0, self.lanes, width):
            code.copy(width, values(lane), x.stored(*(i + lane * (own == axis) for own, i in enumerate(index))))
        return values
