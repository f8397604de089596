"""Lets a kernel write over the rows of its input that it has done with.

The driver calls it for one band of rows after another, and the output trails the input by enough that no call writes
what it or a later one reads. So the kernels are the usual ones. An output that lies above its input starts at the end.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from opkiln.codegen.lowering.bands import CallMaker, first_task
from opkiln.codegen.lowering.launches import Launch
from opkiln.codegen.lowering.memory import Overlap, aligned
from opkiln.codegen.lowering.placer import RowReach
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.ops.quantized import Lookup
from opkiln.codegen.program import Bands, Call, Pointer, Stage
from opkiln.schedules.cpu.banding import MOST_BANDS_IN_FLASH
from opkiln.schedules.problems import Elementwise, Indexed, Product, Window
from opkiln.schedules.sizes import Shape, is_open, open_sizes, spanned

_LEAST_BAND_BYTES = 256

_Step = TypeVar("_Step")


class _Rows(NamedTuple):
    """Of an operand, in bytes from the start of its buffer."""

    height: int
    start: int
    stride: int
    length: int

    @classmethod
    def of(cls, place: Place, shape: Shape, strides: Shape) -> "_Rows | None":
        """Along the first axis, if the rows lie in order."""
        size = place.dtype.bytes
        length = spanned(shape[1:], strides[1:])
        in_order = min(strides) >= 0 and length <= strides[0]
        return cls(shape[0], place.offset * size, strides[0] * size, length * size) if in_order else None

    def span(self, begin: int, end: int) -> tuple[int, int]:
        return self.start + begin * self.stride, self.start + (end - 1) * self.stride + self.length


@dataclass(frozen=True)
class InPlace:
    launch: Launch
    source: int  # the argument that it may write over
    ranges: tuple[tuple[int, int], ...]  # of tasks
    overlap: Overlap

    @property
    def places(self) -> Sequence[Place]:
        return self.launch.places

    @property
    def buffers(self) -> tuple[Buffer, Buffer]:
        return self.places[self.source].buffer, self.places[-1].buffer

    def step(self, call: CallMaker) -> Call | Bands:
        """One call will do, if the plan has kept the two buffers apart."""
        whole = call(self.launch, {})

        def start(argument: int) -> int:
            pointer, place = whole.arguments[argument], self.places[argument]
            assert isinstance(pointer, Pointer)
            return pointer.offset - place.offset * place.dtype.bytes

        (source, target), distance = self.buffers, start(-1) - start(self.source)
        if not -target.size < distance < source.size:
            return whole
        ranges = self.ranges if distance <= -self.overlap.below else self.ranges[::-1]
        return Bands((Stage.without_scratch(whole, ranges),))


def _rows(launch: Launch, source: int) -> tuple[_Rows | None, _Rows | None, RowReach]:
    """Of the source and of the output, and which of the first a row of the second reads."""
    workload, x, y = launch.kernel.workload, launch.places[source], launch.places[-1]
    problem, epilogue = workload.problem, workload.epilogue
    if isinstance(problem, Elementwise) or (isinstance(problem, Indexed) and problem.rule == Lookup() and not source):
        access = problem.operands[0] if isinstance(problem, Indexed) else epilogue.operands[source]
        return (
            _Rows.of(x, workload.shape, access.strides),
            _Rows.of(y, workload.shape, epilogue.output.strides),
            RowReach(),
        )
    is_side = source >= len(launch.places) - 1 - len(epilogue.operands)
    is_image = isinstance(problem, Product | Window) and y.shape[0] == 1
    if not (is_image and launch.job.reach) or (source and not is_side):
        return None, None, RowReach()
    images = (_Rows.of(place, place.shape[1:], place.strides[1:]) for place in (x, y))
    return next(images), next(images), RowReach() if is_side else launch.job.reach


def _in_place(launch: Launch, source: int) -> InPlace | None:
    (x, y, reach), tasks = _rows(launch, source), launch.kernel.tasks.in_bands
    if not (x and y and tasks.in_row_order) or tasks.count % y.height:
        return None
    each = tasks.count // y.height
    unit = next(rows for rows in range(1, tasks.grain + 1) if rows * each % tasks.grain == 0)
    units = y.height // unit
    if (bands := min(units, MOST_BANDS_IN_FLASH, launch.places[-1].buffer.size // _LEAST_BAND_BYTES)) < 2:
        return None
    cuts = [*(units * band // bands * unit for band in range(bands)), y.height]
    spans = [(x.span(*reach.rows(*band, x.height)), y.span(*band)) for band in pairwise(cuts)]
    below = max(written[1] - read[0] for read, written in spans)
    above = max(read[1] - written[0] for read, written in spans)
    ranges = tuple(pairwise(first_task(launch) + cut * each for cut in cuts))
    return InPlace(launch, source, ranges, Overlap(aligned(max(below, 1)), aligned(max(above, 1))))


def with_in_place(steps: Sequence[_Step], places: Sequence[Sequence[Place]]) -> list[_Step | InPlace]:
    """`places` has those that each step touches."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for number, touched in enumerate(places):
        for place in touched:
            uses[place.buffer].append(number)

    def best(number: int, launch: Launch) -> InPlace | None:
        *read, written = launch.places
        sizes = (size for place in launch.places for size in (place.offset, place.buffer.size))
        if open_sizes(launch.kernel.workload) or is_open(*sizes):
            return None
        ending = [i for i, x in enumerate(read) if x.buffer.space == "workspace" and uses[x.buffer][-2] < number]
        starts = written.buffer.space == "workspace" and uses[written.buffer][0] == number
        found = (_in_place(launch, i) for i in ending if starts and uses[read[i].buffer][-1] == number)
        return max(filter(None, found), key=lambda step: step.buffers[0].size, default=None)

    return [(isinstance(step, Launch) and best(number, step)) or step for number, step in enumerate(steps)]
