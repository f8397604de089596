"""Keeps named values from making TVM take exponential time.

TVM's analysis writes a `Let` out at each of its uses unless the value reads memory. So each value is marked as if it
did, and once loops are vectorised it gets a variable in memory, which LLVM moves back into a register.
"""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import lanes_of, nodes_of, sequence
from opkiln.schedules.problems import Expr

_OPAQUE = "opkiln.opaque"
tvm.ir.register_op_attr(_OPAQUE, "TCallEffectKind", tirx.CallEffectKind.ReadState.value)
tvm.ir.register_op_attr(_OPAQUE, "TVectorizable", True)
tvm.ir.register_op_attr(_OPAQUE, "TScriptPrinterName", "opaque")


def with_opaque_names(expression: Expr) -> Expr:
    def mark(let: Expr) -> Expr:
        return tirx.Let(let.var, tirx.call_intrin(dtype_of(let.value), _OPAQUE, let.value), let.body)

    return tvm_ffi.structural_map(expression, (tirx.Let, mark))


def tensor_function(arguments: list[Any]) -> Any:
    """`te.create_prim_func`, less its notes of reads at named indices, whose names it lets out of their scope."""

    def with_scoped_reads(block: Any) -> Any:
        names = {let.var for let in nodes_of(block.body, tirx.Let)}
        reads = [read for read in block.reads if names.isdisjoint(nodes_of(read.region, tirx.Var))]
        if len(reads) == len(block.reads):
            return block
        return s_tir.SBlock(block.iter_vars, reads, block.writes, block.name_hint, block.body, block.init)

    function = te.create_prim_func(arguments)
    return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, with_scoped_reads)))


def unmarked(body: Any) -> Any:
    return tvm_ffi.structural_map(body, (tvm.ir.Call, lambda call: call.args[0] if call.op.name == _OPAQUE else call))


def _assignments(store: Any, fixed: dict[Expr, Expr], slot: Expr, slots: int) -> tuple[list[Any], list[Any]]:
    """A store as statements, and the arrays in whose `slot` they keep its names. `fixed` replaces variables."""
    arrays, statements, known = [], [], dict(fixed)

    def visit(expression: Expr) -> Expr:
        callbacks = [(tirx.Let, assign), (tirx.Var, lambda variable: known.get(variable, variable))]
        return tvm_ffi.structural_map(expression, callbacks, order="pre")

    def kept(value: Expr, name: str) -> Expr:
        arrays.append(tirx.decl_buffer((slots,), dtype_of(value), name, scope="local"))
        statements.append(tirx.BufferStore(arrays[-1], value, [slot]))
        return tirx.BufferLoad(arrays[-1], [slot])

    def assign(let: Expr) -> Expr:
        while isinstance(let, tirx.Let):
            if let.var not in known:
                known[let.var] = kept(visit(let.value), let.var.name)
            let = let.body
        return visit(let)

    value = visit(store.value)
    statements.append(tirx.BufferStore(store.buffer, value, [visit(index) for index in store.indices]))
    return [tirx.AllocBuffer(array) for array in arrays], statements


def _widest_name(store: Any) -> int:
    """In bytes, or 0 if the store names nothing."""
    return max((DType.of(let.value).bytes * lanes_of(let.value) for let in nodes_of(store.value, tirx.Let)), default=0)


def _unrolled(variable: Expr, count: int, body: Any) -> Any:
    return tirx.For(variable, tirx.const(0, "int32"), tirx.const(count, "int32"), tirx.ForKind.UNROLLED, body)


def _side_by_side(store: Any, loops: list[Any], together: int) -> Any:
    """Take each step for a few of the unrolled vectors before the next step, so that their latencies overlap."""
    extents = [int(loop.extent) for loop in loops]
    total, parts = math.prod(extents), []
    for start, groups, size in ((0, total // together, together), (total - total % together, 1, total % together)):
        if groups and size:
            group, slot = tirx.Var("group", "int32"), tirx.Var("slot", "int32")
            index = unravel(start + group * size + slot, extents)
            fixed = {loop.loop_var: i for loop, i in zip(loops, index, strict=True)}
            arrays, statements = _assignments(store, fixed, slot, size)
            parts.append(
                _unrolled(group, groups, tirx.SeqStmt([*arrays, *(_unrolled(slot, size, s) for s in statements)]))
            )
    return sequence(parts)


def _names_an_earlier_pass(store: Any, loops: list[Any]) -> bool:
    """Whether several passes update one place, such as a running maximum, and a name holds what it was before."""
    placing = {variable for index in store.indices for variable in nodes_of(index, tirx.Var)}
    loads = (load for let in nodes_of(store.value, tirx.Let) for load in nodes_of(let.value, tvm.ir.TensorLoad))
    repeats = any(int(loop.extent) > 1 and loop.loop_var not in placing for loop in loops)
    return repeats and any(load.source.same_as(store.buffer) for load in loads)


def names_to_variables(body: Any, bytes_in_flight: int) -> Any:
    """Compute the values that a store names before the store. They must be safe to compute unconditionally."""

    def hoist(statement: Any) -> Any:
        loops, store = [], statement
        while isinstance(store, tirx.For) and store.kind == tirx.ForKind.UNROLLED:
            loops.append(store)
            store = store.body
        if not (isinstance(store, tirx.BufferStore) and (widest := _widest_name(store))):
            return statement
        together = 1 if _names_an_earlier_pass(store, loops) else max(1, bytes_in_flight // widest)
        return _side_by_side(store, loops, together)

    return tvm_ffi.structural_map(body, ((tirx.For, tirx.BufferStore), hoist), order="pre")
