"""An ahead-of-time compiler from operators and models to C libraries that need no runtime."""

from opkiln import ops
from opkiln.building import build
from opkiln.errors import Error
from opkiln.graph import Graph
from opkiln.module import Module, load

__all__ = ["Error", "Graph", "Module", "build", "load", "ops"]
