"""Compile and link a CPU module's header and libraries."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.driver import CpuVariants, driver_stack_bytes, driver_text
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.interface import Interface
from opkiln.codegen.emit.manifest import Timer
from opkiln.codegen.emit.stack import deepest_frame
from opkiln.codegen.emit.steps import ModuleParts
from opkiln.codegen.emit.text import c_file
from opkiln.codegen.kernels import compile_kernels
from opkiln.codegen.settings import Settings
from opkiln.targets.toolchain import Toolchain

if TYPE_CHECKING:
    from opkiln.schedules.cpu.native import Compiled

_TIMERS_NOTE = (
    "/* Each kernel call adds its time here, summed over threads. The manifest's timers name the elements. */"
)


def write_cpu_libraries(
    interface: Interface, variants: CpuVariants, toolchain: Toolchain, settings: Settings, work: Path, folder: Path
) -> tuple[Timer, ...] | None:
    """Write all of the module but its manifest into `folder`, and what comes between into `work`."""
    name = interface.name
    calls = (call for functions in variants.values() for function in functions for call in function.calls)
    kernels = dict.fromkeys(call.kernel for call in calls)
    symbols = {kernel: f"{name}_kernel{number}" for number, kernel in enumerate(kernels)}
    compiled = compile_kernels(symbols, settings)
    # Each object has weak copies of TVM's float16 helpers, in its own variant's instructions. The linker keeps the
    # first, so the least variant leads.
    least_first = sorted(kernels, key=lambda kernel: -list(variants).index(kernel.machine))
    kernel_objects = _write_objects([compiled[kernel] for kernel in least_first], work)

    timer_symbol = f"{name}_nanoseconds" if settings.profile else None
    parts = ModuleParts(symbols, ConstantPool(name), timer_symbol)
    driver = driver_text(interface, variants, parts)
    settings.dump(f"{name}.c", driver)
    stack_bytes = driver_stack_bytes(variants)
    stack_bytes += deepest_frame(toolchain.disassemble(kernel_objects), toolchain.target.architecture)
    timers = [_TIMERS_NOTE, f"extern int64_t {timer_symbol}[];"] if timer_symbol else []
    for place in (work, folder):
        (place / f"{name}.h").write_text(header_text(interface, stack_bytes, timers), encoding="ascii")
    (work / "driver.c").write_text(driver, encoding="utf-8")

    settings.progress("Linking", 0, 1)
    objects = [
        toolchain.compile(work / "driver.c", work / "driver.o"),
        toolchain.compile(parts.constants.write(work), work / "constants.o"),
        *kernel_objects,
    ]
    # As one object, the library can keep every symbol but its interface to itself, and pays for one object's tables.
    combined = toolchain.combine(objects, work / f"lib{name}.o", [*interface.exported, *filter(None, [timer_symbol])])
    toolchain.archive([combined], folder / f"lib{name}.a")
    toolchain.link_shared([combined], folder / f"lib{name}.so", ["-Wl,-z,now"])  # lazy binding takes stack
    write_pool(folder)
    return tuple(parts.timers) if settings.profile else None


def write_pool(folder: Path) -> Path:
    """Write the optional thread pool and its header, and return the source's path."""
    for name in ("opkiln_pool.h", "opkiln_pool.c"):
        (folder / name).write_text(c_file(name), encoding="ascii")
    return folder / "opkiln_pool.c"


def _write_objects(compiled: Sequence["Compiled"], work: Path) -> list[Path]:
    paths = [work / f"kernel{number}.o" for number in range(len(compiled))]
    for path, kernel in zip(paths, compiled, strict=True):
        path.write_bytes(kernel.object)
    return paths
