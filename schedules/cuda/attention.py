"""Attention in one kernel, which never stores its scores. It has one form for few queries and one for many."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from opkiln.schedules.cuda.attention_teams import QueryBlock, QueryKnobs
from opkiln.schedules.cuda.attention_tiles import StreamedKnobs, streamed_block
from opkiln.schedules.cuda.family import GpuFamily, multiples
from opkiln.schedules.cuda.grid import MOST_SHARED_BYTES, MULTIPROCESSORS
from opkiln.schedules.cuda.operands import WorkloadGrid
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Attention, Workload
from opkiln.schedules.sizes import Size, ceil_div, most, typical
from opkiln.targets.machines import Gpu

_LANES = 4
_FEWEST_STREAMED = 8  # queries, which fill half of a warp's tile
_MOST_STREAMED_WIDTH = 128  # the means then take 64 registers

AttentionKnobs = QueryKnobs | StreamedKnobs


def _for_few(workload: Workload) -> list[QueryKnobs]:
    """With few blocks, each needs many loads in flight."""
    threads = (512, 256, 128) if most(workload.problem_of(Attention).keys) > 256 else (256, 128, 512)
    return [QueryKnobs(_LANES, each, keys) for keys in (4, 2) for each in threads]


def _for_many(workload: Workload, value_of: Callable[[Size], int] = typical) -> list[StreamedKnobs]:
    """More warps share each key, as long as the blocks still fill the device."""
    problem, (*batch, queries, width) = workload.problem_of(Attention), workload.shape
    heads, queries, block = value_of(math.prod(batch)), value_of(queries), streamed_block(problem)

    def rank(knobs: StreamedKnobs) -> tuple[int, ...]:
        is_filled = knobs.height < 2 * queries and heads * ceil_div(queries, knobs.height) >= MULTIPROCESSORS // 2
        return not is_filled, abs(knobs.warps - (4 if is_filled else 2)), abs(knobs.keys - 32)

    every = (StreamedKnobs(_LANES, *each) for each in itertools.product((1, 2, 4, 8), (16, 32, 64)))
    fitting = (each for each in every if 4 * sum(block.shared_floats(problem.depth, width, each)) <= MOST_SHARED_BYTES)
    return sorted(fitting, key=rank)


class FusedAttention(GpuFamily):
    name = "cuda-attention"
    solves = Attention
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Gpu) -> AttentionKnobs:
        return next(self.candidate_knobs(workload, machine))

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[AttentionKnobs]:
        *_, queries, width = workload.shape
        if machine.has_tensor_cores and most(queries) >= _FEWEST_STREAMED and width <= _MOST_STREAMED_WIDTH:
            yield from _for_many(workload)
        yield from _for_few(workload)

    def choices(self, workload: Workload, knobs: AttentionKnobs) -> list[tuple[AttentionKnobs, list[Limit]]]:
        problem, epilogue = workload.problem_of(Attention), workload.epilogue
        moved = (problem.q, problem.k, problem.v, *epilogue.operands, epilogue.output)
        whole = multiples(knobs.lanes, (stride for x in moved if x.strides[-1] == 1 for stride in x.strides))
        if isinstance(knobs, QueryKnobs):
            return [(knobs, whole), (self.narrowed(knobs, 1), [])]
        many, few = Limit("the queries", workload.shape[-2], least=_FEWEST_STREAMED), _for_few(workload)[0]
        choices: list[tuple[AttentionKnobs, list[Limit]]] = [(knobs, [many, *whole])]
        if (large := _for_many(workload, most)[0]).height > knobs.height:
            rows = Limit("the rows", math.prod(workload.shape[:-1]), least=large.height * MULTIPROCESSORS)
            choices.insert(0, (large, [replace(many, least=large.height), rows, *whole]))
        return [*choices, *[(few, whole)] * (not many.always_holds), (self.narrowed(knobs, 1), [])]

    def tasks(self, workload: Workload, machine: Gpu, knobs: AttentionKnobs) -> Tasks:
        return Tasks(math.prod(workload.shape[:-2]) * ceil_div(workload.shape[-2], knobs.height))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: AttentionKnobs) -> None:
        if isinstance(knobs, QueryKnobs):
            return QueryBlock(grid, knobs).add_stages()
        grid.resident_threads = 256
        streamed_block(workload.problem_of(Attention))(grid, knobs).add_stages()
