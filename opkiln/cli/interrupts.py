"""Ctrl-C and requests to end, as exceptions, so that temporary files are removed on the way out."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opkiln.targets.processes import REQUESTS_TO_END

_DELAY_SECONDS = 0.05  # a signal sent at once would land in the hook, and be dropped again


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def signal_of(interrupt: KeyboardInterrupt) -> int:
    return interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT


def _send(number: int) -> None:
    if sys.platform == "win32":  # where `kill` kills, whatever the signal
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal also counts when it lands in a finalizer or a fork handler, where Python drops exceptions."""
    before, is_ending = sys.unraisablehook, False

    def terminate(number: int, _: object) -> None:
        nonlocal is_ending
        if not is_ending:  # `timeout` signals twice, and the second must not cut the tidying short
            is_ending = True
            raise Terminated(number)

    def repeat(dropped: "sys.UnraisableHookArgs") -> None:
        nonlocal is_ending
        if not isinstance(dropped.exc_value, KeyboardInterrupt):
            return before(dropped)
        is_ending = False
        again = threading.Timer(_DELAY_SECONDS, _send, (signal_of(dropped.exc_value),))
        again.daemon = True
        return again.start()

    # A signal that is ignored, as under nohup, stays so.
    handled = [number for number in REQUESTS_TO_END if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, terminate)
    sys.unraisablehook = repeat
    try:
        yield
    finally:
        sys.unraisablehook = before
        if not is_ending:  # some folders are removed only as the process exits
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
