import sys

import pytest

from opkiln.codegen.importers import plugins


@pytest.fixture(autouse=True)
def no_operators(monkeypatch):
    """Each test starts as a new process does, and leaves no definition behind."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    tables = (plugins.BY_NAME, plugins.BY_ONNX_NAME, plugins.BY_TFLITE_NAME)
    for table in tables:
        table.clear()
    yield
    for table in tables:
        table.clear()
