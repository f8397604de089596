"""Kernels whose sizes are run-time arguments. The launcher picks the widest vectors that the sizes allow."""

import math
from collections.abc import Mapping, Sequence

from tvm import te, tirx

from opkiln.schedules.addressing import ceil_div
from opkiln.schedules.cuda.elementwise import StreamKnobs
from opkiln.schedules.cuda.family import FULL_DEVICE, GpuFamily
from opkiln.schedules.cuda.grid import WARP, Grid
from opkiln.schedules.cuda.reduction import ColumnKnobs, Columns
from opkiln.schedules.cuda.results import Index, Operand, Results, spread, vector_lanes
from opkiln.schedules.kernel import PrimFunc
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import SizedColumnSum, SizedElementwise, SizedFamily
from opkiln.targets.machines import Gpu


def _multiples(lanes: int, sizes: Sequence[str]) -> list[str]:
    return [f"({size}) % {lanes} == 0" for size in sizes] if lanes > 1 else []


def _blocks(rows: str, columns: str, lanes: int, per_block: int) -> str:
    return f"((int64_t)({rows}) * (({columns}) / {lanes}) + {per_block - 1}) / {per_block}"


class SizedStreams(GpuFamily, SizedFamily):
    name = "cuda-sized-streams"

    def why_not(self, workload: object, machine: Gpu) -> str | None:
        return None if isinstance(workload, SizedElementwise) else "it is no elementwise workload of run-time size"

    def default_knobs(self, workload: SizedElementwise, machine: Gpu) -> StreamKnobs:
        streamed = [operand.dtype for operand in workload.operands if operand.kind == "rows"]
        return StreamKnobs(vector_lanes(workload.output, *streamed), 2, 256)

    def narrowed(self, knobs: StreamKnobs, lanes: int) -> StreamKnobs:
        return knobs.narrowed(lanes)

    def choices(
        self, workload: SizedElementwise, knobs: StreamKnobs, sizes: Mapping[str, str]
    ) -> list[tuple[StreamKnobs, list[str]]]:
        """A single row may end in a few scalars. Several rows must hold whole, aligned vectors."""
        rows, columns, start, *strides = (sizes[name] for name in workload.sizes)

        def conditions(lanes: int) -> list[str]:
            whole = " && ".join(_multiples(lanes, list(dict.fromkeys([columns, *strides]))))
            return [f"({columns}) >= {lanes}", *_multiples(lanes, [start]), f"(({rows}) == 1 || ({whole}))"]

        widths = dict.fromkeys((knobs.lanes, math.isqrt(knobs.lanes), 1))
        return [(knobs.narrowed(lanes), conditions(lanes) if lanes > 1 else []) for lanes in widths]

    def task_count(self, workload: SizedElementwise, machine: Gpu, knobs: StreamKnobs, sizes: Mapping[str, str]) -> str:
        return _blocks(sizes["rows"], sizes["columns"], knobs.lanes, knobs.items * knobs.threads)

    def schedule(self, workload: SizedElementwise, machine: Gpu, knobs: StreamKnobs) -> PrimFunc:
        lanes, per_block = knobs.lanes, knobs.items * knobs.threads
        sizes = {name: te.var(name) for name in workload.sizes}
        per_row = sizes["columns"] // lanes
        grid = Grid(ceil_div(sizes["rows"] * per_row, per_block), knobs.threads, list(sizes.values()))
        results = _results(grid, workload, sizes)
        number = spread(grid, sizes["rows"] * per_row, knobs.items, grid.block * per_block)

        def row_of(item: Expr) -> Expr:
            vector, _ = number(item)
            # Dense data is one row, and divides nothing.
            return tirx.if_then_else(sizes["rows"] == 1, 0, tirx.truncdiv(vector, per_row))

        row = grid.registers("row", (knobs.items,), row_of)

        def place(item: Expr) -> tuple[Index, Expr]:
            vector, inside = number(item)
            return [row(item), (vector - row(item) * per_row) * lanes], inside

        results.prepare(knobs.items, lanes, place)(None)
        if lanes > 1:
            in_tail = tirx.all(grid.block == 0, grid.thread < sizes["columns"] % lanes)
            results.store_one([0, per_row * lanes + grid.thread], in_tail, None)
        return grid.function()


def _results(grid: Grid, workload: SizedElementwise, sizes: Mapping[str, Expr]) -> Results:
    operands, tables = [], {}
    for i, operand in enumerate(workload.operands):
        pointer = grid.pointer(f"x{i}", operand.dtype)
        if operand.kind == "table":
            tables[i] = Operand(pointer, operand.dtype, [1])
        elif operand.kind == "rows":
            operands.append(Operand(pointer, operand.dtype, [sizes[f"stride{i}"], 1], sizes["offset"]))
        else:
            operands.append(Operand(pointer, operand.dtype, [0, 0]))

    def formula(values: Sequence[Expr]) -> Expr:
        loaded = iter(values)
        return workload.formula([tables.get(i) or next(loaded) for i in range(len(workload.operands))])

    output = Operand(grid.pointer("y", workload.output), workload.output, [sizes["output_stride"], 1])
    return Results(grid, formula, operands, output)


class SizedColumns(GpuFamily, SizedFamily):
    name = "cuda-sized-columns"

    def why_not(self, workload: object, machine: Gpu) -> str | None:
        return None if isinstance(workload, SizedColumnSum) else "it is no column sum of run-time size"

    def default_knobs(self, workload: SizedColumnSum, machine: Gpu) -> ColumnKnobs:
        return ColumnKnobs(vector_lanes(workload.output), 1, 128)

    def choices(
        self, workload: SizedColumnSum, knobs: ColumnKnobs, sizes: Mapping[str, str]
    ) -> list[tuple[ColumnKnobs, list[str]]]:
        """With few results, threads share each integer sum. Floats keep their order, and take one thread each."""
        batch, _, *lengths = (sizes[name] for name in workload.sizes)

        def fits(lanes: int) -> list[str]:
            return _multiples(lanes, list(dict.fromkeys(lengths)))

        def wide(lanes: int) -> tuple[ColumnKnobs, list[str]]:
            many = f"({batch}) * ({lengths[0]}) >= {FULL_DEVICE // 4 * lanes}"
            return self.narrowed(knobs, lanes), [many, *fits(lanes)]

        if workload.accumulator == "float32":
            return [wide(knobs.lanes), (ColumnKnobs(1, 1, 2 * WARP), [])]
        return [wide(knobs.lanes), wide(8), (ColumnKnobs(4, 16, 256), fits(4)), (ColumnKnobs(1, 8, 256), [])]

    def task_count(self, workload: SizedColumnSum, machine: Gpu, knobs: ColumnKnobs, sizes: Mapping[str, str]) -> str:
        return _blocks(sizes["batch"], sizes["columns"], knobs.lanes, knobs.across)

    def schedule(self, workload: SizedColumnSum, machine: Gpu, knobs: ColumnKnobs) -> PrimFunc:
        sizes, dtype = [te.var(name) for name in workload.sizes], workload.output
        batch, rows, columns, input_stride, output_stride = sizes
        grid = Grid(ceil_div(batch * (columns // knobs.lanes), knobs.across), knobs.threads, sizes)
        x = Operand(grid.pointer("x", dtype), dtype, [rows * input_stride, 1, input_stride])
        uniforms = [
            Operand(grid.pointer(f"side{i}", operand.dtype), operand.dtype, [0, 0])
            for i, operand in enumerate(workload.operands[1:])
        ]

        def formula(values: Sequence[Expr]) -> Expr:
            return workload.formula([values[0], rows, *values[1:]])

        results = Results(grid, formula, uniforms, Operand(grid.pointer("y", dtype), dtype, [output_stride, 1]))
        Columns(x, [batch, columns], [rows], "sum", workload.accumulator).compute(results, knobs)
        return grid.function()
