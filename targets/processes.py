"""What differs among Linux, macOS and Windows for opkiln's own processes."""

import os
import signal
import sys
from collections.abc import Callable

CAN_FORK = sys.platform == "linux"  # macOS has the call, but its system libraries crash in the child
REQUESTS_TO_END = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def register_at_fork(**handlers: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def end_at_once_on_signals() -> None:
    """For a process that has nothing to tidy up: undo the Python handlers that it has, or has inherited."""
    for number in (signal.SIGINT, *REQUESTS_TO_END):
        if number == signal.SIGINT or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
