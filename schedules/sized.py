"""CPU kernels whose sizes are run-time arguments.

Each holds a ladder of tiles and takes the widest that fits a row. The last tile moves back to end with the row, so
nothing outside it is touched and only rows shorter than every vector are scalar.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tvm import te, tirx

from opkiln.schedules.elementwise import VectorKnobs
from opkiln.schedules.kernel import PrimFunc
from opkiln.schedules.nests import Nest, Stmt, Store, Tensor, reducer, sequence, widest_run
from opkiln.schedules.problems import Expr
from opkiln.schedules.reduction import keep_in_registers
from opkiln.schedules.sized_problems import SizedColumnSum, SizedElementwise, SizedFamily, SizedWorkload
from opkiln.targets.machines import Cpu

_BLOCK = 8192  # columns in each task of a single row: enough to hide a task's own cost, and a multiple of every tile
_MOST_ROWS_IN_16_BITS = 256


def _halvings(widest: int, narrowest: int) -> list[int]:
    return [widest >> step for step in range(widest.bit_length()) if widest >> step >= narrowest]


def _first_that_holds(choices: Sequence[tuple[Expr, Stmt]], otherwise: Stmt) -> Stmt:
    for condition, statement in reversed(choices):
        otherwise = tirx.IfThenElse(condition, statement, otherwise)
    return otherwise


def _named(nest: Nest, values: Mapping[str, Expr], body: Callable[..., Stmt]) -> Stmt:
    """Run `body` on variables that hold the values, given as keywords."""
    if not values:
        return body()
    (name, value), *rest = values.items()
    return nest.let(name, value, lambda variable: _named(nest, dict(rest), partial(body, **{name: variable})))


def _declare(nest: Nest, workload: SizedWorkload) -> tuple[list[Tensor], dict[str, Expr]]:
    operands = [nest.operand(operand.dtype, f"x{i}") for i, operand in enumerate(workload.operands)]
    nest.operand(workload.output, "y")
    return operands, {name: nest.scalar("int64", name).astype("int32") for name in workload.sizes}


class SizedVectors(SizedFamily):
    """A task is a row, or a block of the only row."""

    name = "sized_vectors"

    def why_not(self, workload: Any, machine: Cpu) -> str | None:
        return None if isinstance(workload, SizedElementwise) else "it is not elementwise"

    def default_knobs(self, workload: SizedElementwise, machine: Cpu) -> VectorKnobs:
        streamed = [operand.dtype for operand in workload.operands if operand.kind == "rows"]
        # Unrolling pays where a vector takes few instructions, so that the loop's own count.
        is_light = len(workload.operands) <= 3 and all(operand.kind != "table" for operand in workload.operands)
        return VectorKnobs(widest_run([*streamed, workload.output], machine.vector_bytes), 4 if is_light else 1)

    def candidate_knobs(self, workload: SizedElementwise, machine: Cpu) -> Iterator[VectorKnobs]:
        yield (default := self.default_knobs(workload, machine))
        yield from (VectorKnobs(default.lanes, vectors) for vectors in (2, 4, 8, 1))

    def task_count(self, workload: Any, machine: Cpu, knobs: VectorKnobs, sizes: Mapping[str, str]) -> str:
        return f"({sizes['rows']} == 1 ? ((int64_t){sizes['columns']} + {_BLOCK - 1}) / {_BLOCK} : {sizes['rows']})"

    def schedule(self, workload: SizedElementwise, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        nest = Nest()
        operands, sizes = _declare(nest, workload)

        def tile(lanes: int, vectors: int, row: Expr, start: Expr) -> Stmt:
            def place(stride: str, vector: Expr, lane: Expr) -> Expr:
                return row * sizes[stride] + start + vector * lanes + lane

            def operand(i: int, *index: Expr) -> Any:
                kind, x = workload.operands[i].kind, operands[i]
                if kind == "rows":
                    return x(sizes["offset"] + place(f"stride{i}", *index))
                return x(0) if kind == "uniform" else x

            def value(vector: Expr, lane: Expr) -> Expr:
                return workload.formula([operand(i, vector, lane) for i in range(len(operands))])

            return nest.tile([Store(te.compute((vectors, lanes), value, "out"), partial(place, "output_stride"))])

        def block(top: Expr, bottom: Expr, first: Expr, last: Expr) -> Stmt:
            def covered(lanes: int, begin: Expr, row: Expr) -> Stmt:
                return nest.cover("start", begin, last, lanes, partial(tile, lanes, 1, row))

            def widest(row: Expr) -> Stmt:
                passes = tirx.truncdiv(last - first, knobs.width)
                bulk = nest.loop(
                    "bulk", passes, lambda i: tile(knobs.lanes, knobs.vectors, row, first + i * knobs.width)
                )
                return sequence([bulk, covered(knobs.lanes, first + passes * knobs.width, row)])

            rungs: dict[int, Callable[[Expr], Stmt]] = {knobs.width: widest}
            for lanes in [*_halvings(knobs.lanes, 4)[:3], 1]:
                rungs.setdefault(lanes, partial(covered, lanes, first))
            *choices, (_, scalar) = (
                (last - first >= width, nest.span("row", top, bottom, one_row)) for width, one_row in rungs.items()
            )
            return _first_that_holds(choices, scalar)

        # The whole range of tasks is one block, so the tile is chosen once and not for each row.
        is_one_row, columns = tirx.EQ(sizes["rows"], 1), sizes["columns"]
        ends_inside = tirx.And(is_one_row, nest.end <= tirx.truncdiv(columns, _BLOCK))
        edges = {
            "top": tirx.Select(is_one_row, 0, nest.begin),
            "bottom": tirx.Select(is_one_row, 1, nest.end),
            "first": tirx.Select(is_one_row, nest.begin, 0) * _BLOCK,
            "last": tirx.Select(ends_inside, nest.end * _BLOCK, columns),
        }
        return nest.function(_named(nest, edges, block))


class SizedColumnSums(SizedFamily):
    """Each lane keeps one column's sum. A task is a tile of columns, and the last of a row also takes the remainder."""

    name = "sized_column_sums"

    def why_not(self, workload: Any, machine: Cpu) -> str | None:
        return None if isinstance(workload, SizedColumnSum) else "it is no column sum"

    def default_knobs(self, workload: SizedColumnSum, machine: Cpu) -> VectorKnobs:
        # Eight sums in flight cover the latency of a float addition on two pipes. Bytes start out as 16-bit sums.
        return VectorKnobs(machine.lanes * (1 if workload.accumulator == "float32" else 2), 8)

    def candidate_knobs(self, workload: SizedColumnSum, machine: Cpu) -> Iterator[VectorKnobs]:
        yield (default := self.default_knobs(workload, machine))
        yield from (VectorKnobs(default.lanes, vectors) for vectors in (4, 2))

    def task_count(self, workload: Any, machine: Cpu, knobs: VectorKnobs, sizes: Mapping[str, str]) -> str:
        return f"({sizes['batch']} * ({sizes['columns']} < {knobs.width} ? 1 : {sizes['columns']} / {knobs.width}))"

    def schedule(self, workload: SizedColumnSum, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        nest = Nest()
        (x, *uniforms), sizes = _declare(nest, workload)

        def tile(width: int, sum_type: str, image: Expr, rows: Expr, start: Expr) -> Stmt:
            row = te.reduce_axis((0, rows), "row")

            def total(_: Expr, column: Expr) -> Expr:
                element = x[(image * rows + row) * sizes["input_stride"] + start + column]
                return reducer("sum")(element.astype(sum_type), axis=[row])

            totals, run = te.compute((1, width), total, "totals"), min(width, knobs.lanes)

            def value(vector: Expr, lane: Expr) -> Expr:
                whole = totals[0, vector * run + lane].astype(workload.accumulator)
                return workload.formula([whole, rows, *(uniform(0) for uniform in uniforms)])

            def place(vector: Expr, lane: Expr) -> Expr:
                return image * sizes["output_stride"] + start + vector * run + lane

            lanes = min(width, widest_run([sum_type], machine.vector_bytes))
            store = Store(te.compute((width // run, run), value, "out"), place)
            return nest.tile([store], lambda sch: keep_in_registers(sch, "totals", lanes))

        def columns(image: Expr, rows: Expr, first: Expr, count: Expr) -> Stmt:
            def covered(width: int, sum_type: str = workload.accumulator) -> Stmt:
                return nest.cover("start", first, first + count, width, partial(tile, width, sum_type, image, rows))

            choices = [(count >= width, covered(width)) for width in _halvings(machine.lanes * knobs.vectors, 4)]
            if workload.accumulator == "int32":
                fits = tirx.And(count >= knobs.width, rows <= _MOST_ROWS_IN_16_BITS)
                choices.insert(0, (fits, covered(knobs.width, workload.output.replace("8", "16"))))
            return _first_that_holds(choices, covered(1))

        def task(number: Expr) -> Stmt:
            tiles = tirx.max(tirx.truncdiv(sizes["columns"], knobs.width), 1)
            position = tirx.truncmod(number, tiles)
            first = position * knobs.width
            count = tirx.Select(position < tiles - 1, knobs.width, sizes["columns"] - first)
            values = {"image": tirx.truncdiv(number, tiles), "rows": sizes["rows"], "first": first, "count": count}
            return _named(nest, values, columns)

        return nest.function(nest.span("task", nest.begin, nest.end, task))
