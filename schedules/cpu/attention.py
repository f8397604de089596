"""Attention over one block of keys after another, with a running softmax, so that few scores exist at a time.

A task is a tile of queries of one head. It turns them into the lanes of a few vectors, where keys and values need no
layout of their own, and a softmax no work across lanes. A tile of few queries puts the keys in the lanes instead.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from opkiln.schedules.cpu.attention_nest import AttentionKnobs, AttentionTask
from opkiln.schedules.cpu.few_queries import FewQueries
from opkiln.schedules.cpu.many_queries import ManyQueries
from opkiln.schedules.cpu.nests import first_that_holds
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks
from opkiln.schedules.problems import Attention, Workload
from opkiln.schedules.sizes import ceil_div, is_open, least, most
from opkiln.targets.machines import Cpu

_BLOCK = 64
_MOST_TILE_BYTES = 32 << 10  # of queries and results, which lie on the stack


class AttentionTiles(Family):
    name = "attention"
    solves = Attention
    takes_open_sizes = True

    def _widest(self, workload: Workload, machine: Cpu) -> int:
        *_, queries, width = workload.shape
        vector_bytes = (workload.problem_of(Attention).depth + width) * machine.vector_bytes
        return max(1, min(ceil_div(most(queries), machine.lanes), _MOST_TILE_BYTES // vector_bytes))

    def default_knobs(self, workload: Workload, machine: Cpu) -> AttentionKnobs:
        # Three vectors by eight keys fill 32 registers, and by four keys 16. Four vectors of 16 lanes are as fast,
        # and leave no slow last vector of the usual lengths.
        vectors = min(4 if machine.lanes == 16 else 3, self._widest(workload, machine))
        columns, features = vectors * machine.lanes, workload.problem_of(Attention).depth + workload.shape[-1]
        block_bytes = 4 * (features * (columns + _BLOCK) + columns * _BLOCK)
        fits = block_bytes <= machine.l1_bytes * 3 // 2 or workload.shape[-2] == 1  # or half a block is 10% faster
        return AttentionKnobs(vectors, _BLOCK if fits else _BLOCK // 2)

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[AttentionKnobs]:
        keys = most(workload.problem_of(Attention).keys)
        yield (default := self.default_knobs(workload, machine))
        yield from (replace(default, vectors=n) for n in (2, 3, 4) if n <= self._widest(workload, machine))
        yield from (replace(default, block=n) for n in (32, 64, 128) if n < 2 * keys)

    def tasks(self, workload: Workload, machine: Cpu, knobs: AttentionKnobs) -> Tasks:
        *batch, queries, _ = workload.shape
        return Tasks(math.prod(batch) * ceil_div(queries, knobs.vectors * machine.lanes))

    def schedule(self, workload: Workload, machine: Cpu, knobs: AttentionKnobs) -> PrimFunc:
        queries, tile, few = workload.shape[-2], knobs.vectors * machine.lanes, max(machine.lanes // 2, 1)
        if is_open(queries):
            counts = set(range(max(least(queries), 1) if most(queries) <= tile else 1, min(most(queries), tile) + 1))
        else:
            counts = {min(queries, tile), queries % tile or tile}
        vectors = sorted({ceil_div(count, machine.lanes) for count in counts if count > few}, reverse=True)

        def body(task: AttentionTask) -> Stmt:
            is_few = task.count <= few if vectors and min(counts) <= few else not vectors
            few_or_many = [(is_few, lambda: FewQueries(task).run()), (True, lambda: ManyQueries(task, vectors).run())]
            return first_that_holds(few_or_many)

        return AttentionTask.function(workload, machine, knobs, body)
