"""One build at a time, and no fork in the middle of another thread's."""

# Its fork handler takes a lock that a build's own forks need. Imported first, that handler runs after the wait below.
import concurrent.futures.thread  # noqa: F401
import threading

from opkiln.targets.processes import register_at_fork

BUILD_LOCK = threading.RLock()

# A child has only the thread that forked. What another held, of TVM's locks or of half-done imports, would stay locked.
register_at_fork(before=BUILD_LOCK.acquire, after_in_parent=BUILD_LOCK.release, after_in_child=BUILD_LOCK.release)
