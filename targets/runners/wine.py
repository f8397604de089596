"""Running Windows programs under Wine, on this machine's own processor."""

import os
import subprocess
import tempfile
from pathlib import Path

from opkiln.errors import Error
from opkiln.targets import host
from opkiln.targets.runners.base import GRACE_SECONDS, ProcessExit, Runner, TimedOut
from opkiln.targets.runners.harness import Harness
from opkiln.targets.tools import find_tool


class WineRunner(Runner):
    place = "under Wine"

    def __init__(self) -> None:
        self.command = find_tool(["wine", "wine64"], "wine wine64", "to run Windows code on this machine")

    @property
    def processor_name(self) -> str:
        return host.host_processor().name

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        return self.start(harness.path, job, time_limit)

    def start(self, program: Path, standard_input: bytes, time_limit: float) -> ProcessExit:
        """Wine's server ends by itself some seconds after the last program, so jobs in a row share one."""
        # It inherits the streams, and a pipe would not end until it does.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                done = subprocess.run(
                    [self.command, program],
                    input=standard_input,
                    stdout=output,
                    stderr=errors,
                    env=_environment(),
                    timeout=time_limit + GRACE_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise TimedOut(f"the program did not finish within {time_limit:g} s") from None
            except OSError as error:
                raise Error(f"cannot start Wine: {error}") from error
            output.seek(0)
            errors.seek(0)
            return ProcessExit(done.returncode, output.read(), errors.read().decode(errors="replace"))


def _environment() -> dict[str, str]:
    """Unless $WINEPREFIX names one, the prefix is opkiln's own. Making it must open no window and add to no menu."""
    variables = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
    if not variables.get("WINEPREFIX"):
        (folder := host.cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        variables["WINEPREFIX"] = str(folder.absolute() / "wine")
    return variables | {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="}
