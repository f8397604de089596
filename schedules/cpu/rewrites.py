"""Rewrites of lowered TIR that every CPU needs. They ask its `Instructions` for what only it knows."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.dot import DEPTH_MARK, DOT_MARK, Dot, StepOperands
from opkiln.schedules.cpu.instructions import Instructions
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import (
    constant_of,
    is_call,
    lanes_of,
    load_at,
    nodes_of,
    rounded_float,
    sequence,
    shuffle,
    substituted,
    with_llvm,
)
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div

Load = tvm.ir.TensorLoad
_LONGEST_SHUFFLED_STRIDE = 4


def use_dot(body: Stmt, dot: Dot) -> Stmt:
    """Replace each marked step, loops over (row, vector, lane, depth) around one multiply-add, by instructions."""

    steps: list[StepOperands] = []

    def replace(outermost: Stmt) -> Stmt:
        if outermost.annotations.get(DEPTH_MARK) == dot.word:
            return sequence([*dot.beforehand(steps[-1]), outermost, *dot.afterwards(steps[-1])])
        if outermost.annotations.get(DOT_MARK) != dot.word:
            return outermost
        loops, update = [], outermost
        while isinstance(update, tirx.For):
            loops.append(update)
            update = update.body
        sums, x, w = nodes_of(update.value, Load)
        rows, vectors, lanes, _ = (int(loop.extent) for loop in loops)

        def at(load: Expr, row: int, column: int, within: int) -> Expr:
            values = (row, *divmod(column, lanes), within)
            fixed = {loop.loop_var: tirx.const(value, "int32") for loop, value in zip(loops, values, strict=True)}
            return substituted(load, fixed)

        step = StepOperands(
            rows,
            vectors * lanes,
            lambda row, column: at(sums, row, column, 0),
            lambda row, within: at(x, row, 0, within),
            lambda column, within: at(w, 0, column, within),
        )
        steps.append(step)
        return sequence(dot.instructions(step))

    body = tvm_ffi.structural_map(body, (tirx.For, replace))
    return with_llvm(dot.definitions, body)


def with_scalar_quotients(tile: Stmt) -> Stmt:
    """Take the lane out of `(vector * lanes + lane) // width` and of its remainder, or TVM gathers at such indices."""

    def in_loop(loop: Stmt) -> Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        lane, lanes = loop.loop_var, int(loop.extent)

        def divided(node: Expr) -> Expr:
            total, divisor = node.a, constant_of(node.b)
            if not (isinstance(total, tirx.Add) and total.b.same_as(lane) and isinstance(total.a, tirx.Mul)):
                return node
            if constant_of(total.a.b) != lanes or not divisor or divisor % lanes:
                return node
            return total.a // node.b if isinstance(node, tirx.FloorDiv) else total.a % node.b + lane

        return tvm_ffi.structural_map(loop, ((tirx.FloorDiv, tirx.FloorMod), divided))

    return tvm_ffi.structural_map(tile, (tirx.For, in_loop))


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


def keep_nan(body: Stmt, instructions: Instructions) -> Stmt:
    """A float maximum or minimum is NaN if either operand is. Clamps are choices, and stay one instruction."""
    return tvm_ffi.structural_map(
        body, ((tirx.Max, tirx.Min), lambda node: instructions.extreme(node) if DType.of(node).is_float else node)
    )


def _table_lookup(load: Expr, instructions: Instructions) -> Expr:
    """A load of many bytes at indices that are bytes, as shuffles where the machine has them."""
    index = load.indices[0]
    by_byte = isinstance(index, tirx.Cast) and DType.of(index.value) == DType.uint8
    if not (by_byte and DType.of(load).is_byte and lanes_of(load) >= 16):
        return load
    rows = [load_at(load.source, start, 16) for start in range(0, 256, 16)]
    found = instructions.looked_up(rows, index.value)
    return load if found is None else tirx.reinterpret(dtype_of(load), found)


def _repeated_load(load: Expr) -> Expr | None:
    """A load at `start + lane % period`, as a short one that is repeated."""
    start, index = 0, load.indices[0]
    if isinstance(index, tirx.Add) and isinstance(index.a, tirx.Broadcast):
        start, index = index.a.value, index.b
    if not (isinstance(index, tirx.FloorMod) and isinstance(index.a, tirx.Ramp) and (period := constant_of(index.b))):
        return None
    if (constant_of(index.a.base), constant_of(index.a.stride)) != (0, 1) or not 1 < period <= lanes_of(load):
        return None
    return shuffle([load_at(load.source, start, int(period))], [lane % int(period) for lane in range(lanes_of(load))])


def use_vector_instructions(body: Stmt, instructions: Instructions) -> Stmt:
    machine, registers = instructions.machine, {allocation.buffer for allocation in nodes_of(body, tirx.AllocBuffer)}

    def cast(node: Expr) -> Expr:
        return node if (value := rounded_float(node)) is None else instructions.rounded(value)

    def load(node: Expr) -> Expr:
        index, lanes = node.indices[0], lanes_of(node)
        if not isinstance(index, tirx.Ramp):
            repeated = _repeated_load(node)
            return _table_lookup(node, instructions) if repeated is None else repeated
        stride = int(index.stride) if isinstance(index.stride, tirx.IntImm) else 0
        if node.source in registers and stride == 1 and lanes > machine.lanes and DType.of(node).bits == 32:
            # Read sums as they were written, or LLVM keeps them in memory.
            parts = ((start, min(machine.lanes, lanes - start)) for start in range(0, lanes, machine.lanes))
            return shuffle([load_at(node.source, index.base + start, count) for start, count in parts], range(lanes))
        if 1 < stride <= _LONGEST_SHUFFLED_STRIDE and DType.of(node) != DType.bool_:
            # The last load ends on the last element that is wanted, so nothing past it is read.
            reach = (lanes - 1) * stride + 1
            starts = [min(part * lanes, reach - lanes) for part in range(ceil_div(reach, lanes))]
            wanted = [lane * stride for lane in range(lanes)]
            picks = [at // lanes * lanes + at - starts[at // lanes] for at in wanted]
            return shuffle([load_at(node.source, index.base + s, lanes) for s in starts], picks)
        return node

    body = tvm_ffi.structural_map(instructions.rewrite_first(body), [(tirx.Cast, cast), (Load, load)])
    return instructions.rewrite_last(body)


def _widened(index: Expr) -> Expr:
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_widened(index.a), _widened(index.b))
    if isinstance(index, tirx.Ramp):
        return tirx.Ramp(_widened(index.base), _widened(index.stride), index.lanes)
    return index.astype("int64") if lanes_of(index) == 1 else index


def widen_addresses(body: Stmt) -> Stmt:
    """Add up addresses in 64 bits, where LLVM folds a tile's constant offsets into its loads and stores."""

    def address(node: Any) -> list[Expr]:
        return [_widened(i) if lanes_of(i) == 1 or isinstance(i, tirx.Ramp) else i for i in node.indices]

    return tvm_ffi.structural_map(
        body,
        [
            (Load, lambda node: tirx.BufferLoad(node.source, address(node))),
            (tirx.BufferStore, lambda node: tirx.BufferStore(node.buffer, node.value, address(node))),
        ],
    )
