"""TFLite's operators that pick the best boxes. Their results have fixed sizes, and are filled up with zeros."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.spectra import fitted
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.functions import Abs, Exp
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Transpose
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.positions import TakeAlong
from opkiln.codegen.ops.selection import ArgExtreme, TopIndices
from opkiln.codegen.ops.suppression import Suppress
from opkiln.errors import InvalidArgument
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Size, minimum, most

_JUST_BELOW = 1 - 2.0**-24  # times a positive float32, it gives the one before
_SETTINGS = {"detections_per_class": 100, "max_classes_per_detection": 1, "use_regular_nms": False}
_REQUIRED = ("max_detections", "num_classes", "nms_score_threshold", "nms_iou_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


def _top_k(layer: TfliteLayer, x: Tensor, k: Tensor) -> list[Tensor]:
    require(x.rank and k.size == 1 and k.dtype.is_integer, f"it cannot take the best {k} of {x}")
    count = Measurer(layer.graph).size(k, bound=most(x.shape[-1]))
    indices = layer.add(TopIndices("max", x.rank - 1, count), x)
    return [layer.add(TakeAlong(x.rank - 1), x, indices), layer.cast(indices, layer.outputs[-1].dtype)]


def _kept(layer: TfliteLayer, corners: Tensor, scores: Term, allowed: Term, overlap: Tensor, count: Size) -> Term:
    """For each row of scores, the numbers of `count` boxes, and then -1."""
    name = layer.graph.new_name(f"{layer.graph.layer}_suppression")
    batched = (layer.with_axis(each, 0) for each in (corners, scores.tensor, allowed.tensor))
    numbers = layer.add(Suppress(minimum(count, corners.shape[0]), name), *batched, overlap)
    padded = layer.add(Pad(((0, 0), (0, 0), (0, count - numbers.shape[2])), -1), numbers)
    return Term(layer.graph, layer.without_axes(padded, [0]))


def _picked(rows: Term, numbers: Term) -> Term:
    """Zeros for a number below 0."""
    present = (numbers >= 0).reshape(*numbers.tensor.shape, *[1] * (rows.tensor.rank - 1))
    return rows.then(Gather(0), numbers).where(present, 0)


def _count(numbers: Term) -> Term:
    return (numbers >= 0).cast("int32").then(Reduce("sum", (0,)))


def _soft_pass(layer: str, like: Sequence[Tensor]) -> Graph:
    """It keeps the best box, and lowers the others' scores by their overlap with it."""
    body = Graph.body_for(like, layer)
    scores, low, high, numbers, overlap, lowest, decay = (Term(body, x) for x in body.inputs)
    left = scores.where(scores > lowest, -np.inf)
    best = left.then(ArgExtreme("max", 0)).reshape(1)
    score, best_low, best_high = (each.then(Gather(0), best) for each in (left, low, high))
    sides = (high - low, best_high - best_low, high.at_most(best_high) - low.at_least(best_low))
    own, other, shared = (each.at_least(0).then(Reduce("prod", (1,))) for each in sides)
    ratio = (shared / (own + other - shared)).where(shared > 0, 0)
    stays = (ratio < overlap) & ((numbers - best).then(Abs()) > 0) & (scores > lowest)
    is_found, lowered = score > lowest, left * (ratio * ratio * decay).then(Exp())
    results = lowered.where(stays, -np.inf), best.cast("int32").where(is_found, -1), score.where(is_found, 0)
    body.outputs = {name: y.tensor for name, y in zip(("left", "number", "score"), results, strict=True)}
    return body


def _non_max_suppression(
    layer: TfliteLayer, boxes: Tensor, scores: Tensor, wanted: Tensor, *limits: Tensor
) -> list[Tensor]:
    """Unlike ONNX's, it drops a box whose overlap equals the threshold."""
    fits = boxes.shape == (scores.size, 4) and all(x.dtype == "float32" for x in (boxes, scores, *limits))
    require(fits and len(limits) == 2 + layer.kind.endswith("5"), f"the boxes {boxes} do not fit the scores {scores}")
    overlap, lowest, *sigma = (Term(layer.graph, x).reshape() for x in limits)
    (count,) = layer.sizes(wanted, "count")
    first, second = (Term(layer.graph, x) for x in layer.split(boxes, 1, [2, 2]))
    low, high, row = first.at_most(second), first.at_least(second), Term(layer.graph, scores).reshape(1, scores.size)
    layer.graph.require(Limit("the number of boxes", scores.size, 1))
    if sigma and (limits[2].data is None or limits[2].data.any()):
        decay = (Term(layer.graph, constant(-0.5, "float32")) / sigma[0]).where(sigma[0] > 0, 0)
        numbers = Term(layer.graph, layer.counting(scores.size, "int64")).reshape(scores.size, 1)
        inputs = [x.tensor for x in (row.reshape(scores.size, 1), low, high, numbers, overlap, lowest, decay)]
        loop = Loop((_soft_pass(layer.graph.layer, inputs),), "soft suppression pass", count, 1)
        kept, found = (Term(layer.graph, y).reshape(count) for y in loop.add_to(layer.graph, *inputs)[1:])
    else:
        corners = low.then(Concat(1), high).tensor
        kept = _kept(layer, corners, row, row > lowest, (overlap * _JUST_BELOW).tensor, count).reshape(count)
        # With a threshold of 0, even boxes that lie apart overlap too much.
        is_later = Term(layer.graph, layer.counting(count, "int32")) > 0
        kept = Term(layer.graph, constant(-1, "int32")).where(is_later & (overlap <= 0), kept)
        found = _picked(row.reshape(scores.size), kept)
    return [y.tensor for y in (kept.at_least(0), *[found] * len(sigma), _count(kept).reshape())]


def _settings(layer: TfliteLayer) -> dict[str, Any]:
    try:
        settings = _SETTINGS | flexbuffers.Loads(layer.custom_options)
    except (LookupError, RecursionError, TypeError, ValueError, struct.error):
        raise InvalidArgument("its options cannot be read") from None
    lacking = [name for name in (*_REQUIRED, *_SCALES) if name not in settings]
    require(not lacking, f"it lacks the options {', '.join(lacking)}")
    return settings


def _decoded(layer: TfliteLayer, encodings: Tensor, anchors: Tensor, scales: Sequence[float]) -> Term:
    """The corners, from offsets and logarithms of sizes that are relative to the anchors'."""
    steps = Term(layer.graph, layer.real(encodings)).reshape(*encodings.shape[1:]).part(1, 0, 4) / scales
    centres, sizes = (Term(layer.graph, x) for x in layer.split(layer.real(anchors), 1, [2, 2]))
    centres, halves = steps.part(1, 0, 2) * sizes + centres, steps.part(1, 2, 2).then(Exp()) * 0.5 * sizes
    return (centres - halves).then(Concat(1), centres + halves)


def _postprocess(layer: TfliteLayer, encodings: Tensor, predictions: Tensor, anchors: Tensor) -> list[Tensor]:
    """Boxes, classes, scores and their count. Its fast form lets all classes of a box stand or fall together."""
    settings, boxes = _settings(layer), anchors.shape[0]
    wanted, classes, lowest, overlap, labels = (settings[name] for name in (*_REQUIRED, "max_classes_per_detection"))
    fits = encodings.shape[:2] == predictions.shape[:2] == (1, boxes) and 0 <= predictions.shape[2] - classes <= 1
    require(fits and min(wanted, classes, labels) > 0, f"{encodings} and {predictions} do not fit its options")
    corners = _decoded(layer, encodings, anchors, [settings[name] for name in _SCALES])
    scores = Term(layer.graph, layer.real(predictions)).part(2, predictions.shape[2] - classes, classes)
    scores, overlap = scores.reshape(boxes, classes), constant(overlap, "float32")
    if settings["use_regular_nms"]:
        rows, each = scores.then(Transpose((1, 0))), minimum(settings["detections_per_class"], boxes)
        numbers = _kept(layer, corners.tensor, rows, rows >= lowest, overlap, each)
        found = rows.then(TakeAlong(1), numbers.at_least(0)).where(numbers >= 0, -np.inf).reshape(classes * each)
        best = found.then(TopIndices("max", 0, minimum(wanted, classes * each)))
        kept = numbers.reshape(classes * each).then(Gather(0), best)
        best = best.where(kept >= 0, -1)
        results = [_picked(corners, kept), best.at_least(0) / each, _picked(found, best)]
    else:
        rows = scores.then(Reduce("max", (1,))).reshape(1, boxes)
        kept = _kept(layer, corners.tensor, rows, rows >= lowest, overlap, wanted).reshape(wanted)
        # Only the few boxes that are kept have their classes sorted.
        chosen, each = _picked(scores, kept), min(labels, classes)
        best = chosen.then(TopIndices("max", 1, each))
        places = _picked(corners, kept).reshape(wanted, 1, 4).then(Broadcast((wanted, each, 4)))
        parts = places, best.where((kept >= 0).reshape(wanted, 1), 0), chosen.then(TakeAlong(1), best)
        padded = (fitted(layer, y.tensor, 1, labels) for y in parts)
        results = [Term(layer.graph, y).reshape(wanted * labels, *y.shape[2:]) for y in padded]
    filled = (layer.with_axis(fitted(layer, y.cast("float32").tensor, 0, wanted * labels), 0) for y in results)
    return [*filled, _count(kept).cast("float32").tensor]


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"], _non_max_suppression),
    "TFLite_Detection_PostProcess": _postprocess,
    "TOPK_V2": _top_k,
}
