"""The C file of a CPU library: it checks the arguments, picks a variant and calls the kernels."""

from collections.abc import Mapping, Sequence

from opkiln.codegen.emit.dispatch import dispatch_lines
from opkiln.codegen.emit.interface import Entry, Interface
from opkiln.codegen.emit.status import Status
from opkiln.codegen.emit.steps import FunctionWriter, ModuleParts
from opkiln.codegen.emit.text import braced, c_file, paragraphs
from opkiln.codegen.program import Function, Pointer
from opkiln.targets.machines import Cpu

CpuVariants = Mapping[Cpu, Sequence[Function]]

_FIXED_STACK_BYTES = 4096  # the driver's few nested frames, and the leaf functions of libc and libm that it calls
_STACK_BYTES_PER_VALUE = 32  # an argument is passed on, stored in the frame, and may be spilled


def driver_text(interface: Interface, variants: CpuVariants, parts: ModuleParts) -> str:
    """Also fills the constants and timers of `parts`."""
    definitions = []
    for number, entry in enumerate(interface.entries):
        labels = [f"function{number}_variant{index}" for index in range(len(variants))]
        for label, (machine, functions) in zip(labels, variants.items(), strict=True):
            definitions.append([f"/* {entry.symbol} on {machine.name} */"])
            definitions.append(FunctionWriter(parts, entry, functions[number], label, machine.name).lines())
        definitions += [entry.workspace_function(), _entry_point(entry, labels)]
    timing = [c_file("timer.c").rstrip(), "", f"int64_t {parts.timer_symbol}[{max(len(parts.timers), 1)}];"]
    lines = paragraphs(
        [f"/* The driver of {interface.name}. It is compiled for the baseline processor, without FMA contraction. */"],
        ["#define _POSIX_C_SOURCE 200809L"],
        [f'#include "{interface.name}.h"'],
        ["#include <float.h>", "#include <math.h>", "#include <string.h>"],
        dispatch_lines(list(variants)),
        [f"int32_t {interface.supported_symbol}(void) {{ return variant() >= 0; }}"],
        [c_file("share.c").rstrip()] if parts.uses_threads else [],
        timing if parts.timer_symbol else [],
        [parts.constants.declaration, *_kernel_declarations(variants, parts)],
        *definitions,
    )
    return "\n".join(lines) + "\n"


def driver_stack_bytes(variants: CpuVariants) -> int:
    """A bound on what the driver adds to a kernel's stack."""

    def values(function: Function) -> int:
        widest = max((len(call.arguments) for call in function.calls), default=0)
        return len(function.inputs) + len(function.outputs) + len(function.dims) + widest

    most = max(values(function) for functions in variants.values() for function in functions)
    return _FIXED_STACK_BYTES + _STACK_BYTES_PER_VALUE * most


def _kernel_declarations(variants: CpuVariants, parts: ModuleParts) -> list[str]:
    declarations = {}
    for call in (call for functions in variants.values() for function in functions for call in function.calls):
        types = ["const void *" if isinstance(argument, Pointer) else "int32_t" for argument in call.arguments]
        symbol = parts.kernels[call.kernel]
        declarations[symbol] = f"KERNEL {symbol}({', '.join([*types, 'int64_t begin', 'int64_t end'])});"
    return ['#define KERNEL __attribute__((visibility("hidden"))) void', *declarations.values()]


def _entry_point(entry: Entry, labels: Sequence[str]) -> list[str]:
    arguments = ", ".join([*entry.tensor_variables, *entry.dim_variables, "workspace", "context"])
    cases = [f"case {index}: return {label}({arguments});" for index, label in enumerate(labels)]
    switch = braced("switch (variant())", [*cases, f"default: return {Status.UNSUPPORTED_MACHINE.c_name};"])
    return braced(entry.definition(entry.symbol), [*entry.argument_checks(), *switch])
