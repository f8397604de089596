"""The one interface of kernel families."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from opkiln.schedules.keys import Keyed
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Problem, Workload
from opkiln.schedules.sizes import Size
from opkiln.targets.machines import Machine

# TVM's own classes, which have no type annotations.
PrimFunc = Any
Stmt = Any
Schedule = Any
Tensor = Any  # of a tensor expression

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Tasks:
    """A kernel runs any range [begin, end) of `count` tasks, at least `grain` long. Ranges never share output."""

    count: Size
    grain: int = 1  # multiples of it waste nothing
    in_row_order: bool = False  # the tasks share out the output's pixels evenly and in order, so bands can be run
    for_bands: "Tasks | None" = None  # the same work in row order, as further tasks that are numbered from `count` on

    @property
    def in_bands(self) -> "Tasks":
        """Those that a band's calls count in."""
        return self.for_bands or self


class Knobs(Protocol):
    """A frozen dataclass of ints, bools and strings."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


class KnobSpace(ABC):
    """The settings among which the tuner chooses. Each subclass names its own kinds of workload, machine and knobs."""

    name: ClassVar[str]

    @abstractmethod
    def default_knobs(self, workload: Any, machine: Any) -> Any: ...

    def candidate_knobs(self, workload: Any, machine: Any) -> Iterator[Any]:
        """Every setting worth measuring, the likeliest first. A tuning record outside these is stale."""
        yield self.default_knobs(workload, machine)


class Family(KnobSpace):
    """A way to schedule one kind of workload."""

    solves: ClassVar[type[Problem]] = Problem
    takes_open_sizes: ClassVar[bool] = False

    def why_not(self, workload: Workload, machine: Any) -> str | None:
        """The reason to decline a workload of the kind that it solves, if there is one."""
        return None

    @abstractmethod
    def tasks(self, workload: Workload, machine: Any, knobs: Any) -> Tasks: ...

    def pack(self, workload: Workload, machine: Any, knobs: Any, weights: np.ndarray) -> np.ndarray:
        """The problem's constant weights in the order and type in which the kernel reads them."""
        return weights

    def knobs_for_weights(self, workload: Workload, knobs: Any, weights: Callable[[], np.ndarray]) -> Any:
        """With those knobs set that depend on the constant weights' values."""
        return knobs

    def knobs_sharing(self, workload: Workload, machine: Any, other: "Kernel") -> Any:
        """The best knobs that pack the same weights as another kernel of the family does, if there are any."""
        return None

    def packing(self, kernel: "Kernel") -> Packing | None:
        """What `pack` makes, if other machines' kernels could read it."""
        return None

    @abstractmethod
    def schedule(self, workload: Workload, machine: Any, knobs: Any) -> PrimFunc:
        """The scheduled function. On a CPU it takes the pointers, the open sizes, then int64 begin and end."""

    def use_instructions(self, workload: Workload, machine: Any, body: Stmt) -> Stmt:
        """Replace the loops that `schedule` marked, now that buffers are flat."""
        return body


@dataclass(frozen=True)
class Tunable:
    """What a tuning file can hold other knobs for: a kernel, or a chain of bands."""

    family: type[KnobSpace]
    workload: Keyed
    machine: Machine
    knobs: Knobs

    def knobs_of(self, kind: type[_Kind]) -> _Kind:
        """For a caller that knows the family."""
        assert isinstance(self.knobs, kind)
        return self.knobs


@dataclass(frozen=True)
class Kernel(Tunable):
    """All that decides a kernel's code. It is hashable and can be sent to another process."""

    family: type[Family]
    workload: Workload

    @property
    def tasks(self) -> Tasks:
        return self.family().tasks(self.workload, self.machine, self.knobs)

    @property
    def packing(self) -> Packing | None:
        return self.family().packing(self)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return self.family().pack(self.workload, self.machine, self.knobs, weights)

    def schedule(self) -> PrimFunc:
        return self.family().schedule(self.workload, self.machine, self.knobs)
