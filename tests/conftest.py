import os
import tempfile

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it must be set before onnxruntime is imported


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the golden files of generated text")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keep compiled operators out of the user's cache, and the user's out of the tests."""
    with tempfile.TemporaryDirectory(prefix="opkiln-cache-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.delenv("OPKILN_CACHE", raising=False)
        yield
