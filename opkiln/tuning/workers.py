"""Compiling kernels in processes whose crash or hang costs only the kernel at hand."""

import multiprocessing
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from opkiln.codegen.kernels import start_worker
from opkiln.schedules.kernel import Kernel
from opkiln.targets.processes import CAN_FORK, usable_cores

COMPILE_SECONDS = 30.0  # a hundred times what a kernel usually takes
_TICK = 0.1
_STARTER = multiprocessing.get_context("fork") if CAN_FORK else multiprocessing.get_context("spawn")

Compiler = Callable[[Kernel, str], tuple[bytes, Any]]


@dataclass
class _Worker:
    process: Any
    job: int = -1
    waited: float = 0.0  # counted in ticks, so that Ctrl-Z or a laptop's sleep is not blamed on the kernel


def compile_each(
    compiler: Compiler, symbols: Mapping[Kernel, str], until: float, slowness: float = 1
) -> Generator[tuple[Kernel, tuple[bytes, Any] | str], None, None]:
    """Each kernel's object or the reason why it has none, as they finish. At the time `until` the rest is dropped."""
    jobs, workers = list(symbols.items()), dict[Any, _Worker]()
    waiting, cores, patience = deque(range(len(jobs))), usable_cores(), slowness * COMPILE_SECONDS
    scratch = tempfile.TemporaryDirectory(prefix="opkiln-", ignore_cleanup_errors=True)

    def give_work(pipe: Connection) -> None:
        workers[pipe].job, workers[pipe].waited = waiting.popleft(), 0.0
        pipe.send(workers[pipe].job)

    def dismiss(pipe: Connection) -> None:
        process = workers.pop(pipe).process
        process.kill()
        process.join()
        pipe.close()

    try:
        while (waiting or workers) and time.monotonic() < until:
            while waiting and len(workers) < cores:
                ours, theirs = multiprocessing.Pipe()
                process = _STARTER.Process(target=_serve, args=(theirs, compiler, jobs, scratch.name), daemon=True)
                _start_deaf_to_ctrl_c(process)
                theirs.close()
                workers[ours] = _Worker(process)
                give_work(ours)
            ready = wait(list(workers), _TICK)
            tick = 0 if ready else _TICK
            for pipe, worker in list(workers.items()):
                worker.waited += tick
                if pipe not in ready and worker.waited < patience:
                    continue
                result = _receive(pipe) if pipe in ready else f"the compiler took over {patience:g} s"
                kernel = jobs[worker.job][0]
                (give_work if waiting and not isinstance(result, str) else dismiss)(pipe)
                yield kernel, result
    finally:
        for pipe in list(workers):
            dismiss(pipe)
        scratch.cleanup()


def _start_deaf_to_ctrl_c(process: Any) -> None:
    """The parent ends its workers, and must not take Ctrl-C for a kernel's crash. A child inherits the mask."""
    if not hasattr(signal, "pthread_sigmask"):
        process.start()
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _receive(pipe: Connection) -> tuple[bytes, Any] | str:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return "the compiler crashed"


def _serve(pipe: Connection, compiler: Compiler, jobs: list[tuple[Kernel, str]], scratch: str) -> None:
    start_worker(scratch)
    while True:
        kernel, symbol = jobs[pipe.recv()]
        try:
            pipe.send(compiler(kernel, symbol))
        except Exception as error:  # TVM and LLVM raise many types
            pipe.send(f"{type(error).__name__}: {error}".strip().splitlines()[-1][:200])
