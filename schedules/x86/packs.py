"""Saturating narrowing on AVX-512 as one pack and one permute, where LLVM would take five shuffles."""

import numpy as np

from opkiln.schedules.intrinsics import element_type, intrinsic, lanes_of, saturated, shuffle
from opkiln.schedules.problems import Expr, named
from opkiln.targets.machines import Cpu

_PACKS = {("int32", "int16"): "packssdw", ("int16", "int8"): "packsswb", ("int16", "uint8"): "packuswb"}


def use_packs(narrowing: Expr, machine: Cpu) -> Expr:
    """For a saturating cast of whole pairs of registers. Any other is kept."""
    wide_type, narrow_type = element_type(narrowing.value), element_type(narrowing)
    name = _PACKS.get((wide_type, narrow_type))
    if name is None or machine.vector_bytes != 64 or machine.portable:
        return narrowing
    lanes, each = lanes_of(narrowing), machine.vector_bytes // np.dtype(wide_type).itemsize
    if lanes % (2 * each) or (value := saturated(narrowing)) is None:
        return narrowing
    # A pack takes turns between its operands, 16 bytes of each at a time.
    run = each // 4
    order = sorted(range(lanes), key=lambda lane: (lane // (2 * each), lane % each // run, lane))

    def packed(wide: Expr) -> Expr:
        registers = [shuffle([wide], range(start, start + each)) for start in range(0, lanes, each)]
        pairs = zip(registers[::2], registers[1::2], strict=True)
        results = [intrinsic(f"x86.avx512.{name}.512", f"{narrow_type}x{2 * each}", *pair) for pair in pairs]
        return shuffle(results, [*map(order.index, range(lanes))])

    return named(value, packed)
