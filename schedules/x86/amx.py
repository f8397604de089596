"""Products on AMX, whose eight tile registers each hold 16 rows of 64 bytes.

Four hold sums, two hold rows, and two take turns to hold weights. A tile of weights is 16 columns of a panel as
`vpdpbusd` reads it, so a library that has both keeps one copy. The sums are stored, and get the usual epilogue.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.dot import StepOperands
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.product_nest import ProductKnobs, ProductLayout
from opkiln.schedules.cpu.rewrites import use_dot
from opkiln.schedules.cpu.word_dot import WORD, WordDot
from opkiln.schedules.intrinsics import int32, load_at, sequence
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, is_open, most, typical
from opkiln.schedules.x86.dots import BfloatDot, QuadDot
from opkiln.targets.machines import Cpu

_ROWS, _ROW_BYTES, _COLUMNS = 16, 64, 16  # of a tile register
_SUMS, _FIRST_X, _FIRST_W = 4, 4, 6  # how many registers hold sums, and where the others start
_MOST_ROWS_IN_VECTORS = 4  # up to here the vector instructions keep up with the weights' arrival
# Below these, configuring the registers and storing the sums would take much of what they save.
_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_STEP_BYTES, _LEAST_DEPTH_BYTES, _LEAST_WORK = 8, 32, 32, 128, 1 << 18
_CLEARED_MARK = "opkiln_cleared"  # on the loops that would clear sums which start in tile registers


def _instruction(name: str, *operands: Expr) -> Stmt:
    """Numbers among the operands are tile registers."""
    arguments = (tirx.const(each, "int8") if isinstance(each, int) else each for each in operands)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments))


def _rows_at(first: Expr, second: Expr, size: int) -> tuple[Expr, Expr]:
    """The address and the stride in bytes of rows that start at these loads, of elements of that size."""
    stride = (second.indices[0] - first.indices[0]).astype("int64") * tirx.const(size, "int64")
    return tirx.address_of(first), stride


def _step_bytes(problem: Product) -> int:
    """The longest that divides the depth's contiguous run, so that nothing past it is read."""
    run = problem.depth[-1] * problem.x.dtype.bytes
    return next((size for size in range(_ROW_BYTES, 0, -WORD) if run % size == 0), 0)


def _configuration(rows: int, step_bytes: int) -> np.ndarray:
    """The 64 bytes that `ldtilecfg` reads, as words: the palette, then each register's row length, then its rows."""
    upper, lower = min(rows, _ROWS), max(rows - _ROWS, 0)
    heights = [upper, upper, lower or upper, lower or upper, upper, lower, step_bytes // WORD, step_bytes // WORD]
    lengths = [*[_ROW_BYTES] * _SUMS, step_bytes, step_bytes if lower else 0, _ROW_BYTES, _ROW_BYTES]
    block = np.zeros(64, np.uint8)
    block[0], block[16:32:2], block[48:56] = 1, lengths, heights
    return block.view("<i4")


class TileDot(WordDot):
    most_unrolled = 1
    orders_sums = True

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.in_vectors = (QuadDot if QuadDot.takes(problem) else BfloatDot)(problem, machine)
        self.multiply = "tdpbusd" if isinstance(self.in_vectors, QuadDot) else "tdpbf16ps"
        self.definitions = self.in_vectors.definitions
        self.x_type, self.step_bytes = problem.x.dtype, _step_bytes(problem)
        self.depth = self.step_bytes // self.x_type.bytes
        self.configured = tirx.decl_buffer((1,), "int32", "configured", scope="local")  # for how many rows

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        return self.in_vectors.add_products(sums, word, weights)

    def schedule(self, sch: Any, row: Any, vector: Any, lane: Any, within: Any) -> None:
        super().schedule(sch, row, vector, lane, within)
        if int(sch.get(row).extent) > _MOST_ROWS_IN_VECTORS:
            sch.annotate(sch.get_loops(sch.get_sblock("sums_init"))[0], _CLEARED_MARK, 1)

    def _sums(self, step: StepOperands) -> list[tuple[int, int, int]]:
        """Each register of sums, with its first row and column. There are none for a tile that takes vectors."""
        if step.rows <= _MOST_ROWS_IN_VECTORS:
            return []
        corners = ((row, column) for column in range(0, step.columns, _COLUMNS) for row in range(0, step.rows, _ROWS))
        return [(row // _ROWS * 2 + column // _COLUMNS, row, column) for row, column in corners]

    def beforehand(self, step: StepOperands) -> list[Any]:
        if not (sums := self._sums(step)):
            return []
        block = tirx.decl_buffer((16,), "int32", "configuration", scope="local")
        words = enumerate(_configuration(step.rows, self.step_bytes).tolist())
        configure = [
            tirx.AllocBuffer(block),
            *(tirx.BufferStore(block, int32(word), [place]) for place, word in words),
            _instruction("ldtilecfg", tirx.address_of(load_at(block, 0))),
            tirx.BufferStore(self.configured, int32(step.rows), [0]),
        ]
        differs = tirx.NE(load_at(self.configured, 0), int32(step.rows))
        return [tirx.IfThenElse(differs, sequence(configure), None), *(_instruction("tilezero", n) for n, _, _ in sums)]

    def instructions(self, step: StepOperands) -> list[Any]:
        size, statements = self.x_type.bytes, []
        for register, row, column in self._sums(step):
            x, w = _FIRST_X + row // _ROWS, _FIRST_W + column // _COLUMNS % 2
            if column == 0:
                statements.append(_instruction("tileloadd64", x, *_rows_at(step.x(row, 0), step.x(row + 1, 0), size)))
            if row == 0:
                words = step.w(column, 0), step.w(column, WORD // size)
                statements.append(_instruction("tileloadd64", w, *_rows_at(*words, size)))
            statements.append(_instruction(self.multiply, register, x, w))
        return statements or super().instructions(step)

    def afterwards(self, step: StepOperands) -> list[Any]:
        return [
            _instruction("tilestored64", register, *_rows_at(step.sums(row, column), step.sums(row + 1, column), WORD))
            for register, row, column in self._sums(step)
        ]

    def around(self, body: Stmt) -> Stmt:
        """Registers that are left in use would slow every switch between threads."""
        body = tvm_ffi.structural_map(
            body, (tirx.For, lambda loop: tirx.Evaluate(0) if _CLEARED_MARK in loop.annotations else loop)
        )
        is_in_use = tirx.NE(load_at(self.configured, 0), int32(0))
        start = tirx.AllocBuffer(self.configured), tirx.BufferStore(self.configured, int32(0), [0])
        return sequence([*start, body, tirx.IfThenElse(is_in_use, _instruction("tilerelease"), None)])


class MatrixTiles(ProductTiles):
    name = "amx_product"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem, (*_, line, columns) = workload.problem_of(Product), workload.shape
        if problem.w or not (QuadDot.takes(problem) or BfloatDot.takes(problem)):
            return "it has no constant weights of bytes or bfloat16"
        depth_bytes = math.prod(problem.depth) * problem.x.dtype.bytes
        if _step_bytes(problem) < _LEAST_STEP_BYTES or depth_bytes < _LEAST_DEPTH_BYTES:
            return "its depth is short, or has short runs"
        if most(line) < _LEAST_ROWS or columns < _LEAST_COLUMNS or most(workload.steps) < _LEAST_WORK:
            return "it is too small"
        return None

    def layout(self, workload: Workload, machine: Cpu) -> ProductLayout:
        layout = super().layout(workload, machine)
        return replace(layout, dot=TileDot(layout.problem, machine), run_first=False)

    def _tiles(self, layout: ProductLayout, machine: Cpu) -> list[ProductKnobs]:
        """A tile's rows are evenly spaced. The panels that vector instructions would take come first."""
        by_line, line = len(layout.row_shape) > 1, layout.row_shape[-1]
        in_vectors = replace(layout, dot=instructions_of(machine).dot(layout.problem))
        usual = min(ProductTiles()._tiles(in_vectors, machine)[0].vectors, _SUMS)
        widths = dict.fromkeys(min(vectors, ceil_div(layout.columns, _COLUMNS)) for vectors in (usual, 2, _SUMS))

        def rows(vectors: int) -> int:
            tallest = _ROWS * (2 if vectors <= 2 else 1)
            if is_open(line):
                return min(most(line), tallest if typical(line) >= tallest else _ROWS)
            return ceil_div(line, ceil_div(line, tallest))

        return [self._with_defaults(layout, machine, rows(vectors), vectors, by_line) for vectors in widths]

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        dot = TileDot(workload.problem_of(Product), machine)
        return dot.around(use_dot(body, dot))
