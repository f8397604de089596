"""Compile and link a CPU module's header and libraries."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opkiln.codegen.emit import weights
from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.driver import CpuVariants, Driver
from opkiln.codegen.emit.footprint import check_ram, measured_footprint
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.emit.pool import pool_library, write_pool
from opkiln.codegen.emit.stack import deepest_frame
from opkiln.codegen.emit.text import paragraphs
from opkiln.codegen.emit.web import write_web_module
from opkiln.codegen.kernels import compile_kernels
from opkiln.codegen.settings import Settings
from opkiln.codegen.variants import poorest_kernel
from opkiln.errors import InvalidArgument
from opkiln.schedules.kernel import Kernel
from opkiln.targets.host import HOST_SYSTEMS
from opkiln.targets.toolchain import Toolchain

MOST_EMBEDDED_BYTES = 2**31 - 2**27  # code reaches 2 GiB far, and the rest of a program needs room too

_TIMERS_NOTE = (
    "/* Each kernel call adds its time here, summed over threads. The manifest's timers name the elements. */"
)


def write_cpu_libraries(
    variants: CpuVariants, toolchain: Toolchain, settings: Settings, work: Path, folder: Path
) -> Manifest:
    """Write all of the module but its manifest into `folder`, and what comes between into `work`."""
    name, system = settings.name, toolchain.system
    manifest = Manifest.of(name, settings.target.name, toolchain.triple, variants, system.name)
    kernels = _KernelObjects(variants, toolchain, settings, work)
    # An archive with a richer variant would keep the whole program that links it from loading on some engines.
    is_for_web = toolchain.target.architecture.runs_in_javascript
    archived = dict([*variants.items()][-1:]) if is_for_web else variants
    if external := _external_pool(variants, settings):
        manifest = replace(manifest, weights_bytes=weights.file_bytes(external))
        weights.write_weights(external, folder / manifest.weights_name)
    driver = Driver(manifest, archived, kernels.symbols, settings.profile, external)
    settings.dump(f"{name}.c", driver.text)
    stack_bytes = driver.stack_bytes + kernels.deepest_frame(driver.used_kernels)
    _write_header(manifest, stack_bytes, driver.timer_symbol, folder)

    settings.progress("Linking", 0, 1)
    objects = [*driver.compile(toolchain, work), *kernels.objects(driver.used_kernels)]
    exported = _exported(manifest, driver.timer_symbol)
    # As one object, the library can keep every symbol but its interface to itself, and pays for one object's tables.
    combined = toolchain.combine(objects, work / f"lib{name}.o", exported)
    toolchain.archive(combined, folder / manifest.archive_name)
    if is_for_web and settings.library != "static":
        write_web_module(manifest, variants, kernels.symbols, kernels.paths, toolchain, stack_bytes, work, folder)
    elif system.shared_library and settings.library != "static":
        _link_shared(manifest, combined, exported, driver.timer_symbol, toolchain, work, folder)
        if driver.uses_threads and system in HOST_SYSTEMS.values():
            (folder / manifest.pool_name).write_bytes(pool_library(toolchain))
    if system.is_freestanding:
        footprint = measured_footprint(combined, manifest.functions, driver.functions, stack_bytes)
        check_ram(footprint, settings.ram_bytes or footprint.ram_bytes)
        return replace(manifest, uses_threads=False, footprint=footprint)
    write_pool(folder)
    return replace(
        manifest, uses_threads=driver.uses_threads, timers=tuple(driver.timers) if settings.profile else None
    )


class _KernelObjects:
    """Each kernel's symbol and object file. Those that several variants have alike are compiled once."""

    def __init__(self, variants: CpuVariants, toolchain: Toolchain, settings: Settings, work: Path) -> None:
        calls = (call for functions in variants.values() for function in functions for call in function.calls)
        code_of = {kernel: poorest_kernel(kernel, variants) for kernel in dict.fromkeys(call.kernel for call in calls)}
        names = {code: f"kernel{number}" for number, code in enumerate(dict.fromkeys(code_of.values()))}
        symbols = {code: f"{settings.name}_{name}" for code, name in names.items()}
        self._toolchain = toolchain
        self._compiled = compile_kernels(symbols, settings, listings=not toolchain.has_binutils)
        for name, compiled in zip(names.values(), self._compiled.values(), strict=True):
            (work / f"{name}.o").write_bytes(compiled.object)
        self.symbols = {kernel: symbols[code] for kernel, code in code_of.items()}
        self.paths = {kernel: work / f"{names[code]}.o" for kernel, code in code_of.items()}

    def objects(self, kernels: Sequence[Kernel]) -> list[Path]:
        return [*dict.fromkeys(self.paths[kernel] for kernel in kernels)]

    def deepest_frame(self, kernels: Sequence[Kernel]) -> int:
        """A bound on their stack."""
        if self._toolchain.has_binutils:
            listing = self._toolchain.disassemble(self.objects(kernels))
        else:
            listing = "\n".join(each.assembly for each in self._compiled.values())
        return deepest_frame(listing, self._toolchain.target.architecture)


def _write_header(manifest: Manifest, stack_bytes: int, timer_symbol: str | None, folder: Path) -> None:
    timers = [_TIMERS_NOTE, f"extern int64_t {timer_symbol}[];"] if timer_symbol else []
    extra = paragraphs(weights.declarations(manifest) if manifest.weights_bytes else [], timers)
    text = header_text(manifest, stack_bytes, extra)
    (folder / f"{manifest.name}.h").write_text(text, encoding="ascii", newline="\n")


def _exported(manifest: Manifest, timer_symbol: str | None) -> list[str]:
    others = (manifest.supported_symbol, timer_symbol, manifest.weights_symbol if manifest.weights_bytes else None)
    return [*(symbol for each in manifest.functions for symbol in each.exported), *filter(None, others)]


def _external_pool(variants: CpuVariants, settings: Settings) -> ConstantPool | None:
    """The constants, if they are asked for in a file or are too many for a library."""
    arrays = (array for functions in variants.values() for each in functions for array in each.constants)
    if settings.weights != "external" and sum(array.nbytes for array in arrays) <= MOST_EMBEDDED_BYTES:
        return None
    pool = ConstantPool.of(settings.name, variants)
    if settings.weights != "external" and pool.size <= MOST_EMBEDDED_BYTES:
        return None
    if settings.tvm_ffi:
        raise InvalidArgument(f"{pool.size:,} bytes of weights do not fit a library; leave --export tvm-ffi out")
    return pool


def _link_shared(
    manifest: Manifest,
    code: Sequence[Path],
    exported: Sequence[str],
    array: str | None,
    toolchain: Toolchain,
    work: Path,
    folder: Path,
) -> None:
    """`array` is the one among the exported symbols that is no function."""
    system, files = toolchain.system, [manifest.library_name]
    inputs, flags = list(code), list(system.module_flags)
    if system.import_library:
        # Marks in the source would make every program that links the archive export the module too.
        lines = [f'LIBRARY "{files[0]}"', "EXPORTS", *(each + " DATA" * (each == array) for each in exported)]
        (listing := work / "exports.def").write_text("\n".join([*lines, ""]), encoding="ascii")
        files.append(system.import_library.format(manifest.name))
        inputs.append(listing)
        flags += ["-Xlinker", "--out-implib", "-Xlinker", str(work / files[1])]
    toolchain.link_shared(inputs, work / files[0], flags)
    for name in files:  # and nothing else that a linker leaves
        shutil.move(work / name, folder)
