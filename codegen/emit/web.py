"""Link NAME.wasm, in which each variant is a binary of its own, and write the JavaScript that loads it."""

from collections.abc import Mapping
from pathlib import Path

from opkiln.codegen.emit import javascript, weights
from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.driver import CpuVariants, Driver
from opkiln.codegen.emit.manifest import Manifest
from opkiln.schedules.kernel import Kernel
from opkiln.targets.toolchain import Toolchain
from opkiln.targets.webassembly import link_binary, write_variants


def write_web_module(
    manifest: Manifest,
    variants: CpuVariants,
    symbols: Mapping[Kernel, str],
    objects: Mapping[Kernel, Path],
    toolchain: Toolchain,
    stack_bytes: int,
    work: Path,
    folder: Path,
) -> None:
    """Each variant is handed the weights once it is loaded, so that those which they share are stored once."""
    pool, binaries = ConstantPool.of(manifest.name, variants), {}
    exported = [*(symbol for each in manifest.functions for symbol in each.exported), manifest.weights_symbol]
    for machine, functions in variants.items():
        (own := work / machine.name).mkdir()
        driver = Driver(manifest, {machine: functions}, symbols, profile=False, external=pool)
        code = [*driver.compile(toolchain, own), *(objects[kernel] for kernel in driver.used_kernels)]
        binaries[machine.name] = link_binary(toolchain, code, exported, own / manifest.library_name, stack_bytes)
    held = None if manifest.weights_bytes else b"".join(weights.file_parts(pool))
    build_id = write_variants(binaries, manifest.weights_symbol, held, manifest.text(), folder / manifest.library_name)
    for name, text in javascript.files_of(manifest, build_id).items():
        (folder / name).write_text(text, encoding="ascii")
