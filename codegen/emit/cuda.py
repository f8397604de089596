"""Compile and link a CUDA module's header and libraries."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.cuda_kernels import KernelSet
from opkiln.codegen.emit.cuda_launcher import HEADER_NAME, LAST_ERROR, WAIT, CudaWriter, launcher_text, verdict_bytes
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.program import Function, Repeat, SetupCall, every_step
from opkiln.codegen.settings import Settings
from opkiln.errors import InvalidArgument
from opkiln.schedules.cuda.source import kernel_source
from opkiln.targets.cuda import Nvcc
from opkiln.targets.machines import Gpu
from opkiln.targets.toolchain import Toolchain

_NOTES = """\
/* Tensors and the workspace are device memory, also those of rank 0. The context gives only the stream.
   A run function enqueues its kernels on the current device, returns, and may be captured in a CUDA graph.
   One that branches on data, or takes sizes from the data or the state, waits for those values and cannot be captured.
   The first one in each CUDA context also loads every kernel and copies the constants, and waits for that alone.
   With the static library, also link cudart_static, dl, pthread and rt. Built for {architectures} and newer. */

/* Why the calling thread last got OPKILN_UNSUPPORTED_MACHINE or OPKILN_DEVICE_ERROR. */
{last_error};

/* Waits for the stream, and returns what only the device can tell about the last run with this workspace:
   OPKILN_DEVICE_ERROR, or the status for an invalid run-time value, index or divisor, which leaves the outputs
   unwritten. */"""


def nvcc_for(gpu: Gpu, toolchain: Toolchain, settings: Settings) -> Nvcc:
    """nvcc gives the device's constants an unused twin on the host, which must not push other data out of reach."""
    nvcc = Nvcc.find(gpu.architectures, toolchain.command if settings.cc else ())
    flags = (f"-Xcompiler={flag}" for flag in toolchain.target.architecture.large_data_flags)
    return replace(nvcc, command=(*nvcc.command, *flags))


def with_verdict(function: Function) -> Function:
    return replace(function, workspace_bytes=function.workspace_bytes + verdict_bytes(function))


def _waits(function: Function) -> bool:
    """Whether the device's values decide what the host launches."""
    return any(
        step.flag if isinstance(step, Repeat) else isinstance(step, SetupCall) and step.defines
        for step in every_step(function.steps)
    )


def cuda_header(manifest: Manifest, gpu: Gpu) -> str:
    notes = _NOTES.format(architectures=", ".join(gpu.architectures), last_error=LAST_ERROR.format(manifest.name))
    return header_text(manifest, extra=[notes, *(f"{WAIT.format(each.prefix)};" for each in manifest.functions)])


def write_cuda_libraries(
    gpu: Gpu, functions: Sequence[Function], toolchain: Toolchain, settings: Settings, work: Path, folder: Path
) -> Manifest:
    """Write all of the module but its manifest into `folder`, and what comes between into `work`."""
    if settings.profile:
        raise InvalidArgument("a CUDA module has no timers of its own; `opkiln bench --profile` times its kernels")
    nvcc, name, pool = nvcc_for(gpu, toolchain, settings), settings.name, ConstantPool(settings.name)
    functions = list(map(with_verdict, functions))
    manifest = Manifest.of(name, settings.target.name, toolchain.triple, {gpu: functions})
    pairs = zip(manifest.functions, functions, strict=True)
    manifest = replace(manifest, functions=tuple(replace(own, waits=_waits(each) or None) for own, each in pairs))
    for path in (work / HEADER_NAME, folder / f"{name}.h"):
        path.write_text(cuda_header(manifest, gpu), encoding="ascii")

    settings.progress("Scheduling kernels", 0, 1)
    kernels = KernelSet(partial(kernel_source, listing=settings.dump_folder is not None), settings.dump)
    launcher = launcher_text(manifest, functions, pool, kernels, CudaWriter)
    settings.dump(f"{name}.cu", launcher)
    source = work / f"{name}_launcher.cu"  # nvcc derives its registration symbols from the file's name
    source.write_text(launcher, encoding="utf-8")

    settings.progress("Running nvcc", 0, 1)
    objects = [nvcc.compile(source), pool.compile(toolchain, work)]
    toolchain.archive(objects, folder / manifest.archive_name)
    shutil.move(nvcc.link_shared(objects, work / manifest.library_name), folder)
    return manifest
