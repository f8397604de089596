"""What the launcher needs from a CUDA family, beyond the interface of all families. A task is a thread block."""

from dataclasses import replace
from typing import Any

from opkiln.schedules.kernel import Family
from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import Limit, open_sizes

# Defaults are sized for an H100.
MULTIPROCESSORS = 132
FULL_DEVICE = MULTIPROCESSORS * 2048  # threads that can be resident at once


class GpuFamily(Family):
    """Its knobs include `lanes`, the most elements that one access moves. Packed weights do not depend on it."""

    def narrowed(self, knobs: Any, lanes: int) -> Any:
        """The knobs of a twin for pointers that are less aligned."""
        return replace(knobs, lanes=lanes)

    def halved(self, knobs: Any) -> Any:
        return self.narrowed(knobs, knobs.lanes // 2)

    def choices(self, workload: Workload, knobs: Any) -> list[tuple[Any, list[Limit]]]:
        """Knobs, best first, each with what it needs of the open sizes. The last has one lane, and needs nothing."""
        return [(knobs, []), (self.narrowed(knobs, 1), [])]


def whole_vectors(workload: Workload, lanes: int) -> list[Limit]:
    """What open sizes must meet for every row to hold whole, aligned vectors."""
    epilogue, sources = workload.epilogue, workload.problem.sources(workload.shape)
    sizes = open_sizes((workload.shape[-1], *(access for access, _ in sources), epilogue.operands, epilogue.output))
    return [Limit("a row", size, multiple=lanes) for size in sizes if size % lanes]
