"""Where a module's functions run: in this process if they can, else in a harness under QEMU or on a device."""

import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.pool import write_pool
from opkiln.codegen.emit.text import c_file
from opkiln.codegen.emit.weights import linked_weights
from opkiln.errors import Error
from opkiln.runtime.arguments import Arguments
from opkiln.runtime.cuda import GpuLibrary
from opkiln.runtime.native import NativeLibrary
from opkiln.targets import runners
from opkiln.targets.host import host_processor, host_system
from opkiln.targets.systems import ANDROID, SYSTEMS
from opkiln.targets.table import TARGETS, Target, on_system
from opkiln.targets.toolchain import Toolchain

MOST_THREADS = 1024
Device = Mapping[str, str]  # those of `load`'s ssh, tracker and key that were given; none means this machine


def open_executor(manifest: Manifest, folder: Path, cc: str | None, device: Device) -> "Executor":
    if manifest.target not in TARGETS:
        raise Error(f"this opkiln does not know the target {manifest.target!r} of {manifest.name}; upgrade opkiln")
    target, system = TARGETS[manifest.target], SYSTEMS[manifest.system]
    if system.kernel and system.kernel != host_system().kernel:  # else any compiler of this machine's may link it
        target = on_system(target, system.name)
    if not device and not target.cpus:
        return GpuLibrary(manifest, folder)
    # Python on Android calls its system Linux.
    is_own_system = system == host_system() or (system == ANDROID and hasattr(sys, "getandroidapilevel"))
    is_native = is_own_system and target.architecture == host_processor().architecture
    if not device and not manifest.is_static and is_native:
        library = NativeLibrary(manifest, folder)
        if library.supported or not target.is_emulated:
            return library
    if not device and not manifest.is_static and target.architecture.runs_in_javascript:  # which needs no compiler
        return HarnessExecutor(runners.NodeRunner(), _web_harness(manifest, folder, target))
    toolchain = Toolchain.find(target, cc)
    return HarnessExecutor(runners.open_runner(toolchain, **device), link_module(manifest, folder, toolchain))


class HarnessExecutor:
    def __init__(self, runner: runners.Runner, harness: runners.Harness) -> None:
        self.runner, self.harness = runner, harness
        weakref.finalize(self, runner.close)

    def call(self, signature: Signature, arguments: Arguments, threads: int) -> int:
        (result,) = self.runner.run(self.harness, [harness_call(signature, arguments, threads)])
        if not result.status:
            for output, computed in zip(arguments.outputs, result.outputs, strict=True):
                output[...] = computed
        return result.status


Executor = NativeLibrary | GpuLibrary | HarnessExecutor  # `call` fills the outputs, and returns the status


def harness_call(signature: Signature, arguments: Arguments, threads: int = 1) -> runners.Invocation:
    call = runners.Invocation(signature.symbol, arguments.inputs, arguments.outputs, arguments.dims, threads)
    return replace(call, state_header_bytes=signature.state_header_bytes, results=arguments.results)


def link_module(manifest: Manifest, folder: Path, toolchain: Toolchain) -> runners.Harness:
    """A static program, under `folder`, that holds the module which is there and the thread pool."""
    if toolchain.target.architecture.runs_in_javascript and not manifest.is_static:
        return _web_harness(manifest, folder, toolchain.target)
    archive = folder / manifest.archive_name
    if not archive.exists():
        raise Error(f"the module's folder lacks {archive.name}, from which its program is linked; build it with that")
    weights = linked_weights(manifest, toolchain, folder) if manifest.weights_bytes else []
    return link_functions(manifest, [*weights, archive], folder, toolchain)


def link_functions(
    manifest: Manifest,
    code: Sequence[Path],
    folder: Path,
    toolchain: Toolchain,
    timers: runners.Timers | None = None,
    with_pool: bool = True,
) -> runners.Harness:
    entries = _entries(manifest)
    if not with_pool or toolchain.target.architecture.runs_in_javascript or toolchain.system.is_freestanding:
        return runners.link_harness(toolchain, code, entries, folder, timers=timers)
    texts = map(c_file, ("context.h", "opkiln_pool.h", "harness_context.c"))
    context = "\n".join([f"#define MOST_THREADS {MOST_THREADS}", *texts])
    pool = toolchain.for_programs.compile(write_pool(folder), folder / "opkiln_pool.o")
    return runners.link_harness(toolchain, [*code, pool], entries, folder, context, timers)


def _web_harness(manifest: Manifest, folder: Path, target: Target) -> runners.Harness:
    """The binary that a browser would load."""
    weights = folder / manifest.weights_name if manifest.weights_bytes else None
    return runners.web_harness(target, folder / manifest.library_name, _entries(manifest), folder, weights)


def _entries(manifest: Manifest) -> list[runners.Entry]:
    return [
        runners.Entry(f.symbol, f.workspace_symbol, manifest.supported_symbol, len(f.ports), len(f.dims))
        for f in manifest.functions
    ]
