"""The one interface of kernel families."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import Size

# TVM's own classes, which have no type annotations.
PrimFunc = Any
Stmt = Any
Schedule = Any
Tensor = Any  # of a tensor expression


@dataclass(frozen=True)
class Tasks:
    """A kernel runs any range [begin, end) of `count` tasks, at least `grain` long. Ranges never share output."""

    count: Size
    grain: int = 1  # multiples of it waste nothing
    in_row_order: bool = False  # the tasks share out the output's pixels evenly and in order, so bands can be run


class Family(ABC):
    """A way to schedule one kind of workload. Knobs are a frozen dataclass of ints, bools and strings."""

    name: ClassVar[str]
    takes_open_sizes: ClassVar[bool] = False

    @abstractmethod
    def why_not(self, workload: Any, machine: Any) -> str | None:
        """The reason to decline a workload, if there is one."""

    @abstractmethod
    def default_knobs(self, workload: Any, machine: Any) -> Any: ...

    def candidate_knobs(self, workload: Any, machine: Any) -> Iterator[Any]:
        """Every setting worth measuring, the likeliest first. A tuning record outside these is stale."""
        yield self.default_knobs(workload, machine)

    @abstractmethod
    def tasks(self, workload: Any, machine: Any, knobs: Any) -> Tasks: ...

    def pack(self, workload: Any, machine: Any, knobs: Any, weights: np.ndarray) -> np.ndarray:
        """The problem's constant weights in the order and type in which the kernel reads them."""
        return weights

    @abstractmethod
    def schedule(self, workload: Any, machine: Any, knobs: Any) -> PrimFunc:
        """The scheduled function. On a CPU it takes the pointers, the open sizes, then int64 begin and end."""

    def use_instructions(self, workload: Any, machine: Any, body: Any) -> Any:
        """Replace the loops that `schedule` marked, now that buffers are flat."""
        return body


@dataclass(frozen=True)
class Kernel:
    """All that decides a kernel's code. It is hashable and can be sent to another process."""

    family: type[Family]
    workload: Workload | Any  # a chain of bands has a record of its own
    machine: Any
    knobs: Any

    @property
    def tasks(self) -> Tasks:
        return self.family().tasks(self.workload, self.machine, self.knobs)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return self.family().pack(self.workload, self.machine, self.knobs, weights)

    def schedule(self) -> PrimFunc:
        return self.family().schedule(self.workload, self.machine, self.knobs)
