"""Plans one workspace: buffers that are never alive together share their bytes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Block
from opkiln.schedules.sizes import Size, ceil_div, least, maximum, most

Priority = Callable[[Block], tuple[int, ...]]  # the least is placed first


def aligned(size: Size) -> Size:
    return ceil_div(size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT


def extent(blocks: Sequence[Block]) -> int:
    return max((block.offset + block.size for block in blocks), default=0)


def most_alive(blocks: Sequence[Block]) -> int:
    """The most bytes alive at one step, which no plan can beat."""
    changes: dict[int, int] = defaultdict(int)
    for block in blocks:
        changes[block.first_step] += block.size
        changes[block.last_step + 1] -= block.size
    alive = most = 0
    for step in sorted(changes):
        alive += changes[step]
        most = max(most, alive)
    return most


def _first_fit(blocks: Sequence[Block], priority: Priority) -> list[Block]:
    placed: dict[int, Block] = {}
    alive_at: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(blocks)), key=lambda number: priority(blocks[number])):
        block, offset = blocks[number], 0
        steps = range(block.first_step, block.last_step + 1)
        neighbours = {other for step in steps for other in alive_at[step]}
        for start, size in sorted((placed[other].offset, placed[other].size) for other in neighbours):
            if start - offset >= block.size:
                break
            offset = max(offset, start + size)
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


def plan(blocks: Sequence[Block], scratch: Mapping[int, int] | None = None) -> list[Block]:
    """The same blocks with offsets. No one order of placing is best, so orders are tried until one wastes little.

    `scratch` has the bytes that some steps need besides. They lie above every block that is alive in any such step.
    """
    scratch = scratch or {}
    beside, most_scratch = set(alive_in(blocks, scratch)), max(scratch.values(), default=0)

    def size(placed: Sequence[Block]) -> int:
        return max(extent(placed), extent(alive_in(placed, scratch)) + most_scratch)

    def beside_first(priority: Priority) -> Priority:
        return lambda block: (block not in beside, *priority(block))

    plans, floor = [], max(most_alive(blocks), most_alive(list(beside)) + most_scratch)
    for priority in (*_PRIORITIES, *map(beside_first, _PRIORITIES if beside else ())):
        plans.append(_first_fit(blocks, priority))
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
