"""`tvm.tirx`, imported when it is first used. Shape rules and references need no TVM, which takes seconds to load."""

from importlib import import_module
from typing import Any


class _Deferred:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("tvm.tirx"), name)


tirx = _Deferred()
