"""Compile kernels on all of the machine's cores."""

import multiprocessing
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING

from opkiln.codegen.settings import Settings
from opkiln.codegen.workers import Jobs, compile_each
from opkiln.schedules.kernel import Kernel
from opkiln.targets.processes import CAN_FORK, usable_cores

if TYPE_CHECKING:
    from opkiln.schedules.cpu.native import Compiled

_MOST_WORKERS = 8  # more add memory, and little speed to a build that lasts seconds
_KERNELS_PER_WORKER = 3  # with fewer, starting a worker costs more than it saves


def compile_kernels(
    symbols: Mapping[Kernel, str], settings: Settings, listings: bool = False
) -> dict[Kernel, "Compiled"]:
    """Each kernel's object, which defines the given symbol. Its listings take a third more time."""
    jobs = [(kernel, symbol, listings or settings.dump_folder is not None) for kernel, symbol in symbols.items()]
    compiled: dict[Kernel, Compiled] = {}
    settings.progress("Compiling kernels", 0, len(jobs))
    with closing(_results(jobs)) as results:
        for job, result in results:
            if isinstance(result, Exception):
                raise result
            kernel, symbol, _ = jobs[job]
            compiled[kernel] = result
            settings.dump(
                f"{symbol}.tir", f"# {kernel.family.name} on {kernel.machine.name}: {kernel.knobs}\n{result.tir}"
            )
            settings.dump(f"{symbol}.s", result.assembly)
            settings.progress("Compiling kernels", len(compiled), len(jobs))
    return {kernel: compiled[kernel] for kernel in symbols}


def _results(jobs: Jobs) -> Generator[tuple[int, "Compiled | Exception"], None, None]:
    from opkiln.schedules.cpu.native import compile_kernel

    workers = min(usable_cores(), len(jobs) // _KERNELS_PER_WORKER, _MOST_WORKERS)
    if workers < 2 or not CAN_FORK or multiprocessing.current_process().daemon:  # a daemon may have no children
        return ((number, compile_kernel(*job)) for number, job in enumerate(jobs))
    return compile_each(compile_kernel, jobs, workers)
