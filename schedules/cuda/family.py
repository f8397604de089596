"""What the launcher needs from a CUDA family, beyond the interface of all families. A task is a thread block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opkiln.schedules.kernel import Family

# Defaults are sized for an H100.
MULTIPROCESSORS = 132
FULL_DEVICE = MULTIPROCESSORS * 2048  # threads that can be resident at once


class GpuFamily(Family):
    """Its knobs include `lanes`, the most elements that one access moves. Packed weights do not depend on it."""

    def narrowed(self, knobs: Any, lanes: int) -> Any:
        """The knobs of a twin for pointers that are less aligned."""
        return replace(knobs, lanes=lanes)

    def choices(self, workload: Any, knobs: Any, sizes: Mapping[str, str]) -> list[tuple[Any, list[str]]]:
        """Knobs, best first, each with the C conditions that it puts on run-time sizes. The last has one lane."""
        return [(knobs, []), (self.narrowed(knobs, 1), [])]
