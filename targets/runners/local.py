"""Runners that start the harness as a process of this machine: natively, or under QEMU."""

import subprocess
from collections.abc import Sequence

from opkiln.errors import Error, InvalidArgument
from opkiln.targets import host
from opkiln.targets.runners.base import GRACE_SECONDS, ProcessExit, Runner, TimedOut
from opkiln.targets.runners.harness import Harness
from opkiln.targets.tools import find_tool


class NativeRunner(Runner):
    """A process of its own, so that a crash or a hang costs only the job."""

    place = "on this machine"

    @property
    def processor_name(self) -> str:
        return host.host_processor().name

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        return run_process([str(harness.path)], job, time_limit)


class QemuRunner(Runner):
    """User-mode emulation of any architecture. `model` is one of `qemu-ARCHITECTURE -cpu help`."""

    def __init__(self, model: str = "max") -> None:
        self.model = model
        self.place = f"under QEMU (-cpu {model})"

    @property
    def processor_name(self) -> str:
        return f"QEMU {self.model}"

    def require_timing(self) -> None:
        raise InvalidArgument(
            "this target runs here only under QEMU, whose times measure the emulator and not the processor; "
            "time it on a real device with --ssh HOST, or --tracker HOST:PORT --key KEY"
        )

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        name = harness.architecture.emulator
        qemu = find_tool([name, f"{name}-static"], "qemu-user", f"to run {harness.target} code on this machine")
        return run_process([qemu, "-cpu", self.model, str(harness.path)], job, time_limit)


def run_process(command: Sequence[str], job: bytes, time_limit: float) -> ProcessExit:
    try:
        done = subprocess.run(command, input=job, capture_output=True, timeout=time_limit + GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        raise TimedOut(f"the program did not finish within {time_limit:g} s") from None
    except OSError as error:
        remedy = "if its folder is mounted noexec, set TMPDIR to another"
        raise Error(f"cannot start {command[0]}: {error.strerror}; {remedy}") from error
    return ProcessExit(done.returncode, done.stdout, done.stderr.decode(errors="replace"))
