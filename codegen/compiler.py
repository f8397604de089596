"""From a graph, or from functions that are already lowered, to the files of a module."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from opkiln.codegen.emit.libraries import write_cpu_libraries
from opkiln.codegen.emit.manifest import Manifest, file_digest
from opkiln.codegen.emit.text import check_module_name, default_module_name
from opkiln.codegen.emit.tvm_ffi import write_tvm_ffi_library
from opkiln.codegen.graph import Graph
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.program import Function
from opkiln.codegen.settings import Dump, Settings
from opkiln.codegen.variants import lowers_alike, without_repeats
from opkiln.errors import InvalidArgument
from opkiln.targets.machines import Gpu, Machine
from opkiln.targets.toolchain import Toolchain

Program = Callable[[Machine], Sequence[Function]]  # a module's functions, lowered for one of its target's variants


def graph_program(graphs: Sequence[Graph], settings: Settings) -> Program:
    """A function for each graph. The passes run once, and lowering once for each variant."""
    from opkiln.codegen.lowering.lower import lower
    from opkiln.codegen.lowering.shared_packings import SharedPackings
    from opkiln.codegen.passes import optimize

    numbers = itertools.count()

    def dump_hook(prefix: str) -> Dump | None:
        if settings.dump_folder is None:
            return None
        return lambda stage, text: settings.dump(f"{next(numbers):02}-{prefix}{default_module_name(stage)}.txt", text)

    settings.progress("Optimising", 0, 1)
    optimized = []
    for graph in graphs:
        if dump := dump_hook(""):
            dump("imported", str(graph))
        optimized.append(optimize(graph, dump))
    packings = SharedPackings() if len(settings.target.variants) > 1 else None
    # A tuning file may hold other knobs for each variant, so then none stands in for another.
    rows = Toolchain.find(settings.target, settings.cc).target.variants if packings and not settings.knobs_for else ()

    @cache
    def lowered(machine: Machine) -> Sequence[Function]:
        dump = dump_hook(f"{machine.name}-")
        return [lower(each, machine, settings.knobs_for, dump, packings) for each in optimized]

    def program(machine: Machine) -> Sequence[Function]:
        return lowered(next((poorer for poorer in reversed(rows) if lowers_alike(optimized, machine, poorer)), machine))

    return program


def compile_program(program: Program, settings: Settings, folder: Path) -> Manifest:
    """Write the module into an empty folder."""
    check_module_name(settings.name)
    if settings.tvm_ffi and not settings.target.cpus:
        raise InvalidArgument(f"--export tvm-ffi needs a CPU target; call a {settings.target.name} module from C")
    toolchain = Toolchain.find(settings.target, settings.cc)
    if settings.library == "shared" and not toolchain.system.shared_library:
        raise InvalidArgument(f"the target {settings.target.name} has no shared library; leave --library shared out")
    if settings.tvm_ffi and not toolchain.system.has_tvm_ffi:
        raise InvalidArgument(f"--export tvm-ffi is for Linux and Android, not {toolchain.system.title}; leave it out")
    machines = toolchain.target.variants
    with BUILD_LOCK, tempfile.TemporaryDirectory(prefix="opkiln-") as work:
        variants = {}
        for done, machine in enumerate(machines):  # the best first, whose packed weights the others read
            settings.progress(f"Lowering for {machine.name}", done, len(machines))
            variants[machine] = program(machine)
        if isinstance(gpu := machines[0], Gpu):
            from opkiln.codegen.emit.cuda import write_cuda_libraries  # imports TVM

            manifest = write_cuda_libraries(gpu, variants[gpu], toolchain, settings, Path(work), folder)
        else:
            cpu_variants = without_repeats({cpu: variants[cpu] for cpu in toolchain.target.cpus})
            manifest = write_cpu_libraries(cpu_variants, toolchain, settings, Path(work), folder)
        if settings.tvm_ffi:
            write_tvm_ffi_library(manifest, toolchain, Path(work), folder)
    if settings.library == "shared":
        (folder / manifest.archive_name).unlink()
    if settings.target.narrowest != "f32":
        manifest = replace(manifest, precision=settings.target.precision)
    manifest = replace(manifest, files={path.name: file_digest(path) for path in sorted(folder.iterdir())})
    (folder / manifest.file_name).write_text(manifest.text(), encoding="ascii", newline="\n")
    return manifest
