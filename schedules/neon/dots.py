"""NEON's multiply-adds. Each loads a stretch of every row once, and multiplies the weights by its lanes in turn."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tvm import tirx

from opkiln.schedules.cpu.block_dot import BlockDot
from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.cpu.spread_dot import SpreadDot
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import intrinsic, lanes_of, shuffle, splat, store, vector_load
from opkiln.schedules.neon.assembly import kept
from opkiln.schedules.problems import Expr, Product
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

_LANES = 4


def _lane(vector: Expr, index: int) -> Expr:
    return shuffle([vector], [index] * _LANES)


class LaneDot(Dot):
    """A step is a few terms. The weights of one term lie together, column by column."""

    term: ClassVar[int] = 1  # products that one instruction adds to a sum
    most_terms = 4  # that one register of a row holds
    unrolls = True

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.terms = self._terms(problem)
        self.depth = self.terms * self.term
        # In a longer pass LLVM loads the next step's operands too early, and spills.
        self.most_unrolled = max(1, self.most_terms // self.terms) if self.unrolls else 1

    def _terms(self, problem: Product) -> int:
        """A longer step loads less often, but may multiply more padding."""
        needed = ceil_div(problem.depth[-1], self.term)
        return min(range(self.most_terms, 0, -1), key=lambda terms: ceil_div(needed, terms) * (terms + 0.5))

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + vectors

    def cycles(self, rows: int, vectors: int) -> float:
        """An in-order core issues loads and multiply-adds in turn, and can add to a sum every fourth cycle."""
        return self.terms * (max(rows * vectors, 4) + vectors) + rows + 2

    @property
    def word(self) -> int:
        return self.term

    def instructions(self, step: StepOperands) -> list[Any]:
        statements = []
        for term in range(self.terms):
            for column in range(0, step.columns, _LANES):
                weights = self.weights(step, column, term)
                for row in range(step.rows):
                    sums = vector_load(step.sums(row, column), _LANES)
                    statements.append(store(sums, self.add_products(sums, weights, self.row(step, row), term)))
        return statements

    def row(self, step: StepOperands, row: int) -> Expr:
        """Half a register, or a whole one."""
        return vector_load(step.x(row, 0), (8 if self.depth * self.x_type.bytes <= 8 else 16) // self.x_type.bytes)

    def weights(self, step: StepOperands, column: int, term: int) -> Expr:
        return vector_load(step.w(column, term * self.term), _LANES * self.term)

    def add_products(self, sums: Expr, weights: Expr, x: Expr, term: int) -> Expr:
        raise NotImplementedError


class FloatDot(LaneDot):
    """`fmla` by lane."""

    x_type, w_types = DType.float32, (DType.float32,)
    run_lengths: tuple[int, ...] = (4, 2, 1)

    def _terms(self, problem: Product) -> int:
        """Floats are never read past their end."""
        return next(n for n in self.run_lengths if problem.depth[-1] % n == 0) if problem.x.strides[-1] == 1 else 1

    def add_products(self, sums: Expr, weights: Expr, x: Expr, term: int) -> Expr:
        return sums + weights * _lane(x, term)


class WideningDot(LaneDot):
    """`smlal` by lane, on int16. Weights that are bytes stay so: widening costs less than loading twice as much."""

    x_type, w_types = DType.int16, (DType.int8, DType.int16)
    multiply = "aarch64.neon.smull"
    most_terms = 8

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        if machine.may_issue_in_order:
            self.most_unrolled = max(self.most_unrolled, 2)

    def registers(self, rows: int, vectors: int) -> int:
        if self.machine.may_issue_in_order and rows * vectors >= 16:  # `in_order` then gives the rows the lower half
            return rows * vectors + rows + 5
        return rows * vectors + 2 * rows + 2  # lanes come only from the lower half of the registers

    def cycles(self, rows: int, vectors: int) -> float:
        return self.terms * (max(rows * vectors, 4) + 2 * ceil_div(vectors, 2)) + rows + 2

    def weights(self, step: StepOperands, column: int, term: int) -> Expr:
        """Eight columns share a load, and `smlal2` takes its upper half."""
        first = column - column % 8
        count = min(8, step.columns - first)
        loaded = vector_load(step.w(first, term), count).astype(f"int16x{count}")
        if count == 8 and self.weight_type != DType.int16:
            loaded = kept(loaded)  # or LLVM widens each half by itself, in three times the instructions
        return shuffle([loaded], range(column - first, column - first + _LANES))

    def add_products(self, sums: Expr, weights: Expr, x: Expr, term: int) -> Expr:
        # Written as a product of casts, LLVM would widen each operand to 32 bits once and multiply there.
        return sums + intrinsic(self.multiply, "int32x4", weights, _lane(x, term))


class ByteDot(LaneDot):
    """`sdot` by lane: each 32-bit lane of a row holds four signed bytes."""

    term = 4
    x_type, w_types = DType.int8, (DType.int8,)

    def cycles(self, rows: int, vectors: int) -> float:
        return super().cycles(rows, vectors) + self.terms * (vectors % 2)  # results are narrowed two vectors at a time

    def add_products(self, sums: Expr, weights: Expr, x: Expr, term: int) -> Expr:
        words = tirx.reinterpret(f"int32x{lanes_of(x) // 4}", x)
        return intrinsic("aarch64.neon.sdot", "int32x4", sums, weights, tirx.reinterpret("int8x16", _lane(words, term)))


class ByteBlockDot(BlockDot):
    """`sdot` by lane, to which levels of 4 bits are signed bytes like any others."""

    def registers(self, rows: int, vectors: int) -> int:
        return super().registers(rows, vectors) + rows - 1

    def row_word(self, step: StepOperands, row: int, four: int) -> Expr:
        return _lane(tirx.reinterpret("int32x4", vector_load(step.x(row, four // 4 * 16), 16)), four % 4)

    def add_products(self, sums: Expr, levels: Sequence[Expr], words: Sequence[Expr]) -> Expr:
        operands = (tirx.reinterpret("int8x16", each) for each in (*levels, *words))
        return intrinsic("aarch64.neon.sdot", "int32x4", sums, *operands)


class MatrixDot(LaneDot):
    """`smmla`: eight bytes of two rows times eight bytes of two columns, into a register of 2x2 sums.

    While the depth is summed, the two vectors of a pair of rows hold the pair's left and right 2x2 blocks.
    """

    term = 8
    most_terms = 2
    x_type = DType.int8
    orders_sums = True

    @classmethod
    def takes(cls, problem: Product) -> bool:
        return ByteDot.takes(problem) and problem.depth[-1] > ByteDot.term

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + 2 * rows + 4 * (rows % 2)  # rows are loaded, and then paired

    def cycles(self, rows: int, vectors: int) -> float:
        pairs = ceil_div(rows, 2)
        return self.terms * (max(2 * pairs * vectors, 4) + 2 * vectors + pairs) + rows + 2

    def instructions(self, step: StepOperands) -> list[Any]:
        statements = []
        for term in range(self.terms):
            for column in range(0, step.columns, _LANES):
                for half in range(2):
                    weights = vector_load(step.w(column + 2 * half, term * self.term), 2 * self.term)
                    for row in range(0, step.rows, 2):
                        sums = vector_load(step.sums(min(row + half, step.rows - 1), column), _LANES)
                        pair = self._pair(step, row, term, half)
                        statements.append(store(sums, self.add_blocks(sums, pair, weights)))
        return statements

    def add_blocks(self, sums: Expr, pair: Expr, weights: Expr) -> Expr:
        return intrinsic("aarch64.neon.smmla", "int32x4", sums, pair, weights)

    def _pair(self, step: StepOperands, row: int, term: int, half: int) -> Expr:
        """A row without a partner is paired with zeros, above it or below, so that its sums come out in order."""
        first = tirx.reinterpret(f"int64x{self.terms}", self.row(step, row))
        if row + 1 < step.rows:
            rows = [first, tirx.reinterpret(f"int64x{self.terms}", self.row(step, row + 1))]
        else:
            rows = [first, splat(0, "int64", self.terms)][:: -1 if half else 1]
        return tirx.reinterpret("int8x16", shuffle(rows, [term, self.terms + term]))

    def afterwards(self, step: StepOperands) -> list[Any]:
        statements = []
        for row in range(0, step.rows - 1, 2):
            for column in range(0, step.columns, _LANES):
                places = [vector_load(step.sums(row + half, column), _LANES) for half in range(2)]
                blocks = [tirx.Var("block", dtype_of(place)) for place in places]
                statements += [tirx.Bind(block, place) for block, place in zip(blocks, places, strict=True)]
                statements += [store(places[0], shuffle(blocks, [0, 1, 4, 5]))]
                statements += [store(places[1], shuffle(blocks, [2, 3, 6, 7]))]
        return statements


class SpreadByteDot(SpreadDot):
    """`sdot` on the words of `smmla`: two columns to a register, times eight bytes of a row twice over."""

    depth = MatrixDot.term
    most_unrolled = 2
    x_type, w_types = DType.int8, (DType.int8,)

    def registers(self, rows: int, vectors: int) -> int:
        return (rows + 1) * vectors * self.spread + rows

    def cycles(self, rows: int, vectors: int) -> float:
        """As `LaneDot` counts them."""
        return max(rows * vectors * self.spread, 4) + vectors * self.spread + rows + 1

    def places(self, rows: int, columns: range) -> list[tuple[int, int]]:
        return [(row, column) for column in columns for row in range(rows)]

    def added(self, sums: Expr, x: Expr, weights: Expr) -> list[Expr]:
        twice = tirx.reinterpret("int8x16", tirx.Broadcast(tirx.reinterpret("int64", x), 2))
        return [intrinsic("aarch64.neon.sdot", "int32x4", sums, weights, twice)]


class SpreadWideningDot(SpreadByteDot):
    """`smlal` and `smlal2` on the words of `smmla`, with a register for each column."""

    spread = 4
    most_unrolled = 1
    x_type = DType.int16

    def cycles(self, rows: int, vectors: int) -> float:
        return max(8 * rows * vectors, 8) + 6 * vectors + rows + 2

    def added(self, sums: Expr, x: Expr, weights: Expr) -> list[Expr]:
        operands = kept(weights.astype("int16x8")), x
        halves = ([shuffle([each], range(first, first + _LANES)) for each in operands] for first in (0, _LANES))
        return [sums + intrinsic(WideningDot.multiply, "int32x4", *half) for half in halves]
