"""Copies that each take a few columns of the same rows, as in a split or a concatenation, take turns by bands.

Their parts share cache lines, so one after the other they would each fetch most of the tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from opkiln.codegen.lowering.bands import MOST_BANDS, Banded, CallMaker
from opkiln.codegen.lowering.launches import Launch
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.program import Bands, Stage
from opkiln.schedules.problems import Elementwise
from opkiln.schedules.sizes import ceil_div, open_sizes
from opkiln.targets.machines import Cpu

_LONGEST_PART = 512  # bytes; longer parts share few of their cache lines


@dataclass(frozen=True)
class Siblings:
    launches: tuple[Launch, ...]
    bands: int

    @property
    def places(self) -> list[Place]:
        return [place for launch in self.launches for place in launch.places]

    def step(self, call: CallMaker) -> Bands:
        rows = self.launches[0].kernel.tasks.count
        ranges = [*pairwise(rows * band // self.bands for band in range(self.bands + 1))]
        return Bands(tuple(Stage.without_scratch(call(launch, {}), ranges) for launch in self.launches))


def _shared_rows(step: Launch | Banded | Job) -> tuple[Buffer, int, bool] | None:
    """For a copy of short pieces of rows: the buffer that holds the whole rows, their number, and if it is read."""
    if not isinstance(step, Launch) or len(step.places) != 2 or not step.kernel.tasks.in_row_order:
        return None
    workload, (source, target) = step.kernel.workload, step.places
    if not isinstance(workload.problem, Elementwise) or len(workload.shape) != 2 or source.buffer is target.buffer:
        return None
    if (
        open_sizes(workload)
        or workload.shape[1] * target.dtype.bytes > _LONGEST_PART
        or source.is_dense == target.is_dense
    ):
        return None
    return (source if target.is_dense else target).buffer, workload.shape[0], target.is_dense


def with_siblings(steps: Sequence[Launch | Banded | Job], machine: Cpu) -> list[Launch | Banded | Job | Siblings]:
    grouped: list[Launch | Banded | Job | Siblings] = []
    for shared, group in groupby(steps, _shared_rows):
        members = list(group)
        copies = tuple(step for step in members if shared and isinstance(step, Launch))
        bands = ceil_div(sum(copy.places[-1].bytes_touched for copy in copies), machine.l1_bytes // 4)
        if shared and len(copies) > 1 and bands > 1:
            grouped.append(Siblings(copies, min(bands, shared[1], MOST_BANDS)))
        else:
            grouped += members
    return grouped
