"""Compile and link a CPU module's header and libraries."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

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
from opkiln.targets.host import HOST_SYSTEMS
from opkiln.targets.toolchain import Toolchain

if TYPE_CHECKING:
    from opkiln.schedules.cpu.native import Compiled

MOST_EMBEDDED_BYTES = 2**31 - 2**27  # code reaches 2 GiB far, and the rest of a program needs room too

_TIMERS_NOTE = (
    "/* Each kernel call adds its time here, summed over threads. The manifest's timers name the elements. */"
)


def write_cpu_libraries(
    variants: CpuVariants, toolchain: Toolchain, settings: Settings, work: Path, folder: Path
) -> Manifest:
    """Write all of the module but its manifest into `folder`, and what comes between into `work`."""
    name = settings.name
    manifest = Manifest.of(name, settings.target.name, toolchain.triple, variants, toolchain.system.name)
    calls = (call for functions in variants.values() for function in functions for call in function.calls)
    code_of = {kernel: poorest_kernel(kernel, variants) for kernel in dict.fromkeys(call.kernel for call in calls)}
    kernels = {kernel: f"{name}_kernel{number}" for number, kernel in enumerate(dict.fromkeys(code_of.values()))}
    symbols = {kernel: kernels[code] for kernel, code in code_of.items()}
    compiled = list(compile_kernels(kernels, settings, listings=not toolchain.has_binutils).values())
    objects_of = dict(zip(kernels, _write_objects(compiled, work), strict=True))
    paths = {kernel: objects_of[code] for kernel, code in code_of.items()}

    # An archive with a richer variant would keep the whole program that links it from loading on some engines.
    is_for_web = toolchain.target.architecture.runs_in_javascript
    archived = dict([*variants.items()][-1:]) if is_for_web else variants
    external = _external_pool(variants, settings)
    driver = Driver(manifest, archived, symbols, settings.profile, external)
    kernel_objects = [*dict.fromkeys(paths[kernel] for kernel in driver.used_kernels)]
    if external:
        manifest = replace(manifest, weights_bytes=weights.file_bytes(external))
        weights.write_weights(external, folder / manifest.weights_name)
    settings.dump(f"{name}.c", driver.text)
    listings = [toolchain.disassemble(kernel_objects)] if toolchain.has_binutils else (k.assembly for k in compiled)
    stack_bytes = driver.stack_bytes + deepest_frame("\n".join(listings), toolchain.target.architecture)
    timers = [_TIMERS_NOTE, f"extern int64_t {driver.timer_symbol}[];"] if driver.timer_symbol else []
    extra = paragraphs(weights.declarations(manifest) if manifest.weights_bytes else [], timers)
    (folder / f"{name}.h").write_text(header_text(manifest, stack_bytes, extra), encoding="ascii", newline="\n")

    settings.progress("Linking", 0, 1)
    objects = [*driver.compile(toolchain, work), *kernel_objects]
    exported = [symbol for each in manifest.functions for symbol in each.exported]
    exported += filter(None, [manifest.supported_symbol, driver.timer_symbol])
    exported += [manifest.weights_symbol] if manifest.weights_bytes else []
    # As one object, the library can keep every symbol but its interface to itself, and pays for one object's tables.
    combined = toolchain.combine(objects, work / f"lib{name}.o", exported)
    toolchain.archive(combined, folder / manifest.archive_name)
    if is_for_web and settings.library != "static":
        write_web_module(manifest, variants, symbols, paths, toolchain, stack_bytes, work, folder)
    elif toolchain.system.shared_library and settings.library != "static":
        _link_shared(manifest, combined, exported, driver.timer_symbol, toolchain, work, folder)
        if driver.uses_threads and toolchain.system in HOST_SYSTEMS.values():
            (folder / manifest.pool_name).write_bytes(pool_library(toolchain))
    if toolchain.system.is_freestanding:
        footprint = measured_footprint(combined, manifest.functions, driver.functions, stack_bytes)
        check_ram(footprint, settings.ram_bytes or footprint.ram_bytes)
        return replace(manifest, uses_threads=False, footprint=footprint)
    write_pool(folder)
    return replace(
        manifest, uses_threads=driver.uses_threads, timers=tuple(driver.timers) if settings.profile else None
    )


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


def _write_objects(compiled: Sequence["Compiled"], work: Path) -> list[Path]:
    paths = [work / f"kernel{number}.o" for number in range(len(compiled))]
    for path, kernel in zip(paths, compiled, strict=True):
        path.write_bytes(kernel.object)
    return paths
