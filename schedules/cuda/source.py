"""From a scheduled kernel to CUDA C. The functions that it calls are in cuda_device.h and cuda_matrix.h."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.tirx.buffer import buffer_data_pointer_type

from opkiln.schedules.cuda.grid import DOT4
from opkiln.schedules.dtypes import DType
from opkiln.schedules.exact import wrap_overflows
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import is_call, substituted
from opkiln.schedules.kernel import Kernel, PrimFunc, Stmt
from opkiln.schedules.names import unmarked
from opkiln.schedules.problems import Expr

_DEVICE_KERNEL = 2  # TVM's calling convention


@tirx.transform.prim_func_pass(opt_level=0)
def _hide_names(function: PrimFunc, *_: Any) -> PrimFunc:
    """To bound an index, TVM would write out the names in it, which takes exponential time."""

    def hidden(let: Expr) -> Expr:
        return tirx.call_extern(dtype_of(let), "let", let.var, let.value, let.body)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Let, hidden)))


@tirx.transform.prim_func_pass(opt_level=0)
def _show_names(function: PrimFunc, *_: Any) -> PrimFunc:
    def shown(call: Expr) -> Expr:
        is_let = is_call(call, "call_extern") and call.args[0].value == "let"
        return tirx.Let(*call.args[1:]) if is_let else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, shown)))


# TVM's own pipeline also vectorises, which prints invalid C for most vectors of bytes, and sorts the parameters.
_TO_THREADS = tvm.ir.transform.Sequential(
    [
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        _hide_names,
        s_tir.transform.CompactBufferAllocation(),
        _show_names,
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.StmtSimplify(),
        s_tir.transform.ThreadSync("shared"),
    ]
)
_TO_C = tvm.ir.transform.Sequential(
    [tirx.transform.StmtSimplify(), tirx.transform.LowerIntrin(), tirx.transform.ConvertSSA()]
)


@dataclass(frozen=True)
class KernelText:
    parameters: str  # the pointers, then an int for each run-time size
    body: str  # what stands between the function's braces
    bounds: tuple[int, int]  # threads in a block, and blocks that must fit a multiprocessor
    alignments: tuple[int, ...]  # in bytes, for each pointer; 1 where its element's own is enough
    shared_bytes: int  # that the launch provides
    tir: str = ""


def kernel_source(kernel: Kernel, listing: bool = False) -> KernelText:
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})  # the text is the same for every architecture
    scheduled = kernel.schedule()
    attributes = {"global_symbol": "kernel", "target": target, "calling_conv": _DEVICE_KERNEL}
    named = tvm_ffi.structural_map(unmarked(scheduled.body), (tirx.Let, _opaque))
    function = scheduled.with_attr(attributes).with_body(named)
    function = _TO_THREADS(tvm.IRModule({"kernel": function}))["kernel"]
    function = _with_pointers(function.with_body(_with_instructions(function.body)))
    built = tvm.get_global_func("target.build.cuda")(_TO_C(tvm.IRModule({"kernel": function})), target)
    parameters, _, body = built.inspect_source("cuda").rpartition(" kernel(")[2].partition(") {\n")
    (threads, resident), alignments = (tuple(map(int, scheduled.attrs[key])) for key in ("bounds", "alignments"))
    parameters, arrays = _without_arrays(parameters.split(", "), list(map(str, scheduled.attrs["declarations"])))
    body = "\n".join([*arrays, body.rstrip().removesuffix("}").rstrip()])
    shared_bytes, tir = int(scheduled.attrs["shared_bytes"]), scheduled.script() if listing else ""
    return KernelText(parameters, body, (threads, resident), alignments, shared_bytes, tir)


def _without_arrays(parameters: list[str], declarations: list[str]) -> tuple[str, list[str]]:
    """The real parameters, and the lines that declare the others, each with the type that TVM gave its pointer."""
    count = len(parameters) - len(declarations)
    types = (pointer.partition("*")[0] for pointer in parameters[count:])
    return ", ".join(parameters[:count]), [f"  {each.format(t)}" for each, t in zip(declarations, types, strict=True)]


def _opaque(let: Expr) -> Expr:
    """TVM's analyses fail on some named floats. They leave a call alone, and one without a name prints as brackets."""
    return tirx.Let(let.var, tirx.call_extern(dtype_of(let.value), "", let.value), let.body)


def _with_pointers(function: PrimFunc) -> PrimFunc:
    pointers = {
        p: tirx.Var(f"{p.name}_", buffer_data_pointer_type(p)) for p in function.params if tirx.is_buffer_var(p)
    }
    body = tirx.SeqStmt([*(tirx.DeclBuffer(buffer, data=p) for buffer, p in pointers.items()), function.body])
    return tirx.PrimFunc([pointers.get(p, p) for p in function.params], body, attrs=function.attrs)


def _with_instructions(body: Stmt) -> Stmt:
    rules = [
        (tirx.For, _whole_loop),
        (tirx.BufferStore, _fused),
        (tirx.Cast, _rounded),
        (tirx.FloatImm, _exact),
        (tirx.Select, _branchless),
        ((tirx.Add, tirx.Sub, tirx.Mul, tirx.Div), _wrapped),
    ]
    return wrap_overflows(tvm_ffi.structural_map(body, rules), _unsigned)


def _whole_loop(loop: Stmt) -> Stmt:
    """A vectorised loop becomes one load or store, and a marked one becomes one dp4a."""
    if loop.kind != tirx.ForKind.VECTORIZED and DOT4 not in loop.annotations:
        return loop
    first = substituted(loop.body, {loop.loop_var: tirx.const(0, "int32")})
    if DOT4 in loop.annotations:
        total, product = first.value.a, first.value.b
        words = (tirx.address_of(factor.value) for factor in (product.a, product.b))
        return tirx.BufferStore(first.buffer, tirx.call_extern("int32", "dot4", *words, total), first.indices)
    return tvm_ffi.structural_map(first, (tirx.BufferStore, lambda store: _moved(store, int(loop.extent))))


def _moved(store: Stmt, lanes: int) -> Stmt:
    value, target = store.value, tirx.address_of(tirx.BufferLoad(store.buffer, store.indices))
    if is_call(value, "if_then_else"):
        inside, load, fill = value.args
        call = tirx.call_extern("void", f"copy_if<{lanes}>", target, tirx.address_of(load), inside, fill)
    elif isinstance(value, ir.TensorLoad):
        call = tirx.call_extern("void", f"copy<{lanes}>", target, tirx.address_of(value))
    else:  # a read that is known to be masked
        call = tirx.call_extern("void", f"fill<{lanes}>", target, value)
    return tirx.Evaluate(call)


def _fused(store: Stmt) -> Stmt:
    """nvcc is told never to contract, which keeps quantized bits. So a running sum of products asks for FMA here."""
    value = store.value
    if not (isinstance(value, tirx.Add) and isinstance(value.b, tirx.Mul) and dtype_of(value) == "float32"):
        return store
    if not (isinstance(value.a, ir.TensorLoad) and value.a.source.same_as(store.buffer)):
        return store
    fused = tirx.call_pure_extern("float32", "fmaf", value.b.a, value.b.b, value.a)
    return tirx.BufferStore(store.buffer, fused, store.indices)


def _rounded(cast: Expr) -> Expr:
    if dtype_of(cast) == "int32" and is_call(cast.value, "nearbyint") and dtype_of(cast.value) == "float32":
        return tirx.call_pure_extern("int32", "__float2int_rn", cast.value.args[0])
    return cast


def _branchless(select: Expr) -> Expr:
    return tirx.call_pure_extern(dtype_of(select), "either", select.condition, select.true_value, select.false_value)


def _exact(number: Expr) -> Expr:
    """TVM keeps a double's digits in a float32 constant, and nvcc warns that it has to round them."""
    return tirx.const(float(np.float32(number.value)), "float32") if dtype_of(number) == "float32" else number


def _unsigned(node: Expr) -> Expr:
    """Only unsigned integers wrap in C. A call hides them from TVM, whose simplifier assumes that none does."""
    name = {tirx.Add: "wrapping_add", tirx.Sub: "wrapping_sub", tirx.Mul: "wrapping_mul"}[type(node)]
    return tirx.call_pure_extern(dtype_of(node), name, node.a, node.b)


def _wrapped(node: Expr) -> Expr:
    """C computes narrow integers as int, so their overflow must be spelled out."""
    if not ((dtype := DType.of(node)).is_integer and dtype.bits < 32):
        return node
    return tirx.Cast(dtype, type(node)(tirx.Cast("int32", node.a), tirx.Cast("int32", node.b)))
