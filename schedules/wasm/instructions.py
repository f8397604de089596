"""What WebAssembly does by instructions of its own. Their costs are those of what V8 makes of them on x86."""

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.instructions import Instructions
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import (
    ROUNDING_SHIFT,
    constant_of,
    intrinsic,
    is_call,
    lanes_of,
    nodes_of,
    saturated,
    sequence,
    shuffle,
    splat,
    with_element,
)
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr
from opkiln.schedules.wasm.barriers import hidden, in_turn, with_definitions
from opkiln.schedules.wasm.dots import FloatDot, PairDot
from opkiln.schedules.wasm.offsets import with_offsets
from opkiln.schedules.wasm.registers import REGISTER_BYTES, by_registers, joined, registers

_FLOATS = (DType.float32, DType.float64)
_NARROWINGS = (("int32", "int16"), ("int16", "int8"), ("int16", "uint8"))
_LONG_CHAIN = 6  # named steps; with fewer, the processor looks far enough ahead by itself
_SHIFT_BITS = 0x4B400000  # of ROUNDING_SHIFT


class Wasm(Instructions):
    plain_dot = FloatDot
    packed_dots = (PairDot,)
    sums_integers_as_floats = True  # a widening multiplication takes three instructions

    def rounded(self, value: Expr) -> Expr:
        """The conversion that is the same on every engine only truncates, and takes seven instructions."""
        lanes = lanes_of(value)
        # The name keeps the shift from being fused with a multiplication before it.
        shifted = named(value, lambda name: name + splat(ROUNDING_SHIFT, "float32", lanes))
        bits = tirx.reinterpret(with_element(value, "int32"), shifted)
        is_clamped = isinstance(value, tirx.Select)
        return (bits if is_clamped else tirx.Max(bits, splat(0, "int32", lanes))) - splat(_SHIFT_BITS, "int32", lanes)

    def rewrite_last(self, body: Stmt) -> Stmt:
        rules = [(tirx.Select, _choice), ((tirx.Max, tirx.Min), _extreme), (tirx.Cast, _conversion)]
        body = tvm_ffi.structural_map(body, [*rules, (tirx.Evaluate, _unless_prefetch)])
        return _with_held_constants(tvm_ffi.structural_map(body, (tirx.BufferStore, _in_order)))

    def rewrite_unrolled(self, body: Stmt) -> Stmt:
        return with_definitions(with_offsets(body))


def _pseudo(name: str, first: Expr, second: Expr) -> Expr:
    """`pmin` or `pmax`, which give the first unless the second is beyond it."""

    def of(a: Expr, b: Expr) -> Expr:
        pairs = zip(registers(a), registers(b), strict=True)
        return joined([intrinsic(f"wasm.{name}", dtype_of(x), x, y) for x, y in pairs], lanes_of(a))

    return named(first, lambda a: named(second, lambda b: of(a, b)))


def _choice(node: Expr) -> Expr:
    """LLVM must not find a minimum or maximum by itself. It takes the relaxed ones, on whose NaN engines differ."""
    test, chosen, otherwise = node.condition, node.true_value, node.false_value
    if DType.of(node) not in _FLOATS:
        return node
    if isinstance(test, tirx.LT | tirx.GT):
        less, more = (test.a, test.b) if isinstance(test, tirx.LT) else (test.b, test.a)
        for name, operands in (("pmax", (less, more)), ("pmin", (more, less))):
            if all(map(tvm_ffi.structural_equal, operands, (otherwise, chosen))):
                return _pseudo(name, *operands)
    if constant_of(chosen) is None:
        return tirx.Select(test, by_registers(chosen, hidden), otherwise)
    return tirx.Select(test, chosen, by_registers(otherwise, hidden))


def _extreme(node: Expr) -> Expr:
    name = "pmax" if isinstance(node, tirx.Max) else "pmin"
    return _pseudo(name, node.b, node.a) if DType.of(node) in _FLOATS else node


def _conversion(cast: Expr) -> Expr:
    if lanes_of(cast) == 1:
        return cast
    if DType.of(cast) in _FLOATS and DType.of(cast.value).is_integer and DType.of(cast.value).bits < 32:
        # Where it sees that integers were narrow, LLVM converts them one by one.
        return by_registers(cast.value.astype(with_element(cast, "int32")), hidden).astype(dtype_of(cast))
    return _narrowing(cast)


def _narrowing(cast: Expr) -> Expr:
    """LLVM finds a saturating cast only of whole pairs of registers."""
    dtype, lanes = DType.of(cast), lanes_of(cast)
    if (DType.of(cast.value), dtype) not in _NARROWINGS or (wide := saturated(cast)) is None:
        return cast

    def narrowed(name: Expr) -> Expr:
        parts, narrow = registers(name), f"{dtype}x{REGISTER_BYTES // dtype.bytes}"
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        return joined([intrinsic(f"wasm.narrow.{dtype.kind}", narrow, *pair) for pair in pairs], lanes)

    return named(wide, narrowed)


def _is_computed_in_words(value: Expr) -> bool:
    if isinstance(value, tirx.Shuffle):
        return any(map(_is_computed_in_words, value.vectors))
    is_moved = isinstance(value, tvm.ir.TensorLoad | tirx.Broadcast | tirx.Var)
    return not is_moved and DType.of(value).bits == 32 and lanes_of(value) % 4 == 0


def _in_order(update: Stmt) -> Stmt:
    """Keep the schedule's order: that of a sum's steps fits the registers, and that of a long chain hides latency."""
    value = update.value

    def step(let: Expr) -> Expr:
        kept = by_registers(let.value, in_turn) if _is_computed_in_words(let.value) else let.value
        return tirx.Let(let.var, kept, let.body)

    is_sum = isinstance(value, tirx.Add) and isinstance(value.a, tvm.ir.TensorLoad)
    if is_sum and value.a.source.same_as(update.buffer) and _is_computed_in_words(value):
        value = by_registers(value, in_turn)
    elif sum(_is_computed_in_words(let.value) for let in nodes_of(value, tirx.Let)) >= _LONG_CHAIN:
        value = tvm_ffi.structural_map(value, (tirx.Let, step))
    return tirx.BufferStore(update.buffer, value, update.indices)


def _unless_prefetch(statement: Stmt) -> Stmt:
    """There is no such instruction."""
    return tirx.Evaluate(0) if is_call(statement.value, "call_llvm_intrin") else statement


def _with_held_constants(body: Stmt) -> Stmt:
    """Made once each. LLVM would repeat one at each use, where V8 takes three or four instructions to build it.

    Integers are held only where LLVM has nothing to gain from knowing them.
    """
    names: dict[tuple[DType, float], tuple[Expr, Expr]] = {}

    def hold(vector: Expr) -> Expr:
        dtype, value = DType.of(vector), constant_of(vector)
        if lanes_of(vector) == 1 or not value or dtype.bits != 32:
            return vector
        name, _ = names.setdefault(
            (dtype, value), (tirx.Var("constant", f"{dtype}x4"), tirx.Broadcast(vector.value, 4))
        )
        return shuffle([name], [lane % 4 for lane in range(lanes_of(vector))])

    def operands(node: Expr) -> Expr:
        return type(node)(hold(node.a), hold(node.b)) if lanes_of(node) > 1 else node

    def of_floats(vector: Expr) -> Expr:
        return hold(vector) if DType.of(vector).is_float else vector

    body = tvm_ffi.structural_map(body, [(tirx.Broadcast, of_floats), ((tirx.Add, tirx.Sub), operands)])
    return sequence([*(tirx.Bind(name, hidden(value)) for name, value in names.values()), body])
