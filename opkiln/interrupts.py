"""Making Ctrl-C count when it lands in a finalizer or a fork handler, where Python drops exceptions."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_DELAY_SECONDS = 0.05  # a signal sent at once would land in the hook, and be dropped again


@contextmanager
def repeating_dropped_interrupts() -> Iterator[None]:
    before = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if not isinstance(dropped.exc_value, KeyboardInterrupt):
            return before(dropped)
        again = threading.Timer(_DELAY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
        again.daemon = True
        return again.start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = before
