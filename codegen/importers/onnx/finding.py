"""ONNX's operators whose number of results depends on the data."""

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.picking import distinct, nonzero, true_positions
from opkiln.codegen.ops.arithmetic import Add, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import Compare, Maximum, Minimum
from opkiln.codegen.ops.movement import Broadcast, Gather
from opkiln.codegen.ops.positions import Coordinates
from opkiln.codegen.ops.suppression import Suppress
from opkiln.schedules.sizes import most


def _along_axis(layer: OnnxLayer) -> tuple[Tensor, int]:
    """Without an axis, the input counts as flat."""
    x = layer.input()
    return (layer.reshape(x, (x.size,)), 0) if layer.get("axis") is None else (x, layer.axis(x))


def _nonzero(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    return nonzero(layer, x if x.rank else layer.reshape(x, (1,)))  # as ONNX Runtime has it


def _compress(layer: OnnxLayer) -> Tensor:
    (x, axis), condition = _along_axis(layer), layer.input(1)
    require(condition.rank == 1, f"its condition {condition.shape} is no vector")
    condition = layer.slice(condition, 0, 0, layer.graph.dimensions.minimum(condition.size, x.shape[axis]))
    return layer.add(Gather(axis), x, true_positions(layer, condition))


def _corners(layer: OnnxLayer, boxes: Tensor) -> Tensor:
    require(boxes.rank == 3 and boxes.shape[2] == 4, f"its boxes {boxes.shape} have not four numbers each")
    first, second = layer.split(boxes, 2, [2, 2])
    if layer.choice("center_point_box", (0, 1)):
        half = layer.add(Mul(), second, 0.5)
        return layer.concat([layer.add(Sub(), first, half), layer.add(Add(), first, half)], 2)
    return layer.concat([layer.add(Minimum(), first, second), layer.add(Maximum(), first, second)], 2)


def _non_max_suppression(layer: OnnxLayer) -> Tensor:
    corners, scores, lowest = _corners(layer, layer.input(0)), layer.input(1), layer.optional(4)
    wanted, overlap = layer.optional(2) or constant(0, "int64"), layer.optional(3) or constant(0, "float32")
    boxes, sizes = corners.shape[1], layer.graph.dimensions
    count = Measurer(layer.graph).count(layer.add(Minimum(), wanted, most(boxes)), most(boxes), "wanted")
    if lowest:
        allowed = layer.add(Compare("gt"), scores, layer.reshape(lowest, ()))
    else:
        allowed = layer.add(Broadcast(scores.shape), constant(True))
    suppress = Suppress(sizes.minimum(count, boxes), layer.graph.new_name(f"{layer.graph.layer}_suppression"))
    kept = layer.add(suppress, corners, scores, allowed, overlap)
    found = true_positions(layer, layer.add(Compare("ge"), kept, 0))
    numbers = layer.cast(layer.add(Gather(0), layer.reshape(kept, (kept.size,)), found), "int64")
    groups = layer.slice(layer.add(Coordinates(kept.shape), found), 0, 0, 2)
    return layer.transpose(layer.concat([groups, layer.with_axis(numbers, 0)], 0), (1, 0))


TRANSLATORS: dict[str, Translator] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _nonzero,
    "Unique": lambda layer: distinct(layer, *_along_axis(layer), bool(layer.get("sorted"))),
}
