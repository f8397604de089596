"""Keeps named values from making TVM take exponential time.

TVM's analysis writes a `Let` out at each of its uses unless the value reads memory. So each value is marked as if it
did, and once loops are vectorised it gets a variable in memory, which LLVM moves back into a register.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.problems import Expr, dtype_of

_OPAQUE = "opkiln.opaque"
tvm.ir.register_op_attr(_OPAQUE, "TCallEffectKind", tirx.CallEffectKind.ReadState.value)
tvm.ir.register_op_attr(_OPAQUE, "TVectorizable", True)


def with_opaque_names(expression: Expr) -> Expr:
    def mark(let: Expr) -> Expr:
        return tirx.Let(let.var, tirx.call_intrin(dtype_of(let.value), _OPAQUE, let.value), let.body)

    return tvm_ffi.structural_map(expression, (tirx.Let, mark))


def unmarked(body: Any) -> Any:
    return tvm_ffi.structural_map(body, (tvm.ir.Call, lambda call: call.args[0] if call.op.name == _OPAQUE else call))


def names_to_variables(body: Any) -> Any:
    """Compute the values that a store names before the store. They must be safe to compute unconditionally."""

    def hoist(store: Any) -> Any:
        statements: list[Any] = []
        loads: dict[Expr, Expr] = {}

        def visit(expression: Expr) -> Expr:
            callbacks = [(tirx.Let, assign), (tirx.Var, lambda variable: loads.get(variable, variable))]
            return tvm_ffi.structural_map(expression, callbacks, order="pre")

        def assign(let: Expr) -> Expr:
            while isinstance(let, tirx.Let):
                if let.var not in loads:
                    value, variable = (
                        visit(let.value),
                        tirx.decl_buffer((1,), dtype_of(let.value), let.var.name, scope="local"),
                    )
                    statements.extend([tirx.AllocBuffer(variable), tirx.BufferStore(variable, value, [0])])
                    loads[let.var] = tirx.BufferLoad(variable, [0])
                let = let.body
            return visit(let)

        result = tirx.BufferStore(store.buffer, visit(store.value), store.indices)
        return tirx.SeqStmt([*statements, result]) if statements else store

    return tvm_ffi.structural_map(body, (tirx.BufferStore, hoist))
