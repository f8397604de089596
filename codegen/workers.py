"""Compiling kernels in processes whose crash or hang costs only the kernel at hand."""

import math
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from opkiln.errors import Error
from opkiln.targets.processes import CAN_FORK, end_at_once_on_signals

_TICK = 0.1
# Forked workers share the loaded TVM, and unlike spawned ones do not run the user's script again.
_STARTER = multiprocessing.get_context("fork") if CAN_FORK else multiprocessing.get_context("spawn")

_Result = TypeVar("_Result")
Jobs = Sequence[tuple[Any, ...]]  # the compiler's arguments


@dataclass
class _Worker:
    process: Any
    job: int = -1
    waited: float = 0.0  # counted in ticks, so that Ctrl-Z or a laptop's sleep is not blamed on the kernel


def compile_each(
    compiler: Callable[..., _Result], jobs: Jobs, cores: int, until: float = math.inf, patience: float = math.inf
) -> Generator[tuple[int, _Result | Exception], None, None]:
    """Each job's number with its result or its error, as they finish. At the time `until` the rest is dropped."""
    waiting, workers = deque(range(len(jobs))), dict[Any, _Worker]()
    scratch = tempfile.TemporaryDirectory(prefix="opkiln-", ignore_cleanup_errors=True)

    def give_work(pipe: Connection) -> None:
        workers[pipe].job, workers[pipe].waited = waiting.popleft(), 0.0
        with suppress(ConnectionError):  # its death shows when its answer is read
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
                result = _receive(pipe) if pipe in ready else Error(f"the compiler took over {patience:g} s")
                job = worker.job
                (give_work if waiting and not isinstance(result, Exception) else dismiss)(pipe)
                yield job, result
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


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return Error("a process that compiles kernels died; if memory is short, use fewer cores")


def _serve(pipe: Connection, compiler: Callable[..., object], jobs: Jobs, scratch: str) -> None:
    """A worker that is killed cannot tidy up, so its temporary files go into `scratch`, which the parent removes."""
    tempfile.tempdir = scratch
    end_at_once_on_signals()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        try:
            job = jobs[pipe.recv()]
        except (EOFError, ConnectionError):
            return
        try:
            result = compiler(*job)
        except Exception as error:  # TVM and LLVM raise many types
            result = _portable(error)
        pipe.send(result)


def _portable(error: Exception) -> Exception:
    """A copy that the parent can unpickle, and that says where it was raised."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("".join(traceback.format_tb(error.__traceback__)))
    return copy


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
