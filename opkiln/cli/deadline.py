"""Ending a run on time, whatever it is waiting for."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_AGAIN_SECONDS = 0.5  # an exception that lands in a finalizer is dropped, so the alarm repeats


class _OutOfTime(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def cut_off_at(moment: float) -> Iterator[None]:
    """Leave the block when `time.monotonic()` reaches the moment. It works only in the main thread."""
    if not hasattr(signal, "setitimer"):  # on Windows, what is under way is waited for
        yield
        return

    def ring(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    with suppress(_OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_REAL, max(moment - time.monotonic(), 1e-3), _AGAIN_SECONDS)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
