"""Plans one workspace: buffers that are never alive together share their bytes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from typing import NamedTuple

from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Block
from opkiln.schedules.sizes import Size, least, maximum, most, rounded_up

Priority = Callable[[Block], tuple[int, ...]]  # the least is placed first


class Overlap(NamedTuple):
    """A step's output may share bytes with its input if it starts at least this far below it, or above it."""

    below: int
    above: int


Overlaps = Mapping[tuple[int, int], Overlap]  # by the numbers of the input's block and the output's


def aligned(size: Size) -> Size:
    return rounded_up(size, WORKSPACE_ALIGNMENT)


def extent(blocks: Sequence[Block]) -> int:
    return max((block.offset + block.size for block in blocks), default=0)


def alive_by_step(blocks: Sequence[Block], overlaps: Overlaps | None = None) -> list[int]:
    """The bytes that each step needs."""
    changes = [0] * (2 + max((block.last_step for block in blocks), default=0))
    for block in blocks:
        changes[block.first_step] += block.size
        changes[block.last_step + 1] -= block.size
    alive = [*accumulate(changes)]
    for (x, y), (below, above) in (overlaps or {}).items():
        source, target = blocks[x].size, blocks[y].size
        together = min(max(source + below, target), max(target + above, source))
        alive[blocks[y].first_step] -= max(source + target - together, 0)
    return alive


def most_alive(blocks: Sequence[Block], overlaps: Overlaps | None = None) -> int:
    """The most bytes alive at one step, which no plan can beat."""
    return max(alive_by_step(blocks, overlaps))


def _first_fit(blocks: Sequence[Block], priority: Priority, overlaps: Overlaps) -> list[Block]:
    def barred(number: int, other: int) -> tuple[int, int]:
        """The offsets between which a block would collide with one that is placed."""
        start, before, after = placed[other].offset, blocks[number].size, blocks[other].size
        below, above = overlaps.get((other, number)) or overlaps.get((number, other), (after, before))[::-1]
        return start - min(before, below), start + min(after, above)

    placed: dict[int, Block] = {}
    alive_at: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(blocks)), key=lambda number: priority(blocks[number])):
        block, offset = blocks[number], 0
        steps = range(block.first_step, block.last_step + 1)
        neighbours = {other for step in steps for other in alive_at[step]}
        for low, high in sorted(barred(number, other) for other in neighbours):
            if offset <= low:
                break
            offset = max(offset, high)
        placed[number] = replace(block, offset=offset)
        for step in steps:
            alive_at[step].append(number)
    return [placed[number] for number in range(len(blocks))]


_PRIORITIES: tuple[Priority, ...] = (
    lambda block: (-block.size, block.first_step),
    lambda block: (-block.size * (block.last_step - block.first_step + 1),),
    lambda block: (block.first_step - block.last_step, -block.size),
    lambda block: (block.first_step, -block.size),
    lambda block: (-block.last_step, -block.size),
    lambda block: (block.first_step % 2, -block.size),  # a chain's buffers take turns between two places
)


def alive_in(blocks: Sequence[Block], steps: Collection[int]) -> list[Block]:
    return [block for block in blocks if any(block.first_step <= step <= block.last_step for step in steps)]


def extent_with_scratch(blocks: Sequence[Block], scratch: Mapping[int, int]) -> int:
    return max(extent(blocks), extent(alive_in(blocks, scratch)) + max(scratch.values(), default=0))


def plan(
    blocks: Sequence[Block], scratch: Mapping[int, int] | None = None, overlaps: Overlaps | None = None
) -> list[Block]:
    """The same blocks with offsets. No one order of placing is best, so orders are tried until one wastes little.

    `scratch` has the bytes that some steps need besides. They lie above every block that is alive in any such step.
    `overlaps` are used only at steps that would otherwise need more than the fullest.
    """
    scratch = scratch or {}
    beside, most_scratch = set(alive_in(blocks, scratch)), max(scratch.values(), default=0)

    size = partial(extent_with_scratch, scratch=scratch)

    def beside_first(priority: Priority) -> Priority:
        return lambda block: (block not in beside, *priority(block))

    floor, alive = max(most_alive(blocks, overlaps), most_alive(list(beside)) + most_scratch), alive_by_step(blocks)
    needed = {pair: each for pair, each in (overlaps or {}).items() if alive[blocks[pair[1]].first_step] > floor}
    plans, priorities = [], (*_PRIORITIES, *map(beside_first, _PRIORITIES if beside else ()))
    for allowed, priority in product((needed, overlaps) if overlaps else ({},), priorities):
        plans.append(_first_fit(blocks, priority, allowed))
        if size(plans[-1]) <= 1.02 * floor:
            break
    return min(plans, key=size)


def plan_in_slots(blocks: Sequence[Block]) -> tuple[list[int], list[Size]]:
    """For open sizes, which leave no gaps to fill: each block's slot, and each slot's size. The slots lie in a row."""
    sizes: list[Size] = []
    busy: list[int] = []  # a bit for each step
    slots = [0] * len(blocks)
    for number in sorted(range(len(blocks)), key=lambda number: -most(blocks[number].size)):
        block = blocks[number]
        steps = (2 << block.last_step) - (1 << block.first_step)
        free = [slot for slot, taken in enumerate(busy) if not taken & steps]
        slot = next((slot for slot in free if least(sizes[slot] - block.size) >= 0), free[0] if free else len(sizes))
        if slot == len(sizes):
            sizes, busy = [*sizes, 0], [*busy, 0]
        slots[number], sizes[slot], busy[slot] = slot, maximum(sizes[slot], block.size), busy[slot] | steps
    return slots, sizes
