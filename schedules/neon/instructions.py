"""The instructions that arm64 and armv7 share, under different names."""

import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.instructions import Instructions
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import by_register, constant_of, intrinsic, lanes_of, saturated, shuffle, splat
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.neon.assembly import with_assembly
from opkiln.schedules.problems import Expr

_NARROWINGS = (("int32", "int16"), ("int16", "int8"), ("int16", "uint8"))


class Neon(Instructions):
    narrowings: tuple[str, str]  # with saturation: to a signed type, and to an unsigned one
    lookups: tuple[str, str]  # in four registers: the first lookup, and the later ones
    lookup_lanes: int

    def extreme(self, node: Expr) -> Expr:
        if DType.of(node) != DType.float32:
            return super().extreme(node)
        return intrinsic("maximum" if isinstance(node, tirx.Max) else "minimum", dtype_of(node), node.a, node.b)

    def looked_up(self, rows: list[Expr], index: Expr) -> Expr:
        """Each instruction covers four registers of entries, and leaves lanes whose index is beyond them alone."""
        (first, later), lanes = self.lookups, self.lookup_lanes
        dtype, rows = f"uint8x{lanes}", [tirx.reinterpret("uint8x16", row) for row in rows]
        registers = [shuffle([row], range(start, start + lanes)) for row in rows for start in range(0, 16, lanes)]

        def look_up(unsigned: Expr) -> Expr:
            result = intrinsic(first, dtype, *registers[:4], unsigned)
            for start in range(4, len(registers), 4):
                moved = unsigned - splat(lanes * start, "uint8", lanes)
                result = intrinsic(later, dtype, result, *registers[start : start + 4], moved)
            return result

        return by_register(index, lanes, lambda part: named(part, look_up))

    def rewrite_first(self, body: Stmt) -> Stmt:
        return self.visit(body)

    def rewrite_last(self, body: Stmt) -> Stmt:
        return with_assembly(body)

    def visit(self, node: Expr) -> Expr:
        return tvm_ffi.structural_map(node, [(tirx.Select, self.choice), (tirx.Cast, self.cast)], order="pre")

    def choice(self, node: Expr) -> Expr:
        """Float clamps become `fmax` and `fmin`, which keep NaN."""
        if not (DType.of(node) == DType.float32 and lanes_of(node) > 1 and (found := _clamp(node))):
            return tirx.Select(*map(self.visit, (node.condition, node.true_value, node.false_value)))
        value, low, high = found
        raised = intrinsic("maximum", dtype_of(node), self.visit(value), self.visit(low))
        return raised if high is None else intrinsic("minimum", dtype_of(node), raised, self.visit(high))

    def cast(self, node: Expr) -> Expr:
        narrows = lanes_of(node) > 1 and (DType.of(node.value), DType.of(node)) in _NARROWINGS
        if not narrows or (wide := saturated(node)) is None:
            return self.visit(node.value).astype(dtype_of(node))
        return self.narrowed(self.visit(wide), DType.of(node))

    def narrowed(self, wide: Expr, dtype: DType) -> Expr:
        name, lanes = self.narrowings[dtype.kind == "unsigned"], 8 // dtype.bytes
        return by_register(wide, lanes, lambda part: intrinsic(name, f"{dtype}x{lanes}", part))


def _same(a: Expr, b: Expr) -> bool:
    return bool(a.same_as(b) or tvm_ffi.structural_equal(a, b))


def _raised(node: Expr) -> tuple[Expr, Expr] | None:
    """(value, low) of `value < low ? low : value`."""
    if not (isinstance(node, tirx.Select) and isinstance(node.condition, tirx.LT)):
        return None
    value, low = node.condition.a, node.condition.b
    return (value, low) if _same(node.true_value, low) and _same(node.false_value, value) else None


def _clamp(node: Expr) -> tuple[Expr, Expr, Expr | None] | None:
    """(value, low, high). A lone choice counts only with a constant bound, as `fmax` also keeps a bound's NaN."""
    if (found := _raised(node)) and constant_of(found[1]) is not None:
        return *found, None
    if isinstance(node.condition, tirx.LT) and (found := _raised(node.false_value)):
        high, raised = node.condition.a, node.condition.b
        if _same(node.true_value, high) and _same(node.false_value, raised):
            return *found, high
    return None
