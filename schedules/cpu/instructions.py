"""What the shared schedules and lowering ask of a CPU's own folder."""

from functools import cache
from pkgutil import resolve_name

from tvm import tirx

from opkiln.schedules.cpu.block_dot import BlockDot
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import ROUNDING_SHIFT, lanes_of, splat, with_element
from opkiln.schedules.kernel import Family, Stmt
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu


class Instructions:
    """These answers are plain vector code, which LLVM compiles for any machine. A subclass replaces what it can."""

    families: tuple[type[Family], ...] = ()  # tried before those that all CPUs share
    plain_dot = Dot
    packed_dots: tuple[type[Dot], ...] = ()  # for constant weights, the best first
    block_dot: type[BlockDot] | None = None  # for bytes times weights of a few bits
    widens_halves = False  # an instruction turns a vector of float16 into float32
    sums_integers_as_floats = False  # where they stay below 2^24, which keeps them exact
    has_fma = False  # a float multiply-add that rounds once
    has_byte_pairs = False  # one instruction adds two products of bytes, saturating to 16 bits
    most_window_sums = 16

    def __init__(self, machine: Cpu) -> None:
        self.machine = machine

    @property
    def byte_input_types(self) -> tuple[DType, ...]:
        """The types in which a dot instruction takes activations, if one multiplies bytes. The best comes first."""
        return tuple(dot.x_type for dot in self.packed_dots if dot.x_type.is_byte)[:1]

    def dot(self, problem: Product) -> Dot:
        fitting = (dot(problem, self.machine) for dot in self.packed_dots if problem.w is None and dot.takes(problem))
        packing = None if problem.encoding else problem.packing  # decoding arranges them anew
        reading = (dot for dot in fitting if not packing or dot.word == packing.word)
        return next(reading, None) or self.plain_dot(problem, self.machine)

    def epilogue_cycles(self, sums: int) -> int:
        """For a product's tile of that many vectors."""
        return 2 * sums

    def extreme(self, node: Expr) -> Expr:
        """A float maximum or minimum that is NaN if either operand is."""
        # A choice keeps a NaN of its second operand. For the first, all ones are a NaN, and an OR is half a blend.
        words, known, new = f"int{DType.of(node).bits}", node.a, node.b
        mask = tirx.Select(tirx.EQ(new, new), *(splat(bits, words, lanes_of(node)) for bits in (0, -1)))
        chosen = tirx.reinterpret(with_element(node, words), type(node)(new, known))
        return tirx.reinterpret(dtype_of(node), chosen | mask)

    def rounded(self, value: Expr) -> Expr:
        """float32 to the nearest int32, with ties to even. It need be exact only up to 2^22."""
        # The clamp keeps the shift exact, and keeps it from being fused with a multiplication before it.
        low, high, shift = (splat(each, "float32", lanes_of(value)) for each in (-(2**22), 2**22, ROUNDING_SHIFT))
        limited, integers = tirx.Min(tirx.Max(value, low), high), with_element(value, "int32")
        return tirx.reinterpret(integers, limited + shift) - tirx.reinterpret(integers, shift)

    def looked_up(self, rows: list[Expr], index: Expr) -> Expr | None:
        """The entries at 16 or more uint8 indices, from 16 rows of 16 bytes. None leaves one load for each lane."""
        return None

    def rewrite_first(self, body: Stmt) -> Stmt:
        """Any other instructions, in vector code to which `rounded` and `looked_up` are yet to be applied."""
        return body

    def rewrite_last(self, body: Stmt) -> Stmt:
        return body

    def rewrite_unrolled(self, body: Stmt) -> Stmt:
        """The code as LLVM will get it."""
        return body


@cache
def instructions_of(machine: Cpu) -> Instructions:
    return resolve_name(machine.architecture.instructions)(machine)
