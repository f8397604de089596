"""Where a search gets the programs that it runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from opkiln.checking.differences import Arrays
from opkiln.targets.runners import Runner
from opkiln.tuning.experiments import Experiment
from opkiln.tuning.sites import Pick, Plan, Site


@dataclass(frozen=True)
class Part:
    """A function that runs layers with default knobs, and keeps every tensor. Tensors are numbered, and are bytes."""

    given: Arrays  # by their numbers, in the order of its inputs
    written: Sequence[int]


@dataclass(frozen=True)
class Alone:
    """A function of one kernel. Its result is a view of its only output, which is the tensor `written`."""

    read: Sequence[int]
    written: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes, as is the offset
    offset: int
    rounding: float  # by how much of their size floats may differ from the default kernel's


class Stock(ABC):
    """A subject's functions, in versions that take other knobs."""

    runner: Runner
    target: str  # as records name it
    build_flags: Sequence[str]  # with which a build gets the kernels that were tuned
    is_for_gpu: bool
    sites: Sequence[Site]
    feeds: Sequence[Arrays]  # of each function
    parts: Sequence[Part]
    alone: Mapping[Site, Alone]  # of the kernels that can be run apart
    left_out = 0  # how many candidates there are beyond those of the sites

    @abstractmethod
    def compile(self, picks: Sequence[Pick], until: float) -> None:
        """In order, for as long as the clock is short of `until`."""

    @abstractmethod
    def has(self, pick: Pick) -> bool:
        """Whether it can be run."""

    @abstractmethod
    def why_broken(self, pick: Pick) -> str | None:
        """If it has turned out not to compile."""

    @abstractmethod
    def versions(self, plans: Sequence[Plan], profile: bool) -> AbstractContextManager[Experiment]:
        """All functions with default knobs, and then with each plan's."""

    @abstractmethod
    def keeping(self, part: int, feeds: Arrays) -> AbstractContextManager[Experiment]:
        """The function of one of `parts`."""

    @abstractmethod
    def apart(self, picks: Sequence[Pick], feeds: Sequence[Arrays]) -> AbstractContextManager[Experiment]:
        """The function of each one's `alone`."""

    @abstractmethod
    def fault(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays] | None = None) -> str | None:
        """What is wrong with the functions' outputs. It may be quicker given what the default knobs computed."""
