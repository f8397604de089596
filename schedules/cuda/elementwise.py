"""The general schedule: any elementwise or indexed workload, as coalesced vectors along its last axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from opkiln.schedules.addressing import ceil_div
from opkiln.schedules.cuda.family import FULL_DEVICE, GpuFamily
from opkiln.schedules.cuda.grid import Grid
from opkiln.schedules.cuda.results import Index, Operand, Results, along_last, spread, vector_at, vector_lanes
from opkiln.schedules.kernel import PrimFunc, Tasks
from opkiln.schedules.problems import Elementwise, Expr, Indexed, Workload
from opkiln.targets.machines import Gpu

_MOST_ITEMS = 8


@dataclass(frozen=True)
class StreamKnobs:
    lanes: int
    items: int  # vectors for each thread, all loaded before the first is used
    threads: int

    def narrowed(self, lanes: int) -> "StreamKnobs":
        """More items keep the bytes in flight, and a warp's accesses stay contiguous."""
        return replace(self, lanes=lanes, items=min(self.items * self.lanes // lanes, _MOST_ITEMS))


def _vector_count(shape: Sequence[int], lanes: int) -> int:
    return math.prod(shape[:-1]) * (shape[-1] // lanes)


def _widest(workload: Workload) -> int:
    """A single row may end in a few scalars. Several rows must hold whole vectors."""
    accesses = [*workload.epilogue.operands, workload.epilogue.output]
    lanes = vector_lanes(*(access.dtype for access in accesses if access.strides[-1]), workload.epilogue.output.dtype)
    if isinstance(workload.problem, Indexed):
        lanes = min(lanes, 4)  # it reads scalars, which wider vectors would spread over more cache lines
    *outer, last = workload.shape
    return math.gcd(lanes, last) if math.prod(outer) > 1 else min(lanes, 1 << last.bit_length() - 1)


class Streams(GpuFamily):
    name = "cuda-streams"

    def why_not(self, workload: object, machine: Gpu) -> str | None:
        plain = isinstance(getattr(workload, "problem", None), Elementwise | Indexed)
        return None if plain else "it is no elementwise or indexed workload of fixed size"

    def default_knobs(self, workload: Workload, machine: Gpu) -> StreamKnobs:
        lanes = _widest(workload)
        if _vector_count(workload.shape, lanes) < 2 * FULL_DEVICE:
            # One wave of threads does it all, so the time is that of the longest thread.
            return StreamKnobs(min(lanes, 4), 1, 128)
        return StreamKnobs(lanes, 2 if lanes > 2 else 4, 256)

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[StreamKnobs]:
        yield self.default_knobs(workload, machine)
        for lanes in dict.fromkeys((_widest(workload), min(_widest(workload), 4))):
            yield from (StreamKnobs(lanes, items, threads) for items in (1, 2, 4) for threads in (128, 256, 512))

    def narrowed(self, knobs: StreamKnobs, lanes: int) -> StreamKnobs:
        return knobs.narrowed(lanes)

    def tasks(self, workload: Workload, machine: Gpu, knobs: StreamKnobs) -> Tasks:
        return Tasks(ceil_div(_vector_count(workload.shape, knobs.lanes), knobs.items * knobs.threads))

    def schedule(self, workload: Workload, machine: Gpu, knobs: StreamKnobs) -> PrimFunc:
        shape, problem = workload.shape, workload.problem
        grid = Grid(self.tasks(workload, machine, knobs).count, knobs.threads)
        sources = zip(problem.operands, problem.shapes, strict=True) if isinstance(problem, Indexed) else ()
        readers = [Operand.of(grid, f"x{i}", *source) for i, source in enumerate(sources)]
        results = Results.of(grid, workload)
        first = grid.block * (knobs.items * knobs.threads)
        number = spread(grid, _vector_count(shape, knobs.lanes), knobs.items, first)

        def place(item: Expr) -> tuple[Index, Expr]:
            vector, inside = number(item)
            return vector_at(vector, shape, knobs.lanes), inside

        def picked(*index: Expr) -> Expr:
            assert isinstance(problem, Indexed)
            return problem.rule.element(readers, problem.shapes, [tirx.convert(i) for i in index])

        finish = results.prepare(knobs.items, knobs.lanes, place)
        finish((lambda item, lane: picked(*along_last(place(item)[0], lane))) if readers else None)
        if tail := shape[-1] % knobs.lanes:
            index = [*[0] * (len(shape) - 1), shape[-1] - tail + grid.thread]
            results.store_one(index, tirx.all(grid.block == 0, grid.thread < tail), picked if readers else None)
        return grid.function()
