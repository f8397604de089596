"""An ahead-of-time compiler from operators and models to C libraries that need no runtime."""

import contextlib
import pkgutil
import typing

from opkiln.codegen.lock import BUILD_LOCK
from opkiln.errors import Error

if typing.TYPE_CHECKING:
    from opkiln import ops
    from opkiln.building import build
    from opkiln.quantizing.entry import quantize
    from opkiln.runtime.module import Module, load
    from opkiln.runtime.state import State
    from opkiln.session import InferenceSession
    from opkiln.user_graph import UserGraph as Graph
    from opkiln.user_operator import operator

__all__ = ["Error", "Graph", "InferenceSession", "Module", "State", "build", "load", "operator", "ops", "quantize"]

# Names are imported on first use, so that the command starts, and can take Ctrl-C, without waiting for them.
_HOMES = {
    "Graph": "opkiln.user_graph:UserGraph",
    "InferenceSession": "opkiln.session:InferenceSession",
    "Module": "opkiln.runtime.module:Module",
    "State": "opkiln.runtime.state:State",
    "build": "opkiln.building:build",
    "load": "opkiln.runtime.module:load",
    "operator": "opkiln.user_operator:operator",
    "ops": "opkiln.ops:",
    "quantize": "opkiln.quantizing.entry:quantize",
}


def __getattr__(name: str) -> typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    # A child that is forked during the import could never finish it. Only the compiler's takes long.
    with BUILD_LOCK if name in ("InferenceSession", "build", "operator", "quantize") else contextlib.nullcontext():
        return globals().setdefault(name, pkgutil.resolve_name(_HOMES[name]))


def __dir__() -> list[str]:
    return __all__
