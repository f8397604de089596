"""What a search shows while it runs: a bar in a terminal, and a line now and then in a log."""

import math
import sys
import time

from opkiln.cli.progress import shows_bar
from opkiln.codegen.settings import Progress

_LOG_SECONDS = 5.0


class Display:
    def __init__(self, bar: Progress, started: float, seconds: float) -> None:
        self._bar, self._started, self._seconds = bar, started, seconds
        self._stage, self._logged = "Starting", -math.inf

    def announce(self, stage: str) -> None:
        self._stage, elapsed = stage, time.monotonic() - self._started
        self._show(stage)
        if not shows_bar() and elapsed >= self._logged + _LOG_SECONDS:
            print(f"opkiln: {elapsed:.0f} of {self._seconds:g} s: {stage}", file=sys.stderr, flush=True)
            self._logged = elapsed

    def progress(self, doing: str, done: int, total: int) -> None:
        """Of a piece of work within the stage."""
        self._show(f"{self._stage} ({doing.lower()} {done}/{total})")

    def _show(self, text: str) -> None:
        self._bar(text, int(time.monotonic() - self._started), math.ceil(self._seconds))
