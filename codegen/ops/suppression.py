"""Non-maximum suppression: the best box that is left is kept, and those that overlap it too much are dropped."""

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Op, Type, require
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.logic import And, Compare, Div, Maximum, Minimum, Or, Where
from opkiln.codegen.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.positions import TakeAlong, indices_along
from opkiln.codegen.ops.run_time_sizes import inner_size
from opkiln.codegen.ops.scans import TruePositions
from opkiln.codegen.ops.sorting import NO_ENTRY, Entries, EntryIndex, SortKey
from opkiln.schedules.sizes import Size, least, maximum, minimum, most

_NONE = constant(NO_ENTRY, "int64")


class Suppress(Op):
    """(corners, scores, allowed, threshold) -> for each image and class, the numbers of up to `count` boxes, then -1.

    Corners are (images, boxes, 4), with the two lower coordinates first. Scores, and the mask of the boxes that take
    part, are (images, classes, boxes). A box is dropped if its intersection over union with a kept one is above the
    threshold. Of equal scores the earlier wins. The dimensions that it needs are called after `name`.
    """

    count: Size
    name: str

    def infer(self, corners: Tensor, scores: Tensor, allowed: Tensor, threshold: Tensor) -> Type:
        fits = scores.rank == 3 and corners.shape == (scores.shape[0], scores.shape[2], 4)
        require(fits, f"the boxes {corners.shape} do not fit the scores {scores.shape}")
        return Type((*scores.shape[:2], self.count), "int32")

    def reference(
        self, node: Node, corners: np.ndarray, scores: np.ndarray, allowed: np.ndarray, threshold: np.ndarray
    ) -> np.ndarray:
        """In float32, since a wider overlap could fall on the other side of the threshold."""
        kept = np.full(node.output.shape, -1)
        for image, group in np.ndindex(scores.shape[:2]):
            low, high = corners[image, :, :2], corners[image, :, 2:]
            areas, candidates = (high - low).prod(1), np.flatnonzero(allowed[image, group])[::-1]
            left = candidates[np.argsort(scores[image, group, candidates], kind="stable")][::-1]
            for place in range(self.count):
                if not left.size:
                    break
                best, left = left[0], left[1:]
                shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(1)
                overlaps = (shared > 0) & (shared / (areas[left] + areas[best] - shared) > threshold.item())
                kept[image, group, place], left = best, left[~overlaps]
        return kept

    def expand(self, graph: Graph, node: Node) -> Tensor:
        """Each pass of a loop keeps one box of every class, and looks only at the boxes that take part."""
        (corners, scores, allowed, threshold), y = node.inputs, node.output
        images, classes, boxes = scores.shape
        if not (y.size and boxes):
            return graph.add(Broadcast(y.shape), constant(-1, "int32"))
        rows = images * classes
        scores, allowed = (graph.add(Reshape((rows, boxes)), x) for x in (scores, allowed))
        counts = graph.add(Reduce("sum", (1,)), graph.add(Cast("uint8"), allowed))
        widest = graph.add(Cast("int64"), graph.add(Reduce("max", (0,)), counts))
        width = inner_size(graph, widest, f"{self.name}_candidates", most(boxes), min(least(boxes), 1))
        numbers = graph.add(TruePositions(width), allowed)
        entries = graph.add(Entries(), graph.add(SortKey(), graph.add(TakeAlong(1), scores, numbers)))
        entries = graph.add(Where(), graph.add(Compare("lt"), indices_along(graph, numbers, 1), counts), entries, _NONE)
        planes, each = _with_areas(graph, corners), graph.add(Reshape((1, images, classes * width)), numbers)
        planes = graph.add(TakeAlong(2), planes, graph.add(Broadcast((5, *each.shape[1:])), each))
        carried = (*_best(graph, entries), entries, constant(0, "int64"))
        inputs = (*carried, graph.add(Reshape((5, rows, width)), planes), numbers, graph.add(Reshape(()), threshold))
        loop = Loop(
            (_one_pass(graph.layer, inputs),), "suppression pass", minimum(self.count, width), len(carried), True
        )
        *_, done, kept = loop.add_to(graph, *inputs)
        passes = inner_size(graph, done, f"{self.name}_passes", most(loop.count))
        kept = graph.add(Reshape((passes, rows)), graph.add(Slice(0, 0, passes), kept))
        kept = graph.add(Pad(((0, maximum(self.count - passes, 0)), (0, 0))), kept)
        kept = graph.add(Slice(0, 0, self.count), kept)
        kept = graph.add(Sub(), graph.add(Transpose((1, 0)), kept), constant(1, "int32"))
        return graph.add(Reshape(y.shape), kept)


def _with_areas(graph: Graph, corners: Tensor) -> Tensor:
    """As five planes, so that neighbouring boxes fill a vector."""
    planes = graph.add(Transpose((2, 0, 1)), corners)
    top, left, bottom, right = (graph.add(Slice(0, i, 1), planes) for i in range(4))
    return graph.add(Concat(0), planes, graph.add(Mul(), graph.add(Sub(), bottom, top), graph.add(Sub(), right, left)))


def _best(graph: Graph, entries: Tensor) -> tuple[Tensor, Tensor]:
    """Whether any box is left, and the best entry of each row."""
    best = graph.add(Reduce("max", (1,)), entries)
    return graph.add(Compare("gt"), graph.add(Reduce("max", (0,)), best), _NONE), best


def _one_pass(layer: str, like: tuple[Tensor, ...]) -> Graph:
    """It stacks the number of each row's best box plus one, or 0 if none is left."""
    body = Graph.body_for(like, layer)
    add, (_, best, entries, done, planes, numbers, threshold) = body.add, body.inputs
    column = add(EntryIndex(), best)
    chosen = add(TakeAlong(2), planes, add(Broadcast((5, *column.shape)), column))

    def plane(i: int) -> list[Tensor]:
        return [add(Reshape(x.shape[1:]), add(Slice(0, i, 1), x)) for x in (planes, chosen)]

    sides = (add(Clamp(0), add(Sub(), add(Minimum(), *plane(i + 2)), add(Maximum(), *plane(i)))) for i in (0, 1))
    shared = add(Clamp(0), add(Mul(), *sides))  # the clamp rules out FMA, so every target keeps the same boxes
    ratio = add(Div(), shared, add(Sub(), add(Add(), *plane(4)), shared))
    overlaps = add(And(), add(Compare("gt"), shared, constant(0, shared.dtype)), add(Compare("gt"), ratio, threshold))
    left = add(Where(), add(Or(), overlaps, add(Compare("eq"), entries, best)), _NONE, entries)
    number = add(Add(), add(TakeAlong(1), numbers, column), constant(1, "int32"))
    kept = add(Where(), add(Compare("gt"), best, _NONE), number, constant(0, "int32"))
    results = (*_best(body, left), left, add(Add(), done, constant(1, "int64")), kept)
    body.outputs = dict(zip(("going", "best", "left", "done", "kept"), results, strict=True))
    return body
