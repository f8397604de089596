"""How a CPU's and a GPU's kernels become objects, and the code that calls them in a program for tuning."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.cuda import cuda_header, nvcc_for, with_verdict
from opkiln.codegen.emit.cuda_launcher import HEADER_NAME
from opkiln.codegen.emit.cuda_trials import kernel_file, trial_launcher
from opkiln.codegen.emit.driver import Driver
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.program import Function
from opkiln.codegen.settings import Settings
from opkiln.schedules.cpu import native
from opkiln.schedules.cuda import GpuFamily
from opkiln.schedules.cuda.source import KernelText, kernel_source
from opkiln.schedules.kernel import Kernel
from opkiln.targets.cuda import Nvcc
from opkiln.targets.machines import Cpu, Gpu, Machine
from opkiln.targets.runners import Timers
from opkiln.targets.toolchain import Toolchain

NAME = "trial"


@dataclass(frozen=True)
class KernelObject:
    symbol: str
    path: Path
    text: Any  # what else its backend's `compile` gave


ObjectOf = Callable[[Kernel], KernelObject]
Code = tuple[list[Path], Timers | None]


@dataclass(frozen=True)
class CpuBackend:
    machine: Cpu
    toolchain: Toolchain
    slowness = 1  # of the compiler

    def parts(self, kernel: Kernel) -> list[Kernel]:
        """What is compiled to run it."""
        return [kernel]

    def compile(self, kernel: Kernel, symbol: str) -> tuple[bytes, Any]:
        return native.compile_kernel(kernel, symbol).object, None

    def fitted(self, function: Function) -> Function:
        return function

    def code(self, manifest: Manifest, functions: Sequence[Function], of: ObjectOf, profile: bool, work: Path) -> Code:
        objects = {call.kernel: of(call.kernel) for function in functions for call in function.calls_and_rivals}
        symbols = {kernel: each.symbol for kernel, each in objects.items()}
        driver = Driver(manifest, {self.machine: functions}, symbols, profile)
        timers = Timers(driver.timer_symbol, len(driver.timers)) if driver.timer_symbol else None
        # Timers lie right around the kernels, so optimising the driver would only cost time. Rivals also race without.
        flags = ["-O1"] if any(function.has_rivals for function in functions) else ["-O0"] if timers else []
        return [*driver.compile(self.toolchain, work, flags), *(each.path for each in objects.values())], timers


@dataclass(frozen=True)
class GpuBackend:
    machine: Gpu
    toolchain: Toolchain
    nvcc: Nvcc
    slowness = 5

    def parts(self, kernel: Kernel) -> list[Kernel]:
        return _with_twins(kernel)

    def compile(self, kernel: Kernel, symbol: str) -> tuple[bytes, Any]:
        text = kernel_source(kernel)
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            (source := Path(folder, f"{symbol}.cu")).write_text(kernel_file(NAME, symbol, text), encoding="utf-8")
            return self.nvcc.compile(source).read_bytes(), text

    def fitted(self, function: Function) -> Function:
        return with_verdict(function)

    def code(self, manifest: Manifest, functions: Sequence[Function], of: ObjectOf, profile: bool, work: Path) -> Code:
        paths: dict[Path, None] = {}

        def compiled(kernel: Kernel) -> tuple[str, KernelText]:
            paths[(own := of(kernel)).path] = None
            return own.symbol, own.text

        pool, array = ConstantPool(NAME), f"{NAME}_nanoseconds" if profile else None
        text, count = trial_launcher(manifest, functions, pool, compiled, array)
        (work / HEADER_NAME).write_text(cuda_header(manifest, self.machine), encoding="ascii")
        (source := work / "launcher.cu").write_text(text, encoding="utf-8")
        code = [self.nvcc.compile(source), pool.compile(self.toolchain, work), *paths]
        return code, Timers(array, count) if array else None


@cache
def _with_twins(kernel: Kernel) -> list[Kernel]:
    """Those among which the open sizes choose. A launcher asks for any other that it needs."""
    twins = []
    for knobs, limits in cast(GpuFamily, kernel.family()).choices(kernel.workload, kernel.knobs):
        twins.append(replace(kernel, knobs=knobs))
        if all(limit.always_holds for limit in limits):
            break
    return twins


def backend_of(machine: Machine, toolchain: Toolchain, settings: Settings) -> CpuBackend | GpuBackend:
    if isinstance(machine, Gpu):
        return GpuBackend(machine, toolchain, nvcc_for(machine, toolchain, settings))
    return CpuBackend(machine, toolchain)
