"""Running a microcontroller's code on one of QEMU's boards, which also counts its instructions."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from opkiln.errors import Error, InvalidArgument
from opkiln.targets.machines import Board
from opkiln.targets.runners.base import ProcessExit, Runner, TimedOut
from opkiln.targets.runners.harness import Harness
from opkiln.targets.runners.jobs import Invocation, Result
from opkiln.targets.tools import find_tool

_USAGE = re.compile(r"^opkiln-board (\d+) (\d+)$", re.MULTILINE)
_NO_DEVICES = ("-nodefaults", "-display", "none", "-semihosting-config", "enable=on,target=native")


@dataclass(frozen=True)
class Usage:
    """Of one call. Instructions are no cycles, and their count is good to one tick of the board's clock."""

    instructions: int
    stack_bytes: int


class BoardRunner(Runner):
    """Full-system emulation with semihosting. The emulated clock advances one nanosecond for each instruction."""

    def __init__(self, board: Board) -> None:
        self.board, self.place = board, f"under QEMU (-machine {board.name})"
        self._printed = ""

    @property
    def processor_name(self) -> str:
        return f"QEMU {self.board.name}"

    def require_timing(self) -> None:
        raise InvalidArgument(
            "this target runs here only on QEMU's board, whose times measure the emulator and not the processor; "
            "time it in your firmware"
        )

    def require_threads(self, threads: int) -> None:
        if threads > 1:
            raise InvalidArgument("a microcontroller's module runs on one thread; leave threads out")

    def measure(self, harness: Harness, call: Invocation) -> tuple[Result, Usage]:
        (result,) = self.run(harness, [call])
        ((ticks, stack_bytes),) = _USAGE.findall(self._printed)
        return result, Usage(int(ticks) * 10**9 // self.board.hertz, int(stack_bytes))

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        name = harness.architecture.emulator
        qemu = find_tool([name], name, f"to run {harness.target} code on this machine")
        command = [qemu, "-machine", self.board.name, *_NO_DEVICES, "-icount", "shift=0", "-kernel", str(harness.path)]
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            Path(folder, "job").write_bytes(job)
            (answer := Path(folder, "answer")).touch()
            try:
                done = subprocess.run(
                    command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=time_limit
                )
            except subprocess.TimeoutExpired:
                raise TimedOut(f"the program did not finish within {time_limit:g} s {self.place}") from None
            except OSError as error:
                raise Error(f"cannot start {qemu}: {error.strerror}") from error
            self._printed = done.stderr.decode(errors="replace")
            return ProcessExit(done.returncode, answer.read_bytes(), _USAGE.sub("", self._printed))
