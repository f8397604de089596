"""Rewrites of lowered TIR into the instructions that LLVM would not find by itself."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.dot import DEPTH_MARK, DOT_MARK, Dot, StepOperands
from opkiln.schedules.cpu.nests import sequence
from opkiln.schedules.cpu.tables import table_lookup
from opkiln.schedules.intrinsics import (
    ROUNDING_SHIFT,
    by_register,
    element_type,
    intrinsic,
    is_call,
    lanes_of,
    ramp,
    shuffle,
    splat,
    substituted,
)
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr, named
from opkiln.schedules.x86.byte_pairs import use_pair_sums
from opkiln.schedules.x86.packs import use_packs
from opkiln.targets.machines import Cpu

Load = tvm.ir.TensorLoad
_LONGEST_SHUFFLED_STRIDE = 4


def _loads(expression: Expr) -> list[Expr]:
    found: list[Expr] = []
    tvm_ffi.structural_walk(expression, (Load, found.append))
    return found


def use_dot(body: Stmt, dot: Dot) -> Stmt:
    """Replace each marked step, loops over (row, vector, lane, depth) around one multiply-add, by instructions."""

    steps: list[StepOperands] = []

    def replace(outermost: Stmt) -> Stmt:
        if DEPTH_MARK in outermost.annotations:
            return sequence([outermost, *dot.afterwards(steps[-1])])
        if DOT_MARK not in outermost.annotations:
            return outermost
        loops, update = [], outermost
        while isinstance(update, tirx.For):
            loops.append(update)
            update = update.body
        sums, x, w = _loads(update.value)
        rows, vectors, lanes, _ = (int(loop.extent) for loop in loops)

        def at(load: Expr, row: int, column: int, within: int) -> Expr:
            values = (row, *divmod(column, lanes), within)
            fixed = {loop.loop_var: tirx.const(value, "int32") for loop, value in zip(loops, values, strict=True)}
            return tirx.BufferLoad(load.source, [substituted(load.indices[0], fixed)])

        step = StepOperands(
            rows,
            vectors * lanes,
            lambda row, column: at(sums, row, column, 0),
            lambda row, within: at(x, row, 0, within),
            lambda column, within: at(w, 0, column, within),
        )
        steps.append(step)
        return sequence(dot.instructions(step))

    return tvm_ffi.structural_map(body, (tirx.For, replace))


def skip_empty_terms(body: Stmt) -> Stmt:
    """`sum += inside ? term : nothing` becomes `if (inside) sum += term`, which vanishes once loops are unrolled."""

    def guard(update: Stmt) -> Stmt:
        value = update.value
        if not (isinstance(value, tirx.Add | tirx.Max | tirx.Min) and is_call(value.b, "if_then_else")):
            return update
        if not (isinstance(value.a, Load) and value.a.source.same_as(update.buffer)):
            return update
        inside, term, _ = value.b.args
        return tirx.IfThenElse(
            inside, tirx.BufferStore(update.buffer, type(value)(value.a, term), update.indices), None
        )

    return tvm_ffi.structural_map(body, (tirx.BufferStore, guard))


def vectorizable_calls(body: Stmt) -> Stmt:
    """TVM makes a whole loop scalar for these two, and not for their equals. Its `round` takes ties to even."""

    def replace(call: Expr) -> Expr:
        if is_call(call, "nearbyint"):
            return tirx.round(call.args[0])
        return named(call.args[0], lambda x: tirx.Not(tirx.EQ(x, x))) if is_call(call, "isnan") else call

    return tvm_ffi.structural_map(body, (tvm.ir.Call, replace))


def _rounded_to_int(value: Expr, machine: Cpu) -> Expr:
    lanes = lanes_of(value)
    integers = f"int32x{lanes}" if lanes > 1 else "int32"
    if lanes > 1 and not machine.portable and machine.architecture != "arm":
        width = 4 if lanes <= 4 else min(machine.lanes, 8 if lanes <= 8 else 16)
        result = f"int32x{width}"
        if machine.architecture == "aarch64":
            return by_register(value, width, lambda v: intrinsic("aarch64.neon.fcvtns", result, v))
        if width == 16:
            others = (splat(0, "int32", 16), tirx.const(-1, "int16"), tirx.const(4, "int32"))  # no mask; current mode
            return by_register(value, 16, lambda v: intrinsic("x86.avx512.mask.cvtps2dq.512", result, v, *others))
        name = "x86.sse2.cvtps2dq" if width == 4 else "x86.avx.cvt.ps2dq.256"
        return by_register(value, width, lambda v: intrinsic(name, result, v))
    # The clamp keeps the shift exact, and keeps it from being fused with a multiplication before it.
    limited = tirx.Min(tirx.Max(value, splat(-(2**22), "float32", lanes)), splat(2**22, "float32", lanes))
    shift = splat(ROUNDING_SHIFT, "float32", lanes)
    return tirx.reinterpret(integers, limited + shift) - tirx.reinterpret(integers, shift)


def use_vector_instructions(body: Stmt, machine: Cpu) -> Stmt:
    registers: set[Any] = set()
    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, lambda allocation: registers.add(allocation.buffer)))

    def cast(node: Expr) -> Expr:
        if element_type(node) == "int32" and is_call(node.value, "round") and element_type(node.value) == "float32":
            return _rounded_to_int(node.value.args[0], machine)
        return use_pair_sums(node, machine)

    def load(node: Expr) -> Expr:
        index, lanes = node.indices[0], lanes_of(node)
        if not isinstance(index, tirx.Ramp):
            return table_lookup(node, machine) if lanes > 1 else node
        stride = int(index.stride) if isinstance(index.stride, tirx.IntImm) else 0
        if node.source in registers and stride == 1 and lanes > machine.lanes and element_type(node).endswith("32"):
            # Read sums as they were written, or LLVM keeps them in memory.
            parts = [
                ramp(index.base + start, min(machine.lanes, lanes - start)) for start in range(0, lanes, machine.lanes)
            ]
            return shuffle([tirx.BufferLoad(node.source, [part]) for part in parts], range(lanes))
        if 1 < stride <= _LONGEST_SHUFFLED_STRIDE and element_type(node) != "bool":
            # The last load ends on the last element that is wanted, so nothing past it is read.
            reach = (lanes - 1) * stride + 1
            starts = [min(part * lanes, reach - lanes) for part in range(-(-reach // lanes))]
            wanted = [lane * stride for lane in range(lanes)]
            picks = [at // lanes * lanes + at - starts[at // lanes] for at in wanted]
            return shuffle([tirx.BufferLoad(node.source, [ramp(index.base + s, lanes)]) for s in starts], picks)
        return node

    body = tvm_ffi.structural_map(body, [(tirx.Cast, cast), (Load, load)])
    # Afterwards, since a sum of byte pairs is written as a saturating cast too.
    return tvm_ffi.structural_map(body, (tirx.Cast, lambda node: use_packs(node, machine)))


def _widened(index: Expr) -> Expr:
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_widened(index.a), _widened(index.b))
    if isinstance(index, tirx.Ramp):
        return tirx.Ramp(_widened(index.base), _widened(index.stride), index.lanes)
    return index.astype("int64") if lanes_of(index) == 1 else index


def widen_addresses(body: Stmt) -> Stmt:
    """Add up addresses in 64 bits, where LLVM folds a tile's constant offsets into its loads and stores."""

    def address(node: Any) -> list[Expr]:
        return [
            _widened(index) if lanes_of(index) == 1 or isinstance(index, tirx.Ramp) else index for index in node.indices
        ]

    return tvm_ffi.structural_map(
        body,
        [
            (Load, lambda node: tirx.BufferLoad(node.source, address(node))),
            (tirx.BufferStore, lambda node: tirx.BufferStore(node.buffer, node.value, address(node))),
        ],
    )
