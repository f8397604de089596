"""A choice between two bodies, for every format."""

from collections.abc import Sequence
from contextlib import suppress

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.bodies import Body, Translation, closed, new_size, padded, restated, translated
from opkiln.codegen.importers.common import CHECK_THE_SHAPES, AfterBlocker, Unsupported
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.control import Branch
from opkiln.codegen.ops.logic import Not, Where
from opkiln.codegen.ops.run_time_sizes import inner_size
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, covering, dimensions_in, maximum, most


def branched(layer: Layer, condition: Tensor, then: Translation, otherwise: Translation) -> Sequence[Tensor]:
    """The results of one of the two. If the condition is known, the other is not translated."""
    require(condition.dtype == "bool" and condition.size == 1, f"its condition {condition} is not one bool")
    if condition.data is not None:
        return (then if condition.data.item() else otherwise)()
    graph, bodies, first_blocker = layer.graph, {}, len(layer.graph.blockers)
    for truth, translate in ((True, then), (False, otherwise)):
        with suppress(AfterBlocker):
            bodies[truth] = translated(graph, translate)
    blockers = graph.blockers[first_blocker:]
    if len(bodies) == 1 and {blocker.remedy for blocker in blockers} == {CHECK_THE_SHAPES}:
        # One that does not fit these shapes would fail in any engine, but only in the calls that take it.
        del graph.blockers[first_blocker:]
        reason = f"{blockers[0].op} {blockers[0].node!r}: {blockers[0].reason}"
        graph.dimensions.notes.append(f"calls that take one branch of {graph.layer!r} are refused, because of {reason}")
        _insist(layer, condition if True in bodies else layer.add(Not(), condition))
        return (then if True in bodies else otherwise)()
    if len(bodies) < 2:
        raise AfterBlocker
    require(len(bodies[True].results) == len(bodies[False].results), "its branches give different numbers of results")
    return _Joining(layer, layer.reshape(condition, ()), [*bodies.values()]).results()


def _insist(layer: Layer, condition: Tensor) -> None:
    """Refuses the calls in which it is false."""
    if is_size(holds := elements_of(condition).item()):
        layer.graph.require(Limit("the condition", holds, least=1))
    else:
        name = layer.graph.new_name(f"the condition of {layer.graph.layer}")
        inner_size(layer.graph, layer.cast(condition, "int64"), name, least=1, most=2, is_exact=True)


class _Joining:
    """Gives each result one shape in both bodies.

    An extent that differs is chosen before the branch. One that a body measures itself is known only afterwards, so
    that result comes out padded, with its extents.
    """

    def __init__(self, layer: Layer, condition: Tensor, bodies: Sequence[Body]) -> None:
        self.layer, self.graph, self.condition, self.bodies = layer, layer.graph, condition, bodies
        self.own_dims = bodies[0].own_dims | bodies[1].own_dims
        self.chosen: dict[tuple[Size, Size], Size] = {}
        self.late: dict[tuple[Size, Size], Size] = {}  # with the room that they get

    def results(self) -> list[Tensor]:
        pairs = list(zip(*(body.results for body in self.bodies), strict=True))
        differing = [(a, b) for a, b in dict.fromkeys(pairs) if a is not b]
        shapes = [self._shared_shape(a, b) for a, b in differing]
        for side, body in enumerate(self.bodies):
            with self.graph.inside(body):
                body.results = [self._fitted(*each, side) for each in zip(differing, shapes, strict=True)]
                body.results += [self.graph.shape_tensor(extents[side], "int64") for extents in self.late]
        graphs, outside = closed(self.graph, self.bodies)
        made = Branch(graphs).add_to(self.graph, self.condition, *outside)
        for (extents, room), value in zip(self.late.items(), made[len(differing) :], strict=True):
            self.chosen[extents] = new_size(self.graph, value, "size", most(room))
        results = {pair: self._cut(y, *pair) for pair, y in zip(differing, made, strict=False)}
        return [results.get(pair, pair[0]) for pair in pairs]

    def _shared_shape(self, a: Tensor, b: Tensor) -> Shape:
        require(a.dtype == b.dtype, f"its branches give different types: {a} and {b}")
        if a.rank != b.rank:
            on_sizes = self.condition.sizes is not None
            remedy = "pin the dimension that it tests with --shape" if on_sizes else "give both the same rank"
            raise Unsupported(f"its branches give different ranks: {a} and {b}", remedy)
        return tuple(map(self._shared_extent, a.shape, b.shape))

    def _shared_extent(self, a: Size, b: Size) -> Size:
        if (names := {each.name for each in dimensions_in(a, b)}) & self.own_dims:
            return self.late.setdefault((a, b), maximum(*(covering(each, names - self.own_dims) for each in (a, b))))
        if a != b and (a, b) not in self.chosen:
            self.chosen[a, b] = self._chosen(a, b)
        return self.chosen.get((a, b), a)

    def _chosen(self, a: Size, b: Size) -> Size:
        if is_size(holds := elements_of(self.condition).item()):
            return b + holds * (a - b)
        value = self.layer.add(Where(), self.condition, *(self.graph.shape_tensor(each, "int64") for each in (a, b)))
        return new_size(self.graph, value, "size", max(most(a), most(b)))

    def _fitted(self, pair: tuple[Tensor, Tensor], shape: Shape, side: int) -> Tensor:
        extents = zip(pair[0].shape, pair[1].shape, strict=True)
        y = pair[side] if pair[0].quant == pair[1].quant else self.graph.labelled(pair[side], None)
        exact = tuple(both[side] if both in self.late else size for both, size in zip(extents, shape, strict=True))
        return padded(self.graph, restated(self.graph, y, exact), shape)

    def _cut(self, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        for axis, extents in enumerate(zip(a.shape, b.shape, strict=True)):
            y = self.layer.slice(y, axis, 0, self.chosen[extents]) if extents in self.late else y
        return y
