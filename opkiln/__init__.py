"""An ahead-of-time compiler from operators and models to C libraries that need no runtime."""

import contextlib
import importlib
import typing

from opkiln.codegen.lock import BUILD_LOCK
from opkiln.errors import Error

if typing.TYPE_CHECKING:
    from opkiln import ops
    from opkiln.building import build
    from opkiln.graph import Graph
    from opkiln.runtime.module import Module, load

__all__ = ["Error", "Graph", "Module", "build", "load", "ops"]

# Names are imported on first use, so that the command starts, and can take Ctrl-C, without waiting for them.
_HOMES = {"Graph": "graph", "Module": "runtime.module", "build": "building", "load": "runtime.module"}


def __getattr__(name: str) -> typing.Any:
    if name == "ops":
        return importlib.import_module("opkiln.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    # A child that is forked during the import could never finish it. Only the compiler's takes long.
    with BUILD_LOCK if name == "build" else contextlib.nullcontext():
        return globals().setdefault(name, getattr(importlib.import_module(f"opkiln.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
