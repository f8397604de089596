"""Lookups in a table of 256 bytes, by byte shuffles instead of one load for each lane."""

from functools import reduce

from tvm import tirx

from opkiln.schedules.intrinsics import by_register, element_type, intrinsic, lanes_of, ramp, shuffle, splat
from opkiln.schedules.problems import Expr, named
from opkiln.targets.machines import Cpu


def _byte_index(index: Expr) -> Expr | None:
    if isinstance(index, tirx.Cast) and element_type(index.value) == "uint8":
        return index.value
    return None


def _rows(table: Expr, dtype: str) -> list[Expr]:
    rows = (tirx.BufferLoad(table, [ramp(tirx.const(start, "int32"), 16)]) for start in range(0, 256, 16))
    return [tirx.reinterpret(dtype, row) for row in rows]


def _by_pshufb(table: Expr, index: Expr, lanes: int) -> Expr:
    """`pshufb` gives 0 where an index has its top bit set, and looks at its low four bits otherwise.

    Taking 16 from the index at each row keeps it positive for rows up to its own, so the XOR of the differences
    between those rows is its entry. The two halves of the table are told apart by the top bit.
    """
    dtype = f"int8x{lanes}"
    name = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[lanes]
    rows = [shuffle([row], [i % 16 for i in range(lanes)]) for row in _rows(table, "int8x16")]

    def look_up(signed: Expr) -> Expr:
        # Nine wrapping steps, then saturating ones that stay negative: row r serves indices 16r to 16r + 127.
        result, differences = [], list[Expr]()
        for r, row in enumerate(rows):
            difference = row if r == 0 else row ^ rows[r - 1]
            differences.append(difference ^ differences[r - 8] if r >= 8 else difference)
            moved = signed - splat((16 * min(r, 8) + 128) % 256 - 128, "int8", lanes)
            if r > 8:
                moved = intrinsic("ssub.sat", dtype, moved, splat(16 * (r - 8), "int8", lanes))
            result.append(intrinsic(name, dtype, differences[r], moved))
        return reduce(lambda a, b: a ^ b, result)

    return named(tirx.reinterpret(dtype, index), look_up)


def _by_tbl(table: Expr, index: Expr) -> Expr:
    """Each instruction covers four registers of entries, and leaves lanes whose index is beyond them as they were."""
    lanes = lanes_of(index)
    dtype, rows = f"uint8x{lanes}", _rows(table, "uint8x16")
    first, later = ("aarch64.neon.tbl4", "aarch64.neon.tbx4") if lanes == 16 else ("arm.neon.vtbl4", "arm.neon.vtbx4")
    registers = [shuffle([row], range(start, start + lanes)) for row in rows for start in range(0, 16, lanes)]

    def look_up(unsigned: Expr) -> Expr:
        result = intrinsic(first, dtype, *registers[:4], unsigned)
        for start in range(4, len(registers), 4):
            moved = unsigned - splat(lanes * start, "uint8", lanes)
            result = intrinsic(later, dtype, result, *registers[start : start + 4], moved)
        return result

    return named(index, look_up)


def table_lookup(load: Expr, machine: Cpu) -> Expr:
    """A vector load whose index is a byte, as shuffles where the machine has them. Any other load is kept."""
    index, lanes = _byte_index(load.indices[0]), lanes_of(load)
    if index is None or element_type(load) not in ("int8", "uint8") or lanes < 16 or machine.portable:
        return load
    if machine.architecture != "x86_64":
        found = by_register(
            index, 16 if machine.architecture == "aarch64" else 8, lambda part: _by_tbl(load.source, part)
        )
    elif "avx2" in machine.features:
        width = min(machine.vector_bytes, 1 << (lanes.bit_length() - 1))
        found = by_register(index, width, lambda part: _by_pshufb(load.source, part, width))
    else:
        return load
    return tirx.reinterpret(f"{element_type(load)}x{lanes}", found)
