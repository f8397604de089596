"""The errors that a user can cause. Every layer may import this module."""

from collections.abc import Sequence
from dataclasses import dataclass


class Error(Exception):
    """Bad input, or a missing tool. The message names the cause and the way forward."""


class InvalidArgument(Error, ValueError):
    """A shape, type or value that an operator or a command does not accept."""


class PluginError(Error):
    """A mistake in a user's own operator, or in its use. The message starts with the user's file and line."""


class MissingTool(Error):
    """A program that is needed is not installed."""


class WrongResult(Error):
    """The code that was to be timed computes something else."""


@dataclass(frozen=True)
class Blocker:
    """One reason why a model cannot be compiled, in the model's own names."""

    op: str
    node: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.op} {self.node!r}: {self.reason}; {self.remedy}"


class UnsupportedModel(Error):
    """Every blocker of a model at once."""

    def __init__(self, model: str, blockers: Sequence[Blocker], advice: str = "") -> None:
        super().__init__(model, tuple(blockers), advice)
        self.model, self.blockers, self.advice = model, tuple(blockers), advice

    def __str__(self) -> str:
        lines = [f"cannot compile {self.model}:", *(f"  {blocker}" for blocker in self.blockers)]
        return "\n".join([*lines, *self.advice.splitlines()])
