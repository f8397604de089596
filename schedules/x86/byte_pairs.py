"""Sums of two byte products by `pmaddubsw`, which takes its operands interleaved and saturates to 16 bits."""

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import in_order, lanes_of, nodes_of, saturated, shuffle, splat
from opkiln.schedules.problems import Expr
from opkiln.schedules.x86.dots import byte_pair_products
from opkiln.targets.machines import Cpu


def _in_register(byte: Expr, lanes: int) -> Expr:
    """A broadcast that LLVM cannot see through. It would interleave a known one in two instructions, and not one."""
    return tirx.reinterpret(
        f"int8x{lanes}", in_order(tirx.reinterpret(f"int32x{lanes // 4}", tirx.Broadcast(byte, lanes)))
    )


def _factors(term: Expr) -> tuple[Expr, Expr] | None:
    """The int8 vector and the uint8 scalar of a widened product."""
    product = term.value if isinstance(term, tirx.Broadcast) else term
    if not isinstance(product, tirx.Mul):
        return None
    casts = product.a, product.b.value if isinstance(product.b, tirx.Broadcast) else product.b
    if not all(isinstance(cast, tirx.Cast) for cast in casts):
        return None
    data, factor = (cast.value for cast in casts)
    if (DType.of(data), DType.of(factor), lanes_of(factor)) != ("int8", "uint8", 1):
        return None
    return data if lanes_of(data) > 1 else _in_register(data, lanes_of(term)), factor


def _pair_sum(node: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """The factors of `int16(min(max(a * x + b * y, -2^15), 2^15 - 1))`."""
    total = saturated(node) if DType.of(node) == DType.int16 else None
    if not isinstance(total, tirx.Add):
        return None
    first, second = _factors(total.a), _factors(total.b)
    return (*first, *second) if first and second and DType.of(total) == DType.int32 else None


def _reads_vectors(value: Expr) -> bool:
    leaves = nodes_of(value, tirx.Var, tvm.ir.TensorLoad)
    return any(isinstance(leaf.ty, tvm.ir.PrimType) and lanes_of(leaf) > 1 for leaf in leaves)


def use_pair_sums(narrowing: Expr, machine: Cpu) -> Expr:
    """For a cast to bytes whose only vectors are the operands of such sums. Any other is kept.

    Unpacking and packing both stay within 16-byte halves, so the sums are left in the order that unpacking gives them,
    and packing undoes it for free.
    """
    lanes = lanes_of(narrowing)
    width = min(lanes, machine.vector_bytes)
    if width not in (16, 32, 64) or lanes % width or not DType.of(narrowing).is_byte:
        return narrowing
    rest = tvm_ffi.structural_map(narrowing, (tirx.Cast, lambda n: splat(0, "int16", lanes) if _pair_sum(n) else n))
    if _reads_vectors(rest) or not _reads_vectors(narrowing):
        return narrowing
    unpacked = [
        [lane for lane in range(start, start + width) if lane // 8 % 2 == half]
        for start in range(0, lanes, width)
        for half in range(2)
    ]

    def instructions(node: Expr) -> Expr:
        if not (found := _pair_sum(node)):
            return node
        a, for_a, b, for_b = found
        factors = shuffle([tirx.Broadcast(for_a, 2), tirx.Broadcast(for_b, 2)], [0, 2] * (width // 2))
        pairs = (shuffle([a, b], [at for lane in part for at in (lane, lanes + lane)]) for part in unpacked)
        return shuffle([byte_pair_products(factors, x) for x in pairs], range(lanes))

    order = [lane for part in unpacked for lane in part]
    in_pairs = tvm_ffi.structural_map(narrowing, (tirx.Cast, instructions))
    # Named, each carry is taken for several vectors at once.
    stepwise = tvm_ffi.structural_map(in_pairs, (tirx.RShift, lambda shifted: named(shifted, lambda name: name)))
    return shuffle([stepwise], [*map(order.index, range(lanes))])
