"""Running a prepared folder on a GPU: every result against the host's, then the speeds against their targets."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np

from opkiln.checking.differences import Arrays, Finding
from opkiln.checking.timing import time_enqueued, time_replay
from opkiln.checking.tolerances import Tolerance, closeness, compare, first_fault
from opkiln.errors import Error
from opkiln.gpu.trials import Tensors, Trial, total_bytes
from opkiln.runtime.arguments import bind
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.module import Module, library_of, load, manifest_of
from opkiln.targets.cuda import find_cuda_tool
from opkiln.targets.cuda_driver import Stream

BANDWIDTH_TARGET = 0.9  # of a device copy's
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
_OPKILN = (sys.executable, "-m", "opkiln")


Staged = tuple[Stream, StagedCall, Callable[[], Arrays]]


@contextmanager
def staged(module: Module, function: str | None, inputs: Arrays, shift: int = 0) -> Iterator[Staged]:
    """A call with poisoned outputs and workspace on the device, and what gives its results after `finish`."""
    signature, library = manifest_of(module).function(function), library_of(module)
    arguments = bind(signature, inputs)
    with library.stream() as stream:
        call = StagedCall(library, stream, signature, arguments, shift=shift)
        call.poison()
        yield stream, call, arguments.results


class PreparedFolder:
    """Each module is loaded once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._module = folder, cache(lambda name: load(folder / name))

    def tensors(self, trial: Trial, megabytes: int = 0) -> Tensors:
        """Those of an operator that is timed are repeated to that much input."""
        tensors = Tensors.load(self._folder / trial.tensors)
        return tensors.repeated(megabytes << 20) if megabytes and trial.operator else tensors

    def staged(self, trial: Trial, tensors: Tensors, shift: int = 0) -> AbstractContextManager[Staged]:
        return staged(self._module(trial.module), trial.function, tensors.inputs, shift)

    def check(self, trial: Trial, tensors: Tensors, note: str = "") -> Finding:
        """The graph comes first, so that the copy of the constants happens during a capture."""
        for way, shift in (("as a graph", 0), ("directly", 0), ("on unaligned tensors", 1)):
            try:
                with self.staged(trial, tensors, shift) as (stream, call, results):
                    if way == "as a graph" and not call.can_be_captured:
                        continue
                    with stream.captured(call.enqueue) if way == "as a graph" else nullcontext(call.enqueue) as start:
                        start()
                        call.finish()
                    actual = results()
            except Error as error:
                return Finding("FAIL", trial.name + note, str(error))
            if all(np.array_equal(actual[name], y) for name, y in tensors.expected.items()):
                outcome = "identical"  # far quicker than measuring distances
                continue
            found = [compare(n, actual[n], y, 0, [Tolerance(tensors.allowed[n])]) for n, y in tensors.expected.items()]
            if fault := first_fault(found):
                return Finding("FAIL", trial.name + note, f"run {way}, {fault}")
            outcome = closeness(found)
        return Finding("ok", trial.name + note, outcome)

    def speed(self, trial: Trial, megabytes: int) -> Iterator[Finding | str]:
        """Models are timed as they are. An operator is checked at its larger size first."""
        tensors = self.tensors(trial, megabytes)
        if trial.operator:
            yield (finding := self.check(trial, tensors, f" repeated to {megabytes} MB"))
            if finding.verdict != "ok":
                return
        with self.staged(trial, tensors) as (stream, call, _):
            if not call.can_be_captured:
                yield f"skip  {trial.name}: it waits for the device, so no graph can replay it for timing"
                return
            seconds = time_replay(stream, call).median
            bandwidth = f"; {_against_copy(stream, tensors, seconds, megabytes << 20)}" if trial.operator else ""
        yield f"time  {trial.function or trial.name}: {seconds * 1e6:,.1f} us{bandwidth}"


def judged(ratio: float, target: float) -> str:
    return f"target {target:g}: {'met' if ratio >= target else 'MISSED'}"


def _against_copy(stream: Stream, tensors: Tensors, seconds: float, size: int) -> str:
    """Bandwidth counts the bytes read and the bytes written."""
    target, source = stream.buffer("copy target", size), stream.buffer("copy source", size)
    stream.fill(source, 1, size)
    copying = 2 * size / time_enqueued(stream, lambda: stream.copy(target, source, size)).median
    bandwidth = (total_bytes(tensors.inputs) + total_bytes(tensors.expected)) / seconds
    ratio = bandwidth / copying
    return f"{bandwidth / 1e9:,.0f} GB/s, {ratio:.2f} of a device copy's ({judged(ratio, BANDWIDTH_TARGET)})"


def checked_apart(folder: Path, trial: Trial) -> Finding:
    """In a process of its own, for when a fault has left this one's context unusable."""
    done = _finished([*_OPKILN, "gpu-check", str(folder.absolute()), "--no-timing", f"--only={trial.name}"])
    label = f" {trial.name}: "
    details = [line.partition(label)[2] for line in done.stdout.splitlines() if label in line]
    return Finding("FAIL" if done.returncode else "ok", trial.name, "; ".join(details) or done.stdout.strip())


def _finished(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")


def sanitized(arguments: Sequence[str]) -> Iterator[Finding]:
    """Run `opkiln` with these arguments under each of compute-sanitizer's tools."""
    sanitizer = find_cuda_tool("compute-sanitizer", "for --sanitize")
    for tool in SANITIZER_TOOLS:
        # The launcher asks whether a context is current, and the answer no is an API error to the sanitizer.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        done = _finished([sanitizer, *options, *_OPKILN, *arguments])
        report = [line for line in done.stdout.splitlines() if not line.startswith("ok ")]
        yield Finding("FAIL", tool, "\n".join(report)) if done.returncode else Finding("ok", tool, "no errors")
