"""Compile kernels on all of the machine's cores."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from typing import TYPE_CHECKING

from opkiln.codegen.settings import Settings
from opkiln.errors import Error
from opkiln.schedules.kernel import Kernel
from opkiln.targets.processes import CAN_FORK, end_at_once_on_signals, usable_cores

if TYPE_CHECKING:
    from opkiln.schedules.cpu.native import Compiled

_MOST_WORKERS = 8  # more add memory, and little speed to a build that lasts seconds
_KERNELS_PER_WORKER = 3  # with fewer, starting a worker costs more than it saves

Job = tuple[Kernel, str, bool]  # the arguments of `compile_kernel`


def compile_kernels(
    symbols: Mapping[Kernel, str], settings: Settings, listings: bool = False
) -> dict[Kernel, "Compiled"]:
    """Each kernel's object, which defines the given symbol. Its listings take a third more time."""
    jobs = [(kernel, symbol, listings or settings.dump_folder is not None) for kernel, symbol in symbols.items()]
    compiled: dict[Kernel, Compiled] = {}
    settings.progress("Compiling kernels", 0, len(jobs))
    with closing(_results(jobs)) as results:
        for (kernel, symbol), result in zip(symbols.items(), results, strict=True):
            compiled[kernel] = result
            settings.dump(
                f"{symbol}.tir", f"# {kernel.family.name} on {kernel.machine.name}: {kernel.knobs}\n{result.tir}"
            )
            settings.dump(f"{symbol}.s", result.assembly)
            settings.progress("Compiling kernels", len(compiled), len(jobs))
    return compiled


def _results(jobs: Sequence[Job]) -> Generator["Compiled", None, None]:
    from opkiln.schedules.cpu.native import compile_kernel

    workers = min(usable_cores(), len(jobs) // _KERNELS_PER_WORKER, _MOST_WORKERS)
    if workers < 2 or not CAN_FORK or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from (compile_kernel(*job) for job in jobs)
        return
    # Forked workers share the loaded TVM, and unlike spawned ones do not run the user's script again.
    with tempfile.TemporaryDirectory(prefix="opkiln-") as scratch:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), start_worker, (scratch,))
        try:
            yield from _relayed(pool.map(compile_kernel, *zip(*jobs, strict=True)))
        except BrokenExecutor as error:
            raise Error("a process that compiles kernels died; if memory is short, use fewer cores") from error
        finally:
            pool.shutdown(cancel_futures=True)


def _relayed(results: Iterator["Compiled"]) -> Iterator["Compiled"]:
    """Another thread waits for them. Ctrl-C could leave a future's lock held in this one, and shutdown would hang."""
    box: SimpleQueue[Compiled | BaseException | None] = SimpleQueue()

    def relay() -> None:
        try:
            for result in results:
                box.put(result)
            box.put(None)
        except BaseException as error:
            box.put(error)

    threading.Thread(target=relay, daemon=True).start()
    while (item := box.get()) is not None:
        if isinstance(item, BaseException):
            raise item
        yield item


def start_worker(scratch: str) -> None:
    """A worker ends silently on Ctrl-C or SIGTERM, and does not outlive a parent that was killed.

    It cannot tidy up then, so its temporary files go into `scratch`, which the parent removes.
    """
    tempfile.tempdir = scratch
    end_at_once_on_signals()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
