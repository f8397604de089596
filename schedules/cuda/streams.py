"""The general schedule: any problem's plain expression, as coalesced vectors along the last axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.family import GpuFamily, whole_vectors
from opkiln.schedules.cuda.grid import FULL_DEVICE
from opkiln.schedules.cuda.operands import (
    Index,
    WorkloadGrid,
    along_last,
    vector_at,
    vector_lanes,
)
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Expr, Reader, Workload
from opkiln.schedules.sizes import Size, ceil_div, is_open, most, open_sizes
from opkiln.targets.machines import Gpu

_MOST_ITEMS = 8


@dataclass(frozen=True)
class StreamKnobs:
    lanes: int
    items: int  # vectors for each thread, all loaded before the first is used
    threads: int


def _vector_count(shape: Sequence[Size], lanes: int) -> Size:
    return math.prod(shape[:-1]) * (shape[-1] // lanes)


def _may_end_in_scalars(workload: Workload) -> bool:
    """A single row may. Several rows must hold whole vectors."""
    return all(extent == 1 for extent in workload.shape[:-1]) and not workload.problem.combination


def _widest(workload: Workload) -> int:
    accesses, last = [*workload.epilogue.operands, workload.epilogue.output], workload.shape[-1]
    lanes = vector_lanes(*(access.dtype for access in accesses if access.strides[-1]), workload.epilogue.output.dtype)
    if workload.problem.sources(workload.shape):
        lanes = min(lanes, 4)  # it reads scalars, which wider vectors would spread over more cache lines
    if is_open(last):
        return lanes
    return min(lanes, 1 << last.bit_length() - 1) if _may_end_in_scalars(workload) else math.gcd(lanes, last)


class Streams(GpuFamily):
    name = "cuda-streams"
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Gpu) -> StreamKnobs:
        lanes = _widest(workload)
        if most(_vector_count(workload.shape, lanes)) < 2 * FULL_DEVICE:
            # One wave of threads does it all, so the time is that of the longest thread.
            return StreamKnobs(min(lanes, 4), 1, 128)
        return StreamKnobs(lanes, 2 if lanes > 2 else 4, 256)

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[StreamKnobs]:
        yield self.default_knobs(workload, machine)
        for lanes in dict.fromkeys((_widest(workload), min(_widest(workload), 4))):
            yield from (StreamKnobs(lanes, items, threads) for items in (1, 2, 4) for threads in (128, 256, 512))

    def narrowed(self, knobs: StreamKnobs, lanes: int) -> StreamKnobs:
        """More items keep the bytes in flight, and a warp's accesses stay contiguous."""
        return replace(knobs, lanes=lanes, items=min(knobs.items * knobs.lanes // lanes, _MOST_ITEMS))

    def choices(self, workload: Workload, knobs: StreamKnobs) -> list[tuple[StreamKnobs, list[Limit]]]:
        if not open_sizes(workload):
            return super().choices(workload, knobs)

        def needs(lanes: int) -> list[Limit]:
            if lanes > 1 and _may_end_in_scalars(workload):
                return [Limit("the row", workload.shape[-1], least=lanes)]
            return whole_vectors(workload, lanes)

        widths = (knobs.lanes, 1 << (knobs.lanes.bit_length() - 1) // 2, 1)
        return [(self.narrowed(knobs, lanes), needs(lanes)) for lanes in dict.fromkeys(widths)]

    def tasks(self, workload: Workload, machine: Gpu, knobs: StreamKnobs) -> Tasks:
        return Tasks(ceil_div(_vector_count(workload.shape, knobs.lanes), knobs.items * knobs.threads))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: StreamKnobs) -> None:
        shape, problem, readers = grid.shape, grid.problem, grid.sources
        number = grid.spread(_vector_count(shape, knobs.lanes), knobs.items, grid.block * (knobs.items * knobs.threads))

        def place(item: Expr) -> tuple[Index, Expr]:
            vector, inside = number(item)
            return vector_at(vector, shape, knobs.lanes), inside

        def term(index: Index, step: Index = ()) -> Expr:
            return problem.term(readers, [tirx.convert(i) for i in index], step)

        def values() -> Reader:
            if not problem.combination:
                return lambda item, lane: term(along_last(place(item)[0], lane))
            combiner, extents, _ = problem.combination
            with grid.loop("step", math.prod(extents)) as step:
                return grid.reduce(
                    "totals",
                    (knobs.items, knobs.lanes),
                    (1,),
                    lambda item, lane, _: term(along_last(place(item)[0], lane), unravel(tirx.convert(step), extents)),
                    reducer(combiner),
                )

        finish = grid.epilogue(knobs.items, knobs.lanes, place)
        finish(values() if readers else None)
        if _may_end_in_scalars(workload) and workload.shape[-1] % knobs.lanes:
            tail = shape[-1] % knobs.lanes
            index, inside = [*[0] * (len(shape) - 1), shape[-1] - tail + grid.thread], grid.thread < tail
            grid.store_one(index, tirx.all(grid.block == 0, inside), (lambda *i: term(i)) if readers else None)
