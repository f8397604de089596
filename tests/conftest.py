import os
import signal
import tempfile

import pytest
from support.needs import lacks_of, parameters_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it must be set before onnxruntime is imported
os.environ["OPKILN_CACHE_MB"] = "0"  # a fault that a test plants in the compiler must not meet a cached module
# zig takes seconds to compile each C library, so its cache outlasts the tests' own.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", os.path.expanduser("~/.cache/zig"))

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the golden files of generated text")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Python and a C compiler are enough to run the tests: one that needs more is skipped before it starts."""
    if reasons := lacks_of(item):
        pytest.skip("; ".join(reasons))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has everything but a GPU, so any other skip fails there."""
    report = yield
    needs_a_gpu = "gpu" in (*item.fixturenames, *parameters_of(item))
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail") and not needs_a_gpu:
        report.outcome, report.longrepr = "failed", f"only GPU tests may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keep compiled operators out of the user's cache, and the user's out of the tests."""
    with tempfile.TemporaryDirectory(prefix="opkiln-cache-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.delenv("OPKILN_CACHE_DIR", raising=False)
        yield
