"""Kernels that need nothing of each other, in levels that a GPU may run side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from opkiln.codegen.lowering.launches import Launch
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.program import MOST_SIDE_BY_SIDE


@dataclass(frozen=True)
class InLevel:
    """It counts as touching all that its level touches, so that no two of those share their memory."""

    launch: Launch
    places: tuple[Place, ...]
    is_first: bool


def in_levels(steps: Sequence[Launch | Job]) -> Iterator[InLevel | Job]:
    """Nothing moves past a set-up or into a body."""
    for _, run in groupby(steps, type):
        members = list(run)
        yield from (step for step in members if isinstance(step, Job))
        for level in _levels([step for step in members if isinstance(step, Launch)]):
            places = tuple(place for launch in level for place in launch.places)
            yield from (InLevel(launch, places, launch is level[0]) for launch in level)


def _levels(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Each runs as late as it can, which keeps the fewest tensors alive. Levels are counted from the end.

    Kernels that write one tensor write different parts of it, as of a concatenation. Only a state is written again.
    """
    levels: dict[int, list[Launch]] = defaultdict(list)
    read, written = (defaultdict[Buffer, int](int) for _ in range(2))  # the first level that is ahead of every such use
    for launch in reversed(launches):
        *sources, target = (place.buffer for place in launch.places)
        replaced = [target] if target.space == "state" else []
        level = max([read[target], *(written[each] for each in (*sources, *replaced))])
        while len(levels[level]) == MOST_SIDE_BY_SIDE:
            level += 1
        levels[level].insert(0, launch)
        written[target] = max(written[target], level + 1)
        for source in sources:
            read[source] = max(read[source], level + 1)
    return [levels[level] for level in sorted(levels, reverse=True)]
