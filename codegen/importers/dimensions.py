"""A model's open dimensions, and what its layers turn out to need of them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.input_shapes import identifiers
from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.schedules.sizes import Limit, Shape, dimension, is_open, least, most


class Dimensions:
    """One function's. The builders of its loops' and branches' bodies share it."""

    def __init__(self, request: SizeRequest, stated: Mapping[str, StatedShape]) -> None:
        self.request = request
        used = dict.fromkeys(size for shape in stated.values() for size in shape if isinstance(size, str))
        words = identifiers(used)
        self._sizes = {name: dimension(words[name], *request.dims[name]) for name in used}
        self._stated = stated
        self.limits: list[Limit] = []

    def shape_of(self, name: str) -> Shape:
        return tuple(self._sizes[size] if isinstance(size, str) else size for size in self._stated[name])

    def require(self, limit: Limit) -> None:
        """Now if the size is a number, and otherwise at each call that could break it."""
        limit.check()
        if least(limit.size) < limit.least or most(limit.size) > limit.most or limit.size % limit.multiple:
            self.limits.append(limit)

    def imported(self, read: Callable[[], Graph]) -> Graph:
        """The graph that `read` makes with these dimensions, and how it is called."""
        graph, sizes = read(), list(filter(is_open, self._sizes.values()))
        limits = (*(Limit(str(size), size, least(size), most(size)) for size in sizes), *self.limits)
        return replace(graph, calling=replace(graph.calling, dims=tuple(map(str, sizes)), limits=limits))
