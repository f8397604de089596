"""Kernels that can run band by band: which rows each reads of the others' results, and how many of those a band holds.

A result is counted in lines, the longest pieces of which every kernel takes a whole number.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from opkiln.codegen.lowering.launches import Launch
from opkiln.codegen.lowering.memory import aligned
from opkiln.codegen.lowering.placer import RowReach
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.program import Held, Read
from opkiln.schedules.sizes import Size, ceil_div, exact_quotient, is_open, least, most


@dataclass(frozen=True)
class Link:
    """One kernel of a chain."""

    launch: Launch
    unit: int  # bands are cut at multiples of this many rows, and an image's last part takes the rest
    reads: tuple[Read, ...]
    held: Held

    def band_bytes(self, rows: int) -> int:
        """At most, of its result in a band of that many rows of the last kernel."""
        held = self.held
        return aligned((ceil_div(rows * held.rate, held.per_rows) + held.slack) * most(held.line_bytes))


def tasks_in_row(launch: Launch) -> Size:
    """0 if the kernel's tasks cannot be told apart by rows."""
    (images, rows), tasks = launch.job.rows, launch.kernel.tasks.in_bands
    each = exact_quotient(tasks.count, images * rows) or 0
    return each if tasks.in_row_order and (tasks.grain == 1 or least(each * rows) >= tasks.grain) else 0


def fewest_rows(launch: Launch) -> int:
    """That the kernel can run on their own."""
    return ceil_div(launch.kernel.tasks.in_bands.grain, max(least(tasks_in_row(launch)), 1))


def _whole_number(size: Size, part: Size) -> int | None:
    quotient = exact_quotient(size, part)
    return None if is_open(quotient) else quotient


def _lies_in_order(place: Place, reach: RowReach, made: Place) -> bool:
    """Whether a view of a result keeps its images, and all of one row lies before the next."""
    inner = sum(
        (extent - 1) * step for extent, step in [*zip(place.shape, place.strides, strict=True)][reach.axis + 1 :]
    )
    same_images = place.shape[0] == made.shape[0] and (made.shape[0] == 1 or place.strides[0] == made.strides[0])
    is_flat = all(extent == 1 for extent in place.shape[1 : reach.axis]) and min(map(least, place.strides)) >= 0
    return place == made or (same_images and is_flat and least(place.strides[reach.axis] - inner) > 0)


def _lines(
    stage: int, launch: Launch, views: Sequence[tuple[Place, RowReach | None]]
) -> tuple[Held, list[Read]] | None:
    """How a kernel's result is cut into lines, and those that each view of it reads."""
    made, own = launch.job.reaches[-1]
    reaches = [(place, reach) for place, reach in views if reach and _lies_in_order(place, reach, made)]
    is_whole = made.offset == 0 and made.shape[0] * made.strides[0] * made.dtype.bytes == made.buffer.size
    if own is None or len(reaches) < len(views) or not is_whole:
        return None
    line = min((place.strides[reach.axis] for place, reach in [(made, own), *reaches]), key=most)
    lines, in_row = exact_quotient(made.strides[0], line), _whole_number(made.strides[own.axis], line)
    reads = []
    for place, reach in reaches:
        step, start = _whole_number(place.strides[reach.axis], line), _whole_number(place.offset, line)
        if step is None or start is None:
            return None
        reads.append(Read(stage, reach.stride * step, reach.extent * step, reach.above * step - start))
    if lines is None or in_row is None:
        return None
    return Held(lines, own.stride * in_row, line * made.dtype.bytes), reads


@dataclass(frozen=True)
class _Range:
    """For a band from row `begin` to row `end` of the last kernel: from rate * begin - before to rate * end + after."""

    rate: Fraction
    before: Fraction
    after: Fraction

    def read_by(self, read: Read) -> "_Range":
        before = self.before * read.stride + most(read.above)
        return _Range(self.rate * read.stride, before, (self.after - 1) * read.stride + read.extent - least(read.above))


def _is_passed_on(maker: Link, reader: Link, read: Read) -> bool:
    """Whether a reader takes exactly the rows that were just made, so that no band needs those of the one before."""
    same_rows = maker.launch.job.rows == reader.launch.job.rows and reader.unit % maker.unit == 0
    return same_rows and read == Read(read.stage, maker.held.lines_in_row, maker.held.lines_in_row, 0)


def _with_scratch(links: list[Link]) -> list[Link] | None:
    """With how much of each result a band holds, and where. Results that are passed on take turns in their slots."""
    ranges, passed_to = {len(links) - 1: _Range(Fraction(1), Fraction(0), Fraction(0))}, {}
    for stage, link in reversed(list(enumerate(links[:-1]))):
        readers = [(i, read) for i, reader in enumerate(links) for read in reader.reads if read.stage == stage]
        needed, in_row = [ranges[i].read_by(read) for i, read in readers], link.held.lines_in_row
        if len(rates := {each.rate for each in needed}) != 1:
            return None
        if len(readers) == 1 and _is_passed_on(link, links[readers[0][0]], readers[0][1]):
            passed_to[stage] = readers[0][0]
        rounding = 0 if stage in passed_to else (2 * link.unit - 1) * in_row - 1
        before, after = max(each.before for each in needed) + rounding, max(each.after for each in needed) + rounding
        ranges[stage] = _Range((rate := rates.pop()) / in_row, before / in_row, after / in_row)
        held = replace(link.held, rate=rate.numerator, per_rows=rate.denominator, slack=math.ceil(before + after))
        links[stage] = replace(link, held=held)
    busy_until: dict[int, int] = {}  # for each slot that is shared, which has the number of its first stage
    for stage, link in enumerate(links[:-1]):
        slot = stage
        if stage in passed_to:
            slot = next((slot for slot, last in busy_until.items() if last < stage), stage)
            busy_until[slot] = passed_to[stage]
        links[stage] = replace(link, held=replace(link.held, slot=slot))
    return links


def linked(chain: Sequence[Launch]) -> list[Link] | None:
    """For kernels in row order, of whose results only the last is used elsewhere. None if they cannot run by bands."""
    links: list[Link] = []
    reads: dict[int, list[Read]] = defaultdict(list)
    for stage, launch in enumerate(chain):
        result = launch.places[-1].buffer
        uses = [(i, use) for i, each in enumerate(chain) for use in each.job.reaches[:-1] if use[0].buffer is result]
        cut = (Held(), []) if launch is chain[-1] else _lines(stage, launch, [use for _, use in uses])
        if cut is None or any(reader <= stage for reader, _ in uses):
            return None
        for (reader, _), read in zip(uses, cut[1], strict=True):
            reads[reader].append(read)
        link = Link(launch, fewest_rows(launch), tuple(reads[stage]), cut[0])
        for read in link.reads:
            coarser = replace(link, unit=math.lcm(link.unit, links[read.stage].unit))
            link = coarser if _is_passed_on(links[read.stage], coarser, read) else link
        links.append(link)
    return _with_scratch(links)


def scratch_for(links: Sequence[Link], rows: int) -> int:
    """For a band of that many rows of the last kernel."""
    slots: dict[int, int] = defaultdict(int)
    for link in links[:-1]:
        slots[link.held.slot] = max(slots[link.held.slot], link.band_bytes(rows))
    return sum(slots.values())
