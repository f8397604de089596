import os
import shutil
import signal
import tempfile

import pytest

from opkiln.errors import MissingTool

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it must be set before onnxruntime is imported

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These tests read files from outside the project.
collect_ignore_glob = [] if os.environ.get("OPKILN_SHARED") else ["*test_shared_*.py"]


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the golden files of generated text")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): the test starts these programs itself")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Python and a C compiler are enough to run the tests: one that lacks another tool is skipped, except in CI."""
    report = yield
    error = call.excinfo and call.excinfo.value
    while error and not isinstance(error, MissingTool):
        error = error.__context__  # as when pytest.raises expected another message
    if error and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], str(error))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for program in (program for marker in item.iter_markers("needs") for program in marker.args):
        if not shutil.which(program):
            raise MissingTool(f"{program} is not installed")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keep compiled operators out of the user's cache, and the user's out of the tests."""
    with tempfile.TemporaryDirectory(prefix="opkiln-cache-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.delenv("OPKILN_CACHE_DIR", raising=False)
        yield
