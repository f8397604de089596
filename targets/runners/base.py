"""The interface of all runners, and the ways in which a job can fail."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from opkiln.errors import Error, InvalidArgument
from opkiln.targets.runners.harness import Harness
from opkiln.targets.runners.jobs import Invocation, Result, Timing, decode_answer, encode_job

DEFAULT_TIME_LIMIT = 600.0
GRACE_SECONDS = 60.0  # the harness ends itself at its limit; the host waits this much longer for transfers

_FAILURE = re.compile(r"^opkiln-harness (\w+) (\d+) (.*)$", re.MULTILINE)
_GPU = re.compile(r"^opkiln-gpu (.*)$", re.MULTILINE)


class CallFailed(Error):
    """The code under test is at fault, and would fail on another device too. `call` is its index in the job."""

    def __init__(self, message: str, call: int | None = None) -> None:
        super().__init__(message)
        self.call = call


class Crashed(CallFailed):
    """A signal, or an access outside a buffer."""


class TimedOut(CallFailed):
    """The job ran past its time limit."""


class DeviceLost(Error):
    """The device could not be reached, or went away during a job."""


@dataclass(frozen=True)
class ProcessExit:
    status: int
    output: bytes
    errors: str


class Runner(AbstractContextManager["Runner"]):
    """Somewhere to run a harness. Up to `concurrency` threads may call `run` at once without disturbing its times."""

    place: str  # for messages: "on this machine", "under QEMU"
    lost: Sequence[str] = ()  # one line for each time that a job had to move to another device
    _gpu_name: str | None = None

    @property
    @abstractmethod
    def processor_name(self) -> str:
        """Of the CPU."""

    @property
    def device_name(self) -> str:
        """What tuning records measured here are keyed by: the GPU once a job has run on one, and else the CPU."""
        return self._gpu_name or self.processor_name

    @property
    def concurrency(self) -> int:
        return 1

    def require_timing(self) -> None:
        """Raise unless times measured here mean something."""
        return

    def require_threads(self, threads: int) -> None:
        """Raise unless a call can have that many here."""
        return

    def run(
        self,
        harness: Harness,
        calls: Sequence[Invocation],
        timing: Timing | None = None,
        time_limit: float = DEFAULT_TIME_LIMIT,
    ) -> list[Result]:
        """Make each call once in one process, and then time them if asked. The limit is for the whole job."""
        if timing:
            self.require_timing()
        self.require_threads(max((call.threads for call in calls), default=1))
        ended = self._execute(harness, encode_job(calls, harness.symbols, timing, time_limit), time_limit)
        if gpu := _GPU.search(ended.errors):
            self._gpu_name = gpu[1]
        results = decode_answer(ended.output, calls, timing, harness.timer_count) if ended.status == 0 else None
        if results is None:
            raise self._explain(ended, harness, calls, time_limit)
        return results

    def close(self) -> None:
        """End connections and remove temporary files."""
        return

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        """Run the harness with the job on its standard input."""

    def _explain(self, ended: ProcessExit, harness: Harness, calls: Sequence[Invocation], time_limit: float) -> Error:
        failure = _FAILURE.search(ended.errors)
        if failure is None:
            # A shell reports a signal as 128 plus its number, and Python as its negative.
            signal = -ended.status if ended.status < 0 else ended.status - 128
            if signal > 0:
                hint = "; the machine may be out of memory" if signal == 9 else ""
                return Crashed(f"the program was ended by signal {signal} {self.place}{hint}")
            return Error(f"the program failed with status {ended.status} {self.place}: {ended.errors.strip()}")
        kind, index, detail = failure[1], min(int(failure[2]), len(calls) - 1), failure[3]
        symbol = calls[index].symbol
        if kind == "crashed":
            return Crashed(f"{symbol} crashed {self.place}: it {detail}", index)
        if kind == "timeout":
            return TimedOut(f"{symbol} did not finish within {time_limit:g} s {self.place}", index)
        if kind == "unsupported" and self._gpu_name:
            return InvalidArgument(
                f"{symbol} has no code for the {self._gpu_name} {self.place}; give that GPU's architecture in --arch"
            )
        if kind == "unsupported":
            return InvalidArgument(
                f"{symbol} cannot run {self.place}: the processor lacks instructions of the target {harness.target}; "
                "build for an older instruction set, or for x86-64 or arm64, which choose at run time"
            )
        return Error(f"{symbol} could not be run {self.place}: {detail}")
