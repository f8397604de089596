"""Running a prepared folder on a GPU: every result against the host's, then the speeds against their targets."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from opkiln.checking.differences import Finding, agreement, first_mismatch
from opkiln.checking.timing import Times
from opkiln.errors import Error
from opkiln.gpu import torch_peer
from opkiln.gpu.timing import time_enqueued, time_replay
from opkiln.gpu.trials import Arrays, Tensors, Trial
from opkiln.runtime.arguments import bind
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.module import library_of, load, manifest_of
from opkiln.targets.cuda import find_cuda_tool
from opkiln.targets.cuda_driver import Stream

BANDWIDTH_TARGET = 0.9  # of a device copy's
OPERATOR_TARGET = 1.0  # times PyTorch's speed
NETWORK_TARGET = 1.5
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


class Session:
    """Each module is loaded once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._module = folder, cache(lambda name: load(folder / name))

    def check(self, trial: Trial) -> Finding:
        try:
            return self._checked(trial, Tensors.load(self._folder / trial.tensors))
        except Error as error:
            return Finding("FAIL", trial.name, str(error))

    def speed(self, trial: Trial, megabytes: int) -> Iterator[Finding | str]:
        """Models are timed as they are. An operator is repeated to that much input, and checked at that size first."""
        tensors = Tensors.load(self._folder / trial.tensors)
        if trial.operator:
            tensors = _repeated(tensors, megabytes << 20)
            yield (finding := self._checked(trial, tensors, f" repeated to {megabytes} MB"))
            if finding.verdict != "ok":
                return
        module = self._module(trial.module)
        signature, library = manifest_of(module).function(trial.function), library_of(module)
        with library.stream() as stream:
            ours = time_replay(stream, StagedCall(library, stream, signature, bind(signature, tensors.inputs)))
            figures = [f"{ours.median * 1e6:,.1f} us"]
            if trial.operator:
                figures.append(_against_copy(stream, tensors, ours, megabytes << 20))
            figures.append(_against_torch(stream, trial, tensors.inputs, ours))
        yield f"time  {trial.function or trial.name}: {'; '.join(figures)}"

    def _checked(self, trial: Trial, tensors: Tensors, note: str = "") -> Finding:
        """The graph comes first, so that the copy of the constants happens during a capture."""
        module = self._module(trial.module)
        signature, library = manifest_of(module).function(trial.function), library_of(module)
        for way, shift in (("as a graph", 0), ("directly", 0), ("on unaligned tensors", 1)):
            arguments = bind(signature, tensors.inputs)
            with library.stream() as stream:
                call = StagedCall(library, stream, signature, arguments, shift=shift)
                call.poison()
                if way == "as a graph":
                    with stream.captured(call.enqueue) as replay:
                        replay()
                        call.finish()
                else:
                    call.run()
            actual = {port.name: y for port, y in zip(signature.outputs, arguments.outputs, strict=True)}
            if _identical(actual, tensors.expected):  # far quicker than measuring distances
                outcome = "identical"
            elif fault := first_mismatch(actual, tensors.expected, tensors.allowed):
                return Finding("FAIL", trial.name + note, f"run {way}, {fault}")
            else:
                outcome = agreement([(actual, tensors.expected)])
        return Finding("ok", trial.name + note, outcome)


def _identical(actual: Arrays, expected: Arrays) -> bool:
    return all(np.array_equal(actual[name], values) for name, values in expected.items())


def _repeated(tensors: Tensors, size: int) -> Tensors:
    times = -(-size // _total_bytes(tensors.inputs))
    groups = (tensors.inputs, tensors.expected, tensors.allowed)
    return Tensors(*({k: np.concatenate([x] * times) if x.ndim else x for k, x in each.items()} for each in groups))


def _total_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values() if array.ndim)


def _verdict(ratio: float, target: float) -> str:
    return f"target {target:g}: {'met' if ratio >= target else 'MISSED'}"


def _against_copy(stream: Stream, tensors: Tensors, ours: Times, size: int) -> str:
    """Bandwidth counts the bytes read and the bytes written."""
    target, source = stream.buffer("copy target", size), stream.buffer("copy source", size)
    stream.fill(source, 1, size)
    copying = 2 * size / time_enqueued(stream, lambda: stream.copy(target, source, size)).median
    bandwidth = (_total_bytes(tensors.inputs) + _total_bytes(tensors.expected)) / ours.median
    ratio = bandwidth / copying
    return f"{bandwidth / 1e9:,.0f} GB/s, {ratio:.2f} of a device copy's ({_verdict(ratio, BANDWIDTH_TARGET)})"


def _against_torch(stream: Stream, trial: Trial, inputs: Arrays, ours: Times) -> str:
    try:
        if trial.operator:
            theirs, target = torch_peer.time_operator(stream, trial.operator, inputs), OPERATOR_TARGET
        else:
            shape = next((x.shape for x in inputs.values()), ())
            theirs, target = torch_peer.time_network(stream, trial.name, shape), NETWORK_TARGET
    except torch_peer.Absent as reason:
        return f"no PyTorch time, as {reason}"
    ratio = theirs.median / ours.median
    return f"PyTorch {theirs.median * 1e6:,.1f} us, so {ratio:.2f} times as fast ({_verdict(ratio, target)})"


def sanitized(arguments: Sequence[str]) -> Iterator[Finding]:
    """Run `opkiln` with these arguments under each of compute-sanitizer's tools."""
    sanitizer = find_cuda_tool("compute-sanitizer", "for --sanitize")
    for tool in SANITIZER_TOOLS:
        # The launcher asks whether a context is current, and the answer no is an API error to the sanitizer.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [sanitizer, *options, sys.executable, "-m", "opkiln", *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        report = [line for line in done.stdout.splitlines() if not line.startswith("ok ")]
        yield Finding("FAIL", tool, "\n".join(report)) if done.returncode else Finding("ok", tool, "no errors")
