"""The launcher of a program for tuning and profiles. Its kernels are compiled apart, for programs to share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.cuda_kernels import Choice, KernelSet
from opkiln.codegen.emit.cuda_launcher import CudaWriter, device_file, launcher_text
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.emit.text import braced, c_file
from opkiln.codegen.program import Call, Function, Pointer
from opkiln.schedules.cuda.source import KernelText
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.sizes import is_open

Compiled = Callable[[Kernel], tuple[str, KernelText]]  # a kernel's symbol and text

_HOOKS = "int harness_is_timing(void);\nint harness_next_pass(size_t timer, int pass);"


def kernel_file(module: str, symbol: str, text: KernelText) -> str:
    definition = [f"__global__ void __launch_bounds__{text.bounds} {symbol}({text.parameters}) {{", text.body, "}"]
    return device_file(module, [definition], ["#include <stdint.h>"], [])


def trial_launcher(
    manifest: Manifest, functions: Sequence[Function], pool: ConstantPool, compiled: Compiled, timers: str | None
) -> tuple[str, int]:
    """The text, and the length of the array of nanoseconds that it defines if `timers` names one."""
    timed: list[Call] = []
    writer = partial(_TrialWriter, timed if timers else None)
    text = launcher_text(manifest, functions, pool, _LinkedKernels(compiled), writer)
    has_choices = any(function.has_rivals for function in functions)
    choices = c_file("choices.h") if has_choices else "#define TIMERS_RUN 1\n"
    array = f"int64_t {timers}[{max(len(timed), 1)}];\n" if timers else ""
    opening = f'#include <stddef.h>\n#include <stdint.h>\n\nextern "C" {{\n{choices}{_HOOKS}\n{array}}}\n'
    return f"{opening}\n{text}", len(timed)


class _LinkedKernels(KernelSet):
    def __init__(self, compiled: Compiled) -> None:
        super().__init__(lambda kernel: compiled(kernel)[1])
        self._compiled = compiled

    def loads(self) -> list[str]:
        """A program holds many more kernels than a job runs."""
        return []

    def _may_be_unaligned(self, pointer: Pointer) -> bool:
        """The harness aligns every buffer."""
        return is_open(pointer.offset)

    def _symbol(self, kernel: Kernel, gated: bool) -> str:
        symbol, text = self._compiled(kernel)
        if symbol not in self.shared_bytes:
            self.shared_bytes[symbol] = text.shared_bytes
            self.definitions.append([f"__global__ void {symbol}({text.parameters});"])
        return symbol


class _TrialWriter(CudaWriter):
    """No kernel is gated, as the inputs are valid."""

    def __init__(self, timed: list[Call] | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._timed = timed

    def _level(self) -> list[str]:
        """A timer must see its kernel alone."""
        return [
            *super()._level(),
            *["level.forks &= !(TIMERS_RUN && harness_is_timing());"] * (self._timed is not None),
        ]

    def _call(self, name: str, call: Call) -> list[str]:
        lines = self._launches(call, gated=False)
        if self._timed is None:
            return lines
        self._timed += [] if call.option else [call]
        goes_on = f"TIMERS_RUN ? harness_next_pass({len(self._timed) - 1}, turn) : turn == 0"
        return braced(f"for (int turn = 0; {goes_on}; turn++)", lines)

    def _launch(self, choice: Choice, arguments: str) -> str:
        loading = f"static const int32_t loaded = load({choice.symbol}, {choice.shared_bytes}); TRY(loaded);"
        return f"{{ {loading} {super()._launch(choice, arguments)} }}"
