"""The values at which a function's run-time dimensions are tried, and its graph at such values."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import MAX_ELEMENTS, ceil_div, dimension, least, most, open_sizes, pinned, rounded_up

Dims = Mapping[str, int]

_UNBOUNDED_PRODUCT = 2**10  # about what the dimensions without a bound multiply to: enough to reach vector code


def at_sizes(graph: Graph, dims: Dims) -> Graph:
    """The same nodes in the same order, with fixed sizes. Values that the function would refuse raise."""
    if not dims:
        return graph
    for limit in graph.calling.limits:
        replace(limit, size=pinned(limit.size, dims)).check()
    return replace(graph.pinned(dims), calling=replace(graph.calling, dims=(), limits=(), strides={}))


def drawn_dims(graph: Graph, rng: np.random.Generator, odd: bool = False) -> Dims:
    """From the upper half of each range, or lower down where those values do not go together."""
    ranges = _ranges(graph)
    while True:
        halves = {name: values[len(values) // 2 :] for name, values in ranges.items()}
        if odd:  # multiples of the step
            halves = {name: half[1 - half.start // half.step % 2 :: 2] or half for name, half in halves.items()}
        if _are_valid(graph, dims := {name: half[rng.integers(len(half))] for name, half in halves.items()}):
            return dims
        if all(len(values) == 1 for values in ranges.values()):
            raise InvalidArgument(f"found no valid values for {', '.join(ranges)}; pin them with --shape")
        ranges = {name: values[: ceil_div(len(values), 2)] for name, values in ranges.items()}


def extreme_dims(graph: Graph) -> list[Dims]:
    """All at their least and all at their most, where those go together."""
    ends = ({name: values[end] for name, values in _ranges(graph).items()} for end in (0, -1))
    return [dims for dims in ends if dims and _are_valid(graph, dims)]


def _ranges(graph: Graph) -> dict[str, range]:
    """What each dimension allows on its own. 0 is left out, since an empty result proves nothing."""
    ranges, names = {}, graph.calling.dims
    known = {str(size): size for size in open_sizes(tuple(x.shape for x in graph.inputs))}
    for name in names:
        size = known.get(name, dimension(name))
        limits = [limit for limit in graph.calling.limits if limit.size == size]
        step = math.lcm(*(limit.multiple for limit in limits))
        first = rounded_up(max(1, least(size), *(limit.least for limit in limits)), step)
        values = range(first, max(first, min([most(size), *(limit.most for limit in limits)])) + 1, step)
        count = max(2, round(_UNBOUNDED_PRODUCT ** (1 / len(names))) // 2)
        ranges[name] = values if most(size) < MAX_ELEMENTS else values[:count]
    return ranges


def _are_valid(graph: Graph, dims: Dims) -> bool:
    try:
        at_sizes(graph, dims)
    except InvalidArgument:
        return False
    return True
