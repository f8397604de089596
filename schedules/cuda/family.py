"""What CUDA families have in common, beyond the interface of all families. A task is a thread block."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from opkiln.schedules.addressing import with_variables
from opkiln.schedules.cuda.operands import WorkloadGrid
from opkiln.schedules.kernel import Family, PrimFunc
from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import Limit, Size, is_open, open_sizes
from opkiln.targets.machines import Gpu


class GpuFamily(Family):
    """Its knobs give `threads`, and `lanes`: the most elements in one access, on which no packed weights depend."""

    @abstractmethod
    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: Any) -> None:
        """The work of one block."""

    def schedule(self, workload: Workload, machine: Gpu, knobs: Any) -> PrimFunc:
        bound, sizes = with_variables(workload)
        grid = WorkloadGrid(bound, self.tasks(bound, machine, knobs).count, knobs.threads, sizes)
        self.add_stages(grid, workload, knobs)
        return grid.function()

    def narrowed(self, knobs: Any, lanes: int) -> Any:
        """The knobs of a twin for pointers that are less aligned."""
        return replace(knobs, lanes=lanes)

    def halved(self, knobs: Any) -> Any:
        return self.narrowed(knobs, knobs.lanes // 2)

    def choices(self, workload: Workload, knobs: Any) -> list[tuple[Any, list[Limit]]]:
        """Knobs, best first, each with what it needs of the open sizes. The last has one lane, and needs nothing."""
        return [(knobs, whole_vectors(workload, knobs.lanes)), (self.narrowed(knobs, 1), [])]


def whole_vectors(workload: Workload, lanes: int) -> list[Limit]:
    """What open sizes must meet for every row to hold whole, aligned vectors."""
    epilogue, sources = workload.epilogue, workload.problem.sources(workload.shape)
    sizes = open_sizes((workload.shape[-1], *(access for access, _ in sources), epilogue.operands, epilogue.output))
    return multiples(lanes, sizes)


def whole_part(lanes: int, sizes: Iterable[Size]) -> int:
    """The most of `lanes` that divide each size. Of open ones, a choice asks for `multiples`."""
    return math.gcd(lanes, *(size for size in sizes if not is_open(size)))


def multiples(lanes: int, sizes: Iterable[Size]) -> list[Limit]:
    return [Limit("a row", size, multiple=lanes) for size in dict.fromkeys(sizes) if is_open(size) and size % lanes]
