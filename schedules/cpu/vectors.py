"""The general schedule: any problem's plain expression, as vectors along the last axis.

Where that axis is open, the kernel holds a ladder of tiles and takes the widest that fits. The last tile of a row moves
back to end with it, so nothing outside is touched and only rows shorter than every vector are scalar.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import te, tirx

from opkiln.schedules.addressing import offset, with_variables
from opkiln.schedules.combining import reducer
from opkiln.schedules.cpu.nests import Finish, Nest, Store, first_that_holds, sequence, unroll_vectors, widest_run
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Access, Elementwise, Expr, Problem, Reader, TileTransform, Workload
from opkiln.schedules.sizes import Size, is_open, most
from opkiln.targets.machines import Cpu

Row = Callable[[list[Expr], Expr, Expr], Stmt]  # from the outer index, and where to begin and end on the last axis


@dataclass(frozen=True)
class VectorKnobs:
    lanes: int
    vectors: int  # in each pass of the loop

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def halvings(self) -> Iterator["VectorKnobs"]:
        """Ever narrower tiles, down to one of a single element."""
        yield from (VectorKnobs(self.lanes, self.vectors >> step) for step in range(1, self.vectors.bit_length()))
        yield from (VectorKnobs(self.lanes >> step, 1) for step in (1, 2, 3) if self.lanes >> step >= 4)
        yield VectorKnobs(1, 1)


def fitted(size: Size, lanes: int, vectors: int) -> VectorKnobs:
    """The widest tile up to the given one whose overlapping last pass repeats little work."""
    if (extent := most(size)) < lanes:
        return VectorKnobs(1 << (extent.bit_length() - 1) if extent > 8 else extent, 1)
    counts = range(min(vectors, extent // lanes), 0, -1)
    return VectorKnobs(lanes, min(counts, key=lambda count: -(-extent // (count * lanes)) * (count + 0.25)))


def _task_axis(shape: Sequence[Expr]) -> int:
    return next((axis for axis, extent in enumerate(shape) if extent != 1), 0)


def each_row(nest: Nest, shape: Sequence[Expr], row: Row) -> Stmt:
    """Loops over a shape, whose first axis of any length is the task range."""
    split = _task_axis(shape)

    def axis(index: list[Expr]) -> Stmt:
        begin, end = (nest.begin, nest.end) if len(index) == split else (0, shape[len(index)])
        if len(index) == len(shape) - 1:
            return row(index, begin, end)
        return nest.span(f"i{len(index)}", begin, end, lambda i: axis([*index, i]))

    return axis([])


def _transposes(workload: Workload) -> bool:
    """Whether an operand's neighbours along the last axis lie far apart, and along another axis side by side."""
    gathered = [side.strides for side in workload.epilogue.operands if abs(most(side.strides[-1])) > 4]
    is_long = not is_open(workload.shape[-1]) and workload.shape[-1] >= 64
    return is_long and not workload.problem.combination and any(1 in strides[:-1] for strides in gathered)


def _last_axis_first(nest: Nest, shape: Sequence[Expr], width: int, tile: Callable[[list[Expr], Expr], Stmt]) -> Stmt:
    """Each tile's cache lines are used up, by all the other indices, before the next tile's are fetched."""

    def axis(index: list[Expr], start: Expr) -> Stmt:
        if len(index) == len(shape) - 1:
            return tile(index, start)
        return nest.loop(f"i{len(index)}", shape[len(index)], lambda i: axis([*index, i], start))

    return nest.cover("start", nest.begin, nest.end, width, lambda start: axis([], start))


def first_axis_tasks(shape: Sequence[int], width: int) -> Tasks:
    axis = _task_axis(shape)
    return Tasks(shape[axis], width if axis == len(shape) - 1 else 1, in_row_order=True)


def keep_in_registers(sch: Schedule, block_name: str, lanes: int) -> None:
    """For a stage of shape (1, width): its reduction loops go outside its vectors."""
    block = sch.get_sblock(block_name)
    row, column, *steps = sch.get_loops(block)
    vector, lane = sch.split(column, [None, lanes])
    sch.reorder(*steps, row, vector, lane)
    unroll_vectors(sch, [row, vector, lane])
    sch.decompose_reduction(block, steps[0])


def _reader(x: Tensor, access: Access) -> Reader:
    return lambda *index: x(offset(index, access.strides))


@dataclass(frozen=True)
class Rung:
    """One tile of a ladder. It may solve a cheaper problem than the workload's, where a condition allows that."""

    knobs: VectorKnobs
    problem: Problem
    condition: Expr = True


class Vectors(Family):
    name = "vectors"
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return "it has no plain expression" if isinstance(workload.problem, TileTransform) else None

    def _lanes(self, workload: Workload, machine: Cpu) -> int:
        if combination := workload.problem.combination:
            return widest_run([combination.accumulator], machine.vector_bytes)
        epilogue, sources = workload.epilogue, workload.problem.sources(workload.shape)
        accesses = [*(access for access, _ in sources), *epilogue.operands, epilogue.output]
        streamed = [access.dtype for access in accesses if any(access.strides[-1:])]
        return widest_run(streamed or [epilogue.output.dtype], machine.vector_bytes)

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        lanes = self._lanes(workload, machine)
        # Four vectors in a pass hide a loop's overhead, and a long formula's latency. Gathering them is code enough.
        contiguous = all(side.strides[-1] in (0, 1) for side in workload.epilogue.operands)
        plain = isinstance(workload.problem, Elementwise) and contiguous
        floats = any(side.dtype == "float32" and side.strides[-1] for side in workload.epilogue.operands)
        if floats and lanes == 4 * machine.lanes:  # one vector of bytes is four of floats already
            return fitted(workload.shape[-1], lanes, 1)
        return fitted(workload.shape[-1], lanes, 4 if plain else max(1, 2 * machine.lanes // lanes))

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[VectorKnobs]:
        yield self.default_knobs(workload, machine)
        widest = self._lanes(workload, machine)
        others = (VectorKnobs(lanes, vectors) for lanes in (widest, widest // 2) for vectors in (1, 2, 4, 8))
        yield from (knobs for knobs in others if 0 < knobs.width <= most(workload.shape[-1]))

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        if _transposes(workload):
            return Tasks(workload.shape[-1], knobs.width)
        return first_axis_tasks(workload.shape, knobs.width)

    def ladder(self, problem: Problem, knobs: VectorKnobs) -> list[Rung]:
        """The widest first. The problem's open sizes are variables."""
        narrower = knobs.halvings() if problem.combination else VectorKnobs(knobs.lanes, 1).halvings()
        return [Rung(each, problem) for each in (knobs, *narrower)]

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        builder = _Builder(workload)
        return builder.function(self.ladder(builder.problem, knobs))


class _Builder:
    def __init__(self, workload: Workload) -> None:
        self.transposes = _transposes(workload)
        workload, sizes = with_variables(workload)
        self.nest, self.shape, self.problem = Nest(sizes=sizes), workload.shape, workload.problem
        sources = enumerate(self.problem.sources(self.shape))
        self.readers = [_reader(self.nest.operand(access.dtype, f"x{i}"), access) for i, (access, _) in sources]
        self.finish = Finish(self.nest, workload.epilogue)

    def function(self, ladder: Sequence[Rung]) -> PrimFunc:
        """A task range is at least a grain long unless it is the whole row, so the row's length picks the tile."""

        def fits(rung: Rung) -> Expr:
            width = rung.knobs.lanes if self._ends_in_single_vectors(rung) else rung.knobs.width
            tests = [test for test in (width == 1 or self.shape[-1] >= width, rung.condition) if test is not True]
            return all(test is not False for test in tests) and (not tests or tirx.all(*tests))

        return self.nest.function(first_that_holds((fits(rung), partial(self._loops, rung)) for rung in ladder))

    def _ends_in_single_vectors(self, rung: Rung) -> bool:
        """An open row may be barely longer than a tile. Few sums would wait on each other, though."""
        return rung.knobs.vectors > 1 and not isinstance(self.shape[-1], int) and not self.problem.combination

    def _loops(self, rung: Rung) -> Stmt:
        nest, knobs, tile = self.nest, rung.knobs, partial(self._tile, rung.problem, rung.knobs)
        if self.transposes:
            return _last_axis_first(nest, self.shape, knobs.width, tile)

        def row(outer: list[Expr], begin: Expr, end: Expr) -> Stmt:
            if not self._ends_in_single_vectors(rung):
                return nest.cover("start", begin, end, knobs.width, partial(tile, outer))
            passes = tirx.truncdiv(end - begin, knobs.width)
            whole = nest.loop("whole", passes, lambda i: tile(outer, begin + i * knobs.width))
            single = partial(self._tile, rung.problem, VectorKnobs(knobs.lanes, 1), outer)
            return sequence([whole, nest.cover("start", begin + passes * knobs.width, end, knobs.lanes, single)])

        return each_row(nest, self.shape, row)

    def _tile(self, problem: Problem, knobs: VectorKnobs, outer: list[Expr], start: Expr) -> Stmt:
        def index(column: Expr) -> list[Expr]:
            return [*(column * 0 + i for i in outer), start + column]

        def finished(value: Callable[[Expr], Expr]) -> list[Store]:
            return [
                self.finish.store(
                    "out",
                    (knobs.vectors, knobs.lanes),
                    (lambda vector, lane: value(vector * knobs.lanes + lane)) if self.readers else None,
                    lambda access, vector, lane: offset(index(vector * knobs.lanes + lane), access.strides),
                )
            ]

        if not (problem.combination and self.problem.combination):
            return self.nest.tile(finished(lambda column: problem.term(self.readers, index(column), ())))
        combined, accumulator = reducer(problem.combination.combiner), self.problem.combination.accumulator
        step = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(problem.combination.extents)]
        totals = te.compute(
            (1, knobs.width),
            lambda _, column: combined(problem.term(self.readers, index(column), step), step),
            "totals",
        )
        stores = finished(lambda column: totals(0, column).astype(accumulator))
        return self.nest.tile(stores, lambda sch: keep_in_registers(sch, "totals", knobs.lanes))
