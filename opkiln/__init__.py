"""An ahead-of-time compiler from operators and models to C libraries that need no runtime."""

from opkiln.errors import Error

__all__ = ["Error"]
