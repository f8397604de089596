"""All the sums of one tile of a byte product, as one intrinsic.

Its loop needs every general register. LLVM spills when it is given the instructions one by one, so they are inline
assembly, and the loops count by the weights' address, against ends that wait in float registers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from opkiln.schedules.dtypes import DType

MOST_SUMS = 8


class Axis(NamedTuple):
    """One of the depth's. The last is contiguous, and counts steps."""

    extent: int
    stride: int  # in bytes of x


@dataclass(frozen=True)
class TileSums(ABC):
    """`rows` of x, which lie `row_stride` apart, times a panel of `columns`. The sums come out row by row."""

    x_type: DType
    run: int  # the contiguous part of the depth
    rows: int
    columns: int
    row_stride: int
    paired: bool

    x_types: ClassVar[tuple[DType, ...]]
    most_unrolled: ClassVar[int]  # steps, which cost flash
    steps_in_pass: ClassVar[int] = 4
    widest_row_stride: ClassVar[float] = math.inf
    sums: ClassVar[tuple[str, ...]]
    x: ClassVar[str]
    w: ClassVar[str]
    spare: ClassVar[str]  # free between steps
    clobbered: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def depth(self) -> int:
        """Of one step."""

    @classmethod
    def can_pair(cls, weights: np.ndarray, x_type: DType) -> bool:
        """Whether `paired` gives the right sums with these weights of [groups, depth, columns]."""
        return False

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        """From [..., depth of a step, columns] to the order in which a step loads them."""
        return steps.swapaxes(-1, -2)

    @abstractmethod
    def step(self, is_first: bool) -> Iterator[str]:
        """It moves x and w past what it reads. The first sets the sums, and the others add to them."""

    def before(self) -> Iterator[str]:
        return iter(())

    def finished(self, number: int) -> str:
        """LLVM's text that gives `%sum` of that number from the registers, which are `%raw0` and so on."""
        return f"%sum{number} = add i32 %raw{number}, 0"

    @property
    def row_pointers(self) -> Sequence[str]:
        return (self.x,)

    def sum_at(self, row: int, column: int) -> str:
        return self.sums[row * self.columns + column]

    def added(self, target: str, source: str, bytes_: int) -> list[str]:
        if abs(bytes_) < 4096:
            return [f"{'subw' if bytes_ < 0 else 'addw'} {target}, {source}, #{abs(bytes_)}"]
        high, low = divmod(bytes_ % 2**32, 2**16)
        return [f"movw {self.spare}, #{low}", f"movt {self.spare}, #{high}", f"add {target}, {source}, {self.spare}"]

    def _loop(self, level: int, steps: int, body: list[str]) -> list[str]:
        """Repeat the body until it has made that many steps."""
        end, label = f"s{level}", level + 1
        start = [*self.added(self.spare, self.w, steps * self.depth * self.columns), f"vmov {end}, {self.spare}"]
        return [*start, f"{label}:", *body, f"vmov {self.spare}, {end}", f"cmp {self.spare}, {self.w}", f"bne {label}b"]

    def _over(self, axes: Sequence[Axis], is_first: bool) -> list[str]:
        """It leaves x one stride past the first axis's end."""
        (extent, stride), *inner = axes
        steps = math.prod(axis.extent for axis in axes)

        def one(is_first: bool = False) -> list[str]:
            if not inner:
                return [*self.step(is_first)]
            gap = stride - inner[0].extent * inner[0].stride
            moves = (line for pointer in self.row_pointers if gap for line in self.added(pointer, pointer, gap))
            return [*self._over(inner, is_first), *moves]

        if steps <= self.most_unrolled:
            return one(is_first) + one() * (extent - 1)
        counts = range(self.steps_in_pass, 1, -1)
        each = 1 if inner else next((count for count in counts if extent % count == 0), 2)
        zeros = [f"mov {register}, #0" for register in self.sums[: self.rows * self.columns] if is_first]
        rest = extent % each
        return [*zeros, *self._loop(len(inner), steps - rest, one() * each), *one() * rest]

    def definition(self, name: str, axes: Sequence[Axis]) -> str:
        """LLVM's text for `name(x, w)`, which returns the sums as a vector."""
        count = self.rows * self.columns
        code = r"\0A\09".join([*self.before(), *self._over(axes, True)])
        results = [f"={{{register}}}" for register in (*self.sums[:count], self.x, self.w)]
        lost = [f"~{{{register}}}" for register in (*self.clobbered, *(f"s{i}" for i in range(len(axes))), "cc")]
        constraints = ",".join([*results, str(count), str(count + 1), *lost])
        values, vector = f"{{{'i32, ' * count}ptr, ptr}}", f"<{count} x i32>"
        effects = "nounwind willreturn memory(argmem: read)"  # or the epilogue's loads could not move out of loops
        lines = [f'%all = call {values} asm "{code}", "{constraints}"(ptr %x, ptr %w) {effects}']
        for i in range(count):
            lines += [f"%raw{i} = extractvalue {values} %all, {i}", self.finished(i)]
            lines.append(f"%v{i + 1} = insertelement {vector} {f'%v{i}' if i else 'poison'}, i32 %sum{i}, i32 {i}")
        return "\n".join([f"define {vector} @{name}(ptr %x, ptr %w) {{", *lines, f"ret {vector} %v{count}", "}", ""])


class DspSums(TileSums):
    """`smlad` multiplies two pairs of halves, which `sxtb16` takes from the even or the odd bytes of a word.

    A word of weights holds two columns: one in its even bytes, and one in its odd. `paired` weights are stored so that
    each half is 256 times the odd plus the even. The word is then multiplied as it is, and the even column's sum is
    taken off at the end, which saves one instruction for each word.
    """

    x_types = (DType.uint8, DType.int8)
    depth = 4
    most_unrolled = 4
    widest_row_stride = 4095
    sums = ("r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11")
    x, w, spare = "r0", "r1", "r2"
    clobbered = ("r2", "r3", "r12", "lr")

    @classmethod
    def can_pair(cls, weights: np.ndarray, x_type: DType) -> bool:
        """A half must hold both weights, and 24 bits a sum."""
        low, high = x_type.limits
        positive, negative = (np.abs(part).sum(1, np.int64) for part in (weights.clip(0), weights.clip(max=0)))
        reach = np.maximum(positive * high - negative * low, negative * high - positive * low)
        return bool(weights.min() > -128 and reach.max() < 2**23)

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        *outer, _, columns = steps.shape
        # A step takes the even bytes of x first, then the odd.
        words = steps.reshape(*outer, 2, 2, columns // 2, 2).swapaxes(-4, -3).swapaxes(-3, -2)
        if not self.paired:
            return words
        halves = words[..., 1].astype(np.int16) * 256 + words[..., 0]
        return np.ascontiguousarray(halves, "<i2").view(np.int8)

    def step(self, is_first: bool) -> Iterator[str]:
        extend, word = "uxtb16" if self.x_type.kind == "unsigned" else "sxtb16", self.spare
        halves = ("r3", "r12")[: self.rows]
        # The one register that is left keeps the first row's word, unless the weights need it.
        keeps_word = self.paired or self.rows == 1
        kept, even = "r12" if self.rows == 1 else "lr", word if self.paired else "lr"

        def products(column: int, weights: str, is_first: bool) -> Iterator[str]:
            for row, pair in enumerate(halves):
                total = self.sum_at(row, column)
                yield f"smuad {total}, {pair}, {weights}" if is_first else f"smlad {total}, {pair}, {weights}, {total}"

        for odd in (False, True):
            # Loads stand together, since one that follows another takes a cycle less.
            loads = [(halves[1], f"[{self.x}, #{self.row_stride - 4 * odd}]")] if self.rows > 1 else []
            if not odd:
                loads.append((kept if keeps_word else halves[0], f"[{self.x}], #4"))
            elif not keeps_word:
                loads.append((halves[0], f"[{self.x}, #-4]"))
            yield from (f"ldr {register}, {address}" for register, address in loads)
            for column in range(0, self.columns, 2):
                yield f"ldr {word}, [{self.w}], #4"
                for row, pair in enumerate(halves if column == 0 else ()):
                    yield f"{extend} {pair}, {kept if keeps_word and row == 0 else pair}{', ror #8' * odd}"
                if not self.paired:
                    yield from (f"sxtb16 {even}, {word}", f"sxtb16 {word}, {word}, ror #8")
                yield from products(column + 1, word, is_first and not odd)
                if self.paired:
                    yield f"sxtb16 {even}, {word}"
                yield from products(column, even, is_first and not odd)

    def finished(self, number: int) -> str:
        if not (self.paired and number % 2):
            return super().finished(number)
        return f"%odd{number} = sub i32 %raw{number}, %raw{number - 1}\n%sum{number} = ashr i32 %odd{number}, 8"


class HeliumSums(TileSums):
    """`vmladava` adds the products of two whole vectors to an even register. A short run takes fewer, wider lanes."""

    x_types = (DType.int8,)
    most_unrolled = 10
    sums = ("r0", "r2", "r4", "r6", "r8", "r10", "r12", "lr")
    x, w, spare = "r1", "r3", "r9"
    clobbered = ("r5", "r9", "q1", "q2", "q3")

    @property
    def depth(self) -> int:
        """The longest that pads the weights by less than a word, or by an eighth."""
        return next(n for n in (16, 8, 4) if -self.run % n < max(4, self.run / 8) or n // 2 < self.run < n)

    @property
    def row_pointers(self) -> Sequence[str]:
        return (self.x, "r5")[: self.rows]

    def before(self) -> Iterator[str]:
        return iter(self.added("r5", self.x, self.row_stride) if self.rows > 1 else ())

    def step(self, is_first: bool) -> Iterator[str]:
        bits = 128 // self.depth
        load = f"vldrb.{'u' if bits == 8 else 's'}{bits}"
        for column in range(self.columns):
            yield f"{load} q1, [{self.w}], #{self.depth}"
            for row, pointer in enumerate(self.row_pointers):
                if column == 0:  # a load and a multiplication overlap if they take turns
                    yield f"{load} q{2 + row}, [{pointer}], #{self.depth}"
                yield f"vmladav{'' if is_first else 'a'}.s{bits} {self.sum_at(row, column)}, q{2 + row}, q1"
