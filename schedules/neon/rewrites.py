"""Rewrites of vector code into the NEON instructions that LLVM would not find by itself."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.intrinsics import (
    ROUNDING_SHIFT,
    by_register,
    constant_of,
    element_type,
    intrinsic,
    is_call,
    lanes_of,
    splat,
)
from opkiln.schedules.problems import Expr, dtype_of, named
from opkiln.targets.machines import Cpu

_NARROWING = {  # by the types before and after: (arm64's name, armv7's)
    ("int32", "int16"): ("sqxtn", "vqmovns"),
    ("int16", "int8"): ("sqxtn", "vqmovns"),
    ("int16", "uint8"): ("sqxtun", "vqmovnsu"),
}


def _inlined(name: str, types: list[str], instruction: str, constraints: str) -> tuple[str, str]:
    """An LLVM function that is one instruction of inline assembly, whose result replaces its first operand."""
    operands = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(types))
    call = f'call {types[0]} asm "{instruction}", "=w,0{constraints}"({operands}) nounwind memory(none)'
    return name, f"define {types[0]} @{name}({operands}) {{\n  %r = {call}\n  ret {types[0]} %r\n}}\n"


_FLOATS = "<4 x float>"
_ASSEMBLY = dict(
    [
        *(_inlined(f"keep_{n}x{bits}", [f"<{n} x i{bits}>"], "", "") for n, bits in ((8, 8), (4, 16), (8, 16))),
        _inlined("vmla", [_FLOATS] * 3, "vmla.f32 ${0:q}, ${2:q}, ${3:q}", ",w,w"),
        _inlined(
            "vmla_lane", [_FLOATS, _FLOATS, "<2 x float>", "i32"], "vmla.f32 ${0:q}, ${2:q}, ${3:P}[${4:c}]", ",w,t,i"
        ),
    ]
)


def kept(value: Expr) -> Expr:
    """The same register, which LLVM can no longer merge with what made it."""
    bits = 8 * np.dtype(element_type(value)).itemsize
    return tirx.call_pure_extern(dtype_of(value), f"keep_{lanes_of(value)}x{bits}", value)


def vmla(sums: Expr, a: Expr, b: Expr, lane: int | None = None) -> Expr:
    """armv7's float multiply-add. TVM allows LLVM to fuse, and LLVM then never picks this unfused instruction."""
    if lane is None:
        return tirx.call_pure_extern("float32x4", "vmla", sums, a, b)
    return tirx.call_pure_extern("float32x4", "vmla_lane", sums, a, b, tirx.const(lane, "int32"))


def with_assembly(body: Any) -> Any:
    """Define the functions of inline assembly that the code calls."""
    calls: list[Expr] = []
    tvm_ffi.structural_walk(body, (tvm.ir.Call, calls.append))
    used = {call.args[0].value for call in calls if is_call(call, "call_pure_extern")}
    source = "".join(text for name, text in _ASSEMBLY.items() if name in used)
    return tirx.AttrStmt(0, "pragma_import_llvm", source, body) if source else body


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


def _saturated(cast: Expr) -> Expr | None:
    """What a cast narrows, if it is first clamped to the whole range of the narrower type."""
    upper = cast.value
    if (element_type(upper), element_type(cast)) not in _NARROWING:
        return None
    if not (isinstance(upper, tirx.Min) and isinstance(upper.a, tirx.Max)):
        return None
    limits = np.iinfo(element_type(cast))
    return upper.a.a if (constant_of(upper.a.b), constant_of(upper.b)) == (limits.min, limits.max) else None


def _widened_lanes(cast: Expr) -> int | None:
    """For a cast that widens loaded integers by whole half registers, how many of them fill one."""
    if not (isinstance(cast.value, tvm.ir.TensorLoad) and element_type(cast.value) in ("int8", "uint8", "int16")):
        return None
    before, after = (np.dtype(element_type(value)).itemsize for value in (cast.value, cast))
    return 8 // before if before < after and lanes_of(cast) * before % 8 == 0 else None


def _rounded_on_armv7(value: Expr) -> Expr:
    """Exact below 2^22, and beyond int16 on the same side for the rest. armv7 fuses no product into the addition."""
    shift, integers = splat(ROUNDING_SHIFT, "float32", lanes_of(value)), f"int32x{lanes_of(value)}"
    return intrinsic("ssub.sat", integers, tirx.reinterpret(integers, value + shift), tirx.reinterpret(integers, shift))


def _rounded_to_odd(double: Expr) -> Expr:
    """The float32 that rounds to the same float16. LLVM would call a helper for that which armv7's libgcc lacks."""
    floats, words = (dtype_of(double).replace("float64", name) for name in ("float32", "int32"))
    nearest = double.astype(floats)
    back, bits = nearest.astype(dtype_of(double)), tirx.reinterpret(words, nearest)
    toward_zero = bits - (tirx.abs(back) > tirx.abs(double)).astype(words)
    return tirx.reinterpret(floats, toward_zero | tirx.Not(tirx.EQ(back, double)).astype(words))


def use_neon(body: Any, machine: Cpu) -> Any:
    """Float clamps become `fmax` and `fmin`, which keep NaN, and saturating casts become `sqxtn`."""
    armv7 = machine.architecture == "arm"

    def visit(node: Any) -> Any:
        return tvm_ffi.structural_map(node, [(tirx.Select, choice), (tirx.Cast, cast)], order="pre")

    def choice(node: Expr) -> Expr:
        if not (element_type(node) == "float32" and lanes_of(node) > 1 and (found := _clamp(node))):
            return tirx.Select(visit(node.condition), visit(node.true_value), visit(node.false_value))
        value, low, high = found
        raised = intrinsic("maximum", dtype_of(node), visit(value), visit(low))
        return raised if high is None else intrinsic("minimum", dtype_of(node), raised, visit(high))

    def cast(node: Expr) -> Expr:
        if armv7 and (element_type(node.value), element_type(node)) == ("float64", "float16"):
            return named(visit(node.value), _rounded_to_odd).astype(dtype_of(node))
        if armv7 and (lanes := _widened_lanes(node)):
            # Merged with its widening, a load that may be unaligned is copied to the stack first.
            return by_register(visit(node.value), lanes, kept).astype(dtype_of(node))
        if lanes_of(node) == 1 or (wide := _saturated(node)) is None:
            return visit(node.value).astype(dtype_of(node))
        wide = visit(wide)
        rounds = isinstance(wide, tirx.Cast) and is_call(wide.value, "round")
        if armv7 and rounds and element_type(wide.value) == "float32":
            wide = _rounded_on_armv7(wide.value.args[0])
        names, lanes = _NARROWING[element_type(wide), element_type(node)], 8 // np.dtype(element_type(node)).itemsize
        name = f"arm.neon.{names[1]}" if armv7 else f"aarch64.neon.{names[0]}"
        return by_register(wide, lanes, lambda part: intrinsic(name, f"{element_type(node)}x{lanes}", part))

    def accumulation(node: Expr) -> Expr:
        adds_product = isinstance(node.a, tvm.ir.TensorLoad) and isinstance(node.b, tirx.Mul)
        return vmla(node.a, node.b.a, node.b.b) if adds_product and dtype_of(node) == "float32x4" else node

    if machine.architecture == "x86_64" or machine.portable:
        return body
    return visit(tvm_ffi.structural_map(body, (tirx.Add, accumulation)) if armv7 else body)
