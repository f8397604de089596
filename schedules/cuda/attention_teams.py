"""Attention for few queries, straight from global memory. A block takes one query, and its teams share out the keys.

A team's lanes lie along the features. Each team keeps a softmax of its own, and the block merges those at the end.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.cuda.grid import WARP
from opkiln.schedules.cuda.operands import StridedPointer, WorkloadGrid, below
from opkiln.schedules.cuda.softmax import Head, RunningSoftmax
from opkiln.schedules.cuda.statements import Statements, across_lanes
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div

_SMALLEST_TEAM = 8  # one thread merges the teams


@dataclass(frozen=True)
class QueryKnobs:
    lanes: int
    threads: int
    keys: int  # that a team loads at once

    height = 1


class QueryBlock:
    def __init__(self, grid: WorkloadGrid, knobs: QueryKnobs) -> None:
        *batch, self.query = unravel(grid.block, grid.shape[:-1])
        self.grid, self.knobs, self.head = grid, knobs, Head(grid, batch)
        self.lanes = math.gcd(knobs.lanes, self.head.depth, self.head.width)
        vectors = max(self.head.depth, self.head.width) // self.lanes
        self.size = min(max(1 << (vectors - 1).bit_length(), _SMALLEST_TEAM), WARP)
        self.teams = knobs.threads // self.size
        self.team, self.member = unravel(grid.thread, (self.teams, self.size))

    def add_stages(self) -> None:
        grid, head, teams = self.grid, self.head, self.teams
        items = ceil_div(head.width, grid.threads)
        number = grid.spread(head.width, items)
        finish = grid.epilogue(items, 1, lambda item: ([*head.batch, self.query, number(item)[0]], number(item)[1]))
        highest, totals = (grid.shared_array(name, "float32", teams, 4 * teams * i) for i, name in enumerate("ht"))
        means = grid.shared_array("team_means", "float32", teams * head.width, 8 * teams)
        shares, merged = grid.array("team_shares", "float32", teams), grid.array("merged", "float32", items)
        with grid.written() as code:
            own, mean = self._mean_of_team(code)
            with code.when(self.member == 0):
                code.set(highest(self.team), own.highest(0))
                code.set(totals(self.team), own.total(0))
            with code.loop("i", self._share(head.width)) as i, code.when(self._feature(i) < head.width):
                code.set(means(self.team * head.width + self._feature(i)), mean(i))
            code.barrier()
            with code.loop("team", teams) as team:
                code.set(shares(team), highest(team))
            whole = RunningSoftmax(grid, code, "whole", 1)
            whole.take(lambda *index: shares(index[1]), teams, totals)
            with code.loop("item", items) as item:
                code.set(merged(item), 0)
                with code.loop("team", teams) as team:
                    code.set(merged(item), merged(item) + shares(team) * means(team * head.width + number(item)[0]))
        finish(lambda item, _: head.result(merged(item), whole.highest(0), self.query))

    def _share(self, features: int) -> int:
        """How many of them a thread holds."""
        return ceil_div(features, self.size * self.lanes) * self.lanes

    def _feature(self, i: Expr) -> Expr:
        return (i // self.lanes * self.size + self.member) * self.lanes + i % self.lanes

    def _load(
        self, code: Statements, to: Any, first: Expr, x: StridedPointer, row: Expr, features: int, has_row: Expr
    ) -> None:
        self.grid.rely_on(x.pointer, lanes := x.width(self.lanes))
        with code.loop("i", self._share(features) // lanes) as i:
            feature = self._feature(i * lanes)
            inside = tirx.all(has_row, below(feature, features, self._share(features) * self.size))
            code.copy(lanes, to(first + i * lanes), x.stored(*self.head.batch, row, feature), inside)

    def _mean_of_team(self, code: Statements) -> tuple[RunningSoftmax, Any]:
        grid, head, count = self.grid, self.head, self.knobs.keys
        depth, width = self._share(head.depth), self._share(head.width)
        sizes = {"q": depth, "k": count * depth, "v": count * width, "scores": count, "mean": width}
        q, k, v, scores, mean = (grid.array(name, "float32", size) for name, size in sizes.items())
        softmax = RunningSoftmax(grid, code, "own", 1)
        self._load(code, q, 0, head.q, self.query, head.depth, True)
        with code.loop("i", width) as i:
            code.set(mean(i), 0)
        with code.loop("step", ceil_div(head.keys, count * self.teams), unrolled=False) as step:

            def key(j: Expr) -> Expr:
                return (step.astype(grid.block.ty.dtype) * count + j) * self.teams + self.team

            with code.loop("j", count) as j:
                self._load(code, k, j * depth, head.k, key(j), head.depth, key(j) < head.keys)
                self._load(code, v, j * width, head.v, key(j), head.width, key(j) < head.keys)
            with code.loop("j", count) as j:
                code.set(scores(j), 0)
                with code.loop("i", depth) as i:
                    code.set(scores(j), scores(j) + q(i) * k(j * depth + i))
                across_lanes(code, scores(j), "sum", self.size)
                code.set(scores(j), head.score(scores(j), self.query, key(j)))
            softmax.take(lambda *index: scores(index[1]), count)
            with code.loop("i", width) as i:
                code.set(mean(i), mean(i) * softmax.kept(0))
                with code.loop("j", count) as j:
                    code.set(mean(i), mean(i) + scores(j) * v(j * width + i))
        return softmax, mean
