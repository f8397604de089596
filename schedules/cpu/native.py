"""From a CPU kernel to an object file whose one function takes plain pointers and needs no runtime."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from opkiln.schedules.cpu.float16 import narrow_through_float32
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.linkage import linkable
from opkiln.schedules.cpu.rewrites import (
    keep_nan,
    skip_empty_terms,
    use_vector_instructions,
    vectorizable_calls,
    widen_addresses,
)
from opkiln.schedules.exact import in_wider_integers, wrap_overflows
from opkiln.schedules.kernel import Kernel, PrimFunc
from opkiln.schedules.names import names_to_variables, unmarked
from opkiln.targets.llvm import llvm_target
from opkiln.targets.machines import Cpu

_VECTORS_IN_FLIGHT = 4  # of an epilogue: about a float operation's latency, and few enough to stay in registers


@dataclass(frozen=True)
class Compiled:
    object: bytes
    tir: str = ""
    assembly: str = ""


def _apply(function: PrimFunc, *passes: Any) -> PrimFunc:
    return tvm.ir.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def _lowered(function: PrimFunc, kernel: Kernel, machine: Cpu) -> PrimFunc:
    """Loops are unrolled last, so that TVM simplifies each statement once and LLVM does the rest."""
    function = _apply(function, tirx.transform.FlattenBuffer())
    body = vectorizable_calls(skip_empty_terms(function.body))
    body = kernel.family().use_instructions(kernel.workload, machine, body)
    function = _apply(function.with_body(body), tirx.transform.VectorizeLoop())
    instructions = instructions_of(machine)
    body = narrow_through_float32(unmarked(function.body))
    body = use_vector_instructions(keep_nan(body, instructions), instructions)
    body = wrap_overflows(body, in_wider_integers)
    if machine.architecture.address_bits == 64:
        body = widen_addresses(body)
    function = function.with_body(names_to_variables(body, _VECTORS_IN_FLIGHT * machine.vector_bytes))
    function = _apply(function, tirx.transform.LowerIntrin(), tirx.transform.UnrollLoop(), tirx.transform.ConvertSSA())
    return function.with_body(instructions.rewrite_unrolled(function.body))


def compile_kernel(kernel: Kernel, symbol: str, listings: bool = False) -> Compiled:
    """`void symbol(pointers..., scalars..., int64_t begin, int64_t end)`."""
    machine = kernel.machine
    assert isinstance(machine, Cpu)
    target, scheduled = tvm.target.Target({**llvm_target(machine), "opt-level": 2}), kernel.schedule()
    attributes = {"global_symbol": symbol, "target": target, "tirx.noalias": True}
    function = _lowered(scheduled.with_attr(attributes), kernel, machine)
    built = tvm.get_global_func("target.build.llvm")(tvm.IRModule({symbol: function}), target)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ll")).write_bytes(linkable(built.inspect_source("ll"), machine).encode())
        built = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(source), "ll")
        built.write_to_file(str(path := Path(folder, "kernel.o")))
        code = path.read_bytes()
    return Compiled(code, scheduled.script(), built.inspect_source("asm")) if listings else Compiled(code)
