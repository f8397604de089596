"""Plans one workspace: buffers that are never alive together share their bytes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Block


def aligned(size: int) -> int:
    return size + -size % WORKSPACE_ALIGNMENT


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


def _first_fit(blocks: Sequence[Block], priority: Callable[[Block], tuple[int, ...]]) -> list[Block]:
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


_PRIORITIES: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.first_step),
    lambda block: (-block.size * (block.last_step - block.first_step + 1),),
    lambda block: (block.first_step - block.last_step, -block.size),
    lambda block: (block.first_step, -block.size),
    lambda block: (-block.last_step, -block.size),
    lambda block: (block.first_step % 2, -block.size),  # a chain's buffers take turns between two places
)


def plan(blocks: Sequence[Block]) -> list[Block]:
    """The same blocks with offsets. No one order of placing is best, so orders are tried until one wastes little."""
    plans, floor = [], most_alive(blocks)
    for priority in _PRIORITIES:
        plans.append(_first_fit(blocks, priority))
        if extent(plans[-1]) <= 1.02 * floor:
            break
    return min(plans, key=extent)
