"""Models with some axes opened, beside the same models imported for each size."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from support.compiled import compile_graph, run_all_fenced

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import InvalidArgument, UnsupportedModel
from opkiln.schedules.sizes import pinned


def is_allowed(graph, sizes):
    try:
        for limit in graph.calling.limits:
            replace(limit, size=pinned(limit.size, sizes)).check()
    except InvalidArgument:
        return False
    return True


def resized(feeds, shapes, sizes):
    """The same values again, so that indices and divisors stay valid where they can."""
    return {name: np.resize(x, [sizes.get(n, n) for n in shapes[name]]) for name, x in feeds.items()}


@dataclass
class Opened:
    source: Any
    feeds: dict
    request: SizeRequest
    graph: Graph | None = None
    refusal: str = ""

    def calls(self, count=3):
        """Sizes that the function takes, from the least to the most, each with its inputs."""
        dims = self.request.dims
        ranges = [sorted({*range(low, high + 1, max((high - low) // 12, 1)), high}) for low, high in dims.values()]
        every = (dict(zip(dims, values, strict=True)) for values in itertools.product(*ranges))
        allowed = [sizes for sizes in every if is_allowed(self.graph, sizes)]
        places = np.unique(np.linspace(0, len(allowed) - 1, count).astype(int)) if allowed else []
        return [(allowed[i], resized(self.feeds, self.request.shapes, allowed[i])) for i in places]

    def fixed(self, sizes):
        return read_model(self.source, replace(self.request, dims={name: (n, n) for name, n in sizes.items()}), print)


def opened(source, feeds, extents):
    """Each axis that has one of these extents becomes the dimension named for it."""
    shapes = {name: tuple(f"n{n}" if n in extents else n for n in np.shape(x)) for name, x in feeds.items()}
    request = SizeRequest(shapes, {f"n{n}": (1, n + max(n // 2, 3)) for n in extents})
    try:
        return Opened(source, feeds, request, read_model(source, request, lambda _: None))
    except UnsupportedModel as error:
        return Opened(source, feeds, request, refusal=str(error))


def openings(source, feeds):
    """Each extent alone."""
    extents = sorted({extent for x in feeds.values() for extent in np.shape(x)} - {0})
    return [opened(source, feeds, [extent]) for extent in extents]


def outcome(graph, feeds):
    """None if the call is refused, as for an index outside its axis."""
    try:
        return graph.reference(feeds)
    except InvalidArgument:
        return None


def assert_same(actual, wanted, context, tolerance=0.0):
    assert (actual is None) == (wanted is None), context
    for name, values in (wanted or {}).items():
        allowed = tolerance * (values.dtype.kind == "f")
        np.testing.assert_allclose(actual[name], values, allowed, allowed, err_msg=f"{name} of {context}", strict=True)


def run_together(graphs, calls, **options):
    """The outputs of each (label, feeds), from one module that has a function for each labelled graph."""
    first, *others = (
        replace(g, calling=replace(g.calling, function=label, is_main=False)) for label, g in graphs.items()
    )
    return run_all_fenced(compile_graph(replace(first, siblings=tuple(others)), **options), calls)
