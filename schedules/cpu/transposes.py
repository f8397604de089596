"""Elementwise kernels whose operands lie across their output: square blocks are turned in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import tvm_ffi
from tvm import te, tirx

from opkiln.schedules.addressing import offset, unravel, with_variables
from opkiln.schedules.cpu.nests import Nest, first_that_holds
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import int32, sequence, shuffle, store, substituted, vector_load
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Access, Elementwise, Expr, Workload
from opkiln.schedules.sizes import maximum, most
from opkiln.targets.machines import Cpu

_TURN_MARK = "opkiln_turn"
_LONGEST_SHORT_ROW = 63
_MOST_LANES = 32  # each is a load
_PIECE_BYTES = 16  # every machine shuffles within such pieces of a register in one instruction


@dataclass(frozen=True)
class TransposeKnobs:
    rows: int  # of a task's block of the output; the last block of each axis takes the rest too
    columns: int


@dataclass(frozen=True)
class _Turn:
    down: int  # the axis along which the operands that are turned lie side by side
    across: int  # and the output
    operands: tuple[int, ...]
    rows: int  # of a tile
    lanes: int
    in_row_order: bool  # each task is one short row of the output, as when planes become the channels of an image


def _turn(workload: Workload, machine: Cpu) -> _Turn | None:
    shape, operands, output = workload.shape, workload.epilogue.operands, workload.epilogue.output
    for across in (axis for axis, stride in enumerate(output.strides) if stride == 1):
        crossing = [side for side in operands if side.strides[across] not in (0, 1) and 1 in side.strides]
        if not crossing:
            continue
        down, size = crossing[0].strides.index(1), crossing[0].dtype.bytes
        widest = 2 ** most(shape[across]).bit_length() // 2
        rows, lanes = _PIECE_BYTES // size, min(machine.vector_bytes // size, widest)
        turned = (i for i, x in enumerate(operands) if x in crossing and (x.strides[down], x.dtype.bytes) == (1, size))
        if min(most(shape[down]), lanes) >= rows:
            in_row_order = (down, across) == (0, len(shape) - 1) and most(shape[across]) <= _LONGEST_SHORT_ROW
            return _Turn(down, across, tuple(turned), rows, min(lanes, _MOST_LANES), in_row_order)
    return None


def _turn_of(workload: Workload, machine: Cpu) -> _Turn:
    """For a workload that the family has accepted."""
    turn = _turn(workload, machine)
    assert turn
    return turn


class TransposedTiles(Family):
    name = "transposes"
    solves = Elementwise
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return None if _turn(workload, machine) else "no operand fills a tile across the output"

    def default_knobs(self, workload: Workload, machine: Cpu) -> TransposeKnobs:
        """Each cache line of the output is written at once, from a few long runs that the core foresees."""
        return TransposeKnobs(1024, max(_turn_of(workload, machine).lanes, 64 // workload.epilogue.output.dtype.bytes))

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[TransposeKnobs]:
        yield (usual := self.default_knobs(workload, machine))
        others = () if _turn_of(workload, machine).in_row_order else ((1024, 2), (64, 4), (16, 32))
        yield from (TransposeKnobs(rows, usual.columns * lines) for rows, lines in others)

    def tasks(self, workload: Workload, machine: Cpu, knobs: TransposeKnobs) -> Tasks:
        turn = _turn_of(workload, machine)
        if turn.in_row_order:
            return Tasks(workload.shape[0], turn.rows, in_row_order=True)
        sizes = {turn.down: knobs.rows, turn.across: knobs.columns}
        return Tasks(math.prod(maximum(n // sizes[i], 1) if i in sizes else n for i, n in enumerate(workload.shape)))

    def schedule(self, workload: Workload, machine: Cpu, knobs: TransposeKnobs) -> PrimFunc:
        return _Builder(workload, machine, knobs).function()

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        return tvm_ffi.structural_map(
            body, (tirx.For, lambda loop: _shuffles(loop) if _TURN_MARK in loop.annotations else loop)
        )


class _Builder:
    def __init__(self, workload: Workload, machine: Cpu, knobs: TransposeKnobs) -> None:
        turn = _turn_of(workload, machine)
        self.turn, self.sizes = turn, {turn.down: knobs.rows, turn.across: knobs.columns}
        workload, variables = with_variables(workload)
        self.shape, self.nest = workload.shape, Nest(workload, sizes=variables)
        self.operands = workload.epilogue.operands

    def function(self) -> PrimFunc:
        nest, turn = self.nest, self.turn
        grid = [self._blocks(axis) if axis in self.sizes else extent for axis, extent in enumerate(self.shape)]

        def tasks(rows: int, lanes: int) -> Stmt:
            if turn.in_row_order:
                return nest.cover("row", nest.begin, nest.end, rows, partial(self._whole_rows, rows, lanes))
            return nest.span(
                "task",
                nest.begin,
                nest.end,
                lambda task: nest.lets(unravel(task, grid), partial(self._block, rows, lanes)),
            )

        tests = [self.shape[turn.down] >= turn.rows, self.shape[turn.across] >= turn.lanes]
        unknown = [test for test in tests if test is not True]
        fits = not unknown or tirx.all(*unknown)
        return nest.function(
            first_that_holds([(fits, partial(tasks, turn.rows, turn.lanes)), (True, partial(tasks, 1, 1))])
        )

    def _whole_rows(self, rows: int, lanes: int, row: Expr) -> Stmt:
        def tiles(*between: Expr) -> Stmt:
            return self.nest.cover(
                "start", 0, self.shape[-1], lanes, lambda at: self._tile((row, *between, at), rows, lanes)
            )

        return self.nest.spans([(0, extent) for extent in self.shape[1:-1]], tiles)

    def _blocks(self, axis: int) -> Expr:
        count = self.shape[axis] // self.sizes[axis]
        return max(count, 1) if isinstance(count, int) else tirx.max(count, 1)

    def _block(self, rows: int, lanes: int, *block: Expr) -> Stmt:
        nest, turn = self.nest, self.turn

        def cover(axis: int, size: int, body: Callable[[Expr], Stmt]) -> Stmt:
            begin, is_last = block[axis] * self.sizes[axis], block[axis] + 1 >= self._blocks(axis)
            end = tirx.Select(is_last, int32(self.shape[axis]), begin + self.sizes[axis])
            return nest.lets([end], lambda end: nest.cover("start", begin, end, size, body))

        def tile(row: Expr, column: Expr) -> Stmt:
            corner = [{turn.down: row, turn.across: column}.get(axis, i) for axis, i in enumerate(block)]
            return self._tile(corner, rows, lanes)

        return cover(turn.down, rows, lambda row: cover(turn.across, lanes, partial(tile, row)))

    def _tile(self, corner: Sequence[Expr], rows: int, lanes: int) -> Stmt:
        nest, turn = self.nest, self.turn

        def locate(access: Access, row: Expr, lane: Expr) -> Expr:
            return offset(corner, access.strides) + row * access.strides[turn.down] + lane * access.strides[turn.across]

        def turned(i: int) -> Tensor:
            return te.compute(
                (rows, lanes), lambda row, lane: nest.sides[i](locate(self.operands[i], row, lane)), f"turned{i}"
            )

        def order(sch: Schedule) -> None:
            for stage in stages.values():
                sch.annotate(sch.get_loops(sch.get_sblock(stage.op.name))[0], _TURN_MARK, 1)

        stages = {i: turned(i) for i in turn.operands} if rows > 1 else {}
        return nest.tile([nest.store("out", (rows, lanes), None, locate, stages)], order)


def _shuffles(over_rows: Stmt) -> Stmt:
    """In place of the loops that copy a tile. Each round interleaves one half of the registers with the other."""
    over_lanes = over_rows.body
    rows, lanes, copy = int(over_rows.extent), int(over_lanes.extent), over_lanes.body

    def at(load: Expr, row: int, lane: int) -> Expr:
        return substituted(load, {over_rows.loop_var: int32(row), over_lanes.loop_var: int32(lane)})

    def bound(values: Sequence[Expr]) -> list[Expr]:
        names = [tirx.Var("turning", dtype_of(value)) for value in values]
        statements.extend(map(tirx.Bind, names, values))
        return names

    def interleaved(a: Expr, b: Expr, half: int) -> Expr:
        return shuffle([a, b], [i - i % rows + half * rows // 2 + i % rows // 2 + i % 2 * lanes for i in range(lanes)])

    statements: list[Stmt] = []
    pieces = [vector_load(at(copy.value, 0, lane), rows) for lane in range(lanes)]
    registers = bound([shuffle(pieces[row::rows], range(lanes)) for row in range(rows)])
    for _ in range(rows.bit_length() - 1):
        pairs = zip(registers[: rows // 2], registers[rows // 2 :], strict=True)
        registers = bound([interleaved(a, b, half) for a, b in pairs for half in (0, 1)])
    target = tirx.BufferLoad(copy.buffer, copy.indices)
    return sequence([*statements, *(store(vector_load(at(target, i, 0), lanes), x) for i, x in enumerate(registers))])
