"""What CUDA families have in common, beyond the interface of all families. A task is a thread block."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from opkiln.schedules.addressing import with_variables
from opkiln.schedules.cuda.operands import WorkloadGrid
from opkiln.schedules.kernel import Family, PrimFunc
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Elementwise, Indexed, Workload
from opkiln.schedules.sizes import Size, is_open, least, most, open_sizes, with_sizes
from opkiln.targets.machines import Gpu

SHORT_SPAN = 2**30


class GpuFamily(Family):
    """Its knobs give `threads`, and `lanes`: the most elements in one access, on which no packed weights depend."""

    @abstractmethod
    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: Any) -> None:
        """The work of one block."""

    def schedule(self, workload: Workload, machine: Gpu, knobs: Any) -> PrimFunc:
        index_type = "int64" if has_long_indices(workload, knobs) else "int32"
        sizes = dict(zip(open_sizes(workload), with_variables(workload)[1], strict=True))
        bound = with_sizes(workload, lambda size: sizes[size].astype(index_type))
        grid = WorkloadGrid(
            bound, self.tasks(bound, machine, knobs).count, knobs.threads, [*sizes.values()], index_type
        )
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


def short_spans(workload: Workload) -> list[Limit]:
    """What must hold for int32 indices. They need room, as taps and tiles reach past a tensor under a mask."""
    if isinstance(workload.problem, Elementwise | Indexed):
        return []  # they compute the indices of elements that exist, in blocks that divide 2^31
    operands = [*workload.problem.sources(workload.shape), (workload.epilogue.output, workload.shape)]
    spans = (
        sum(n * abs(stride) for n, stride in zip(shape, x.strides, strict=True) if n != 1) for x, shape in operands
    )
    return [Limit("a tensor", span, most=SHORT_SPAN) for span in dict.fromkeys(spans) if most(span) > SHORT_SPAN]


def has_long_indices(workload: Workload, knobs: Any) -> bool:
    """Where a call decides, the choice with one lane takes the long tensors."""
    return any(knobs.lanes == 1 or least(span.size) > span.most for span in short_spans(workload))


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
