"""The general schedule: any elementwise or indexed workload, as vectors along its last axis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opkiln.schedules.addressing import offset
from opkiln.schedules.kernel import Family, PrimFunc, Tasks
from opkiln.schedules.nests import Finish, Nest, Stmt, Tensor, widest_run
from opkiln.schedules.problems import Access, Elementwise, Expr, Indexed, Reader, Workload
from opkiln.targets.machines import Cpu


@dataclass(frozen=True)
class VectorKnobs:
    lanes: int
    vectors: int  # in each pass of the loop

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def fitted(extent: int, lanes: int, vectors: int) -> VectorKnobs:
    """The widest tile up to the given one whose overlapping last pass repeats little work."""
    if extent < lanes:
        return VectorKnobs(1 << (extent.bit_length() - 1) if extent > 8 else extent, 1)
    counts = range(min(vectors, extent // lanes), 0, -1)
    return VectorKnobs(lanes, min(counts, key=lambda count: -(-extent // (count * lanes)) * (count + 0.25)))


def _task_axis(shape: Sequence[int]) -> int:
    return next((axis for axis, extent in enumerate(shape) if extent > 1), 0)


def each_tile(nest: Nest, shape: Sequence[int], width: int, tile: Callable[[list[Expr], Expr], Stmt]) -> Stmt:
    """Loops over a shape, whose first axis of any length is the task range and whose last is covered by tiles."""
    split = _task_axis(shape)

    def axis(index: list[Expr]) -> Stmt:
        begin, end = (nest.begin, nest.end) if len(index) == split else (0, shape[len(index)])
        if len(index) == len(shape) - 1:
            return nest.cover("start", begin, end, width, lambda start: tile(index, start))
        return nest.span(f"i{len(index)}", begin, end, lambda i: axis([*index, i]))

    return axis([])


def _transposes(workload: Workload) -> bool:
    """Whether an operand's neighbours along the last axis lie far apart, and along another axis side by side."""
    gathered = [side.strides for side in workload.epilogue.operands if abs(side.strides[-1]) > 4]
    return workload.shape[-1] >= 64 and any(1 in strides[:-1] for strides in gathered)


def _last_axis_first(nest: Nest, shape: Sequence[int], width: int, tile: Callable[[list[Expr], Expr], Stmt]) -> Stmt:
    """Each tile's cache lines are used up, by all the other indices, before the next tile's are fetched."""

    def axis(index: list[Expr], start: Expr) -> Stmt:
        if len(index) == len(shape) - 1:
            return tile(index, start)
        return nest.loop(f"i{len(index)}", shape[len(index)], lambda i: axis([*index, i], start))

    return nest.cover("start", nest.begin, nest.end, width, lambda start: axis([], start))


def first_axis_tasks(shape: Sequence[int], width: int) -> Tasks:
    axis = _task_axis(shape)
    return Tasks(shape[axis], width if axis == len(shape) - 1 else 1, in_row_order=True)


def _reader(x: Tensor, access: Access) -> Reader:
    return lambda *index: x(offset(index, access.strides))


class Vectors(Family):
    name = "vectors"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return None if isinstance(workload.problem, Elementwise | Indexed) else "it combines many elements"

    def _lanes(self, workload: Workload, machine: Cpu) -> int:
        problem, epilogue = workload.problem, workload.epilogue
        accesses = [*(problem.operands if isinstance(problem, Indexed) else ()), *epilogue.operands, epilogue.output]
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
        yield from (knobs for knobs in others if 0 < knobs.width <= workload.shape[-1])

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        if _transposes(workload):
            return Tasks(workload.shape[-1], knobs.width)
        return first_axis_tasks(workload.shape, knobs.width)

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        nest, problem = Nest(), workload.problem
        accesses = problem.operands if isinstance(problem, Indexed) else ()
        readers = [_reader(nest.operand(access.dtype, f"x{i}"), access) for i, access in enumerate(accesses)]
        finish = Finish(nest, workload.epilogue)

        def tile(outer: list[Expr], start: Expr) -> Stmt:
            def index(vector: Expr, lane: Expr) -> list[Expr]:
                return [*(lane * 0 + i for i in outer), start + vector * knobs.lanes + lane]

            def picked(vector: Expr, lane: Expr) -> Expr:
                assert isinstance(problem, Indexed)
                return problem.rule.element(readers, problem.shapes, index(vector, lane))

            def locate(access: Access, vector: Expr, lane: Expr) -> Expr:
                return offset(index(vector, lane), access.strides)

            return nest.tile([finish.store("out", (knobs.vectors, knobs.lanes), picked if readers else None, locate)])

        loops = _last_axis_first if _transposes(workload) else each_tile
        return nest.function(loops(nest, workload.shape, knobs.width, tile))
