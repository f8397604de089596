"""ONNX's `Det`, by Gaussian elimination with the largest pivot of each column."""

import math
from collections.abc import Sequence

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.functions import Abs, Neg
from opkiln.codegen.ops.movement import Broadcast, Gather
from opkiln.codegen.ops.positions import TakeAlong
from opkiln.codegen.ops.selection import ArgExtreme


def _elimination(layer: str, like: Sequence[Tensor]) -> Graph:
    """A loop's pass. It leaves anything in the rows up to its own, which no later pass uses."""
    body = Graph.body_for(like, layer)
    product, matrices, step, rows = (Term(body, x) for x in body.inputs)
    count, size, _ = matrices.tensor.shape
    best = matrices.then(Gather(2), step).then(Abs()).where(rows >= step, -1).then(ArgExtreme("max", 1))
    chosen = matrices.then(TakeAlong(1), best.then(Broadcast((count, 1, size))))
    pivot, swapped = chosen.then(Gather(2), step), matrices.then(Gather(1), step).where(rows.equals(best), matrices)
    factors = (swapped.then(Gather(2), step) / pivot).where(pivot.then(Abs()) > 0, 0)
    results = product * pivot.where(best.equals(step), pivot.then(Neg())), swapped - factors * chosen, step + 1
    body.outputs = {name: y.tensor for name, y in zip(("product", "matrices", "step"), results, strict=True)}
    return body


def determinant(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    require(x.rank >= 2, problem := f"{x.shape} holds no square matrices")
    layer.equate(x.shape[-2], x.shape[-1], problem)
    count, size = math.prod(x.shape[:-2]), x.shape[-1]
    product = layer.add(Broadcast((count, 1, 1)), constant(1, x.dtype))
    if x.size:
        rows = layer.with_axis(layer.counting(size, "int64"), 1)
        inputs = (product, layer.reshape(x, (count, size, size)), constant([0], "int64"), rows)
        loop = Loop((_elimination(layer.graph.layer, inputs),), "eliminated columns", size, 3)
        product = loop.add_to(layer.graph, *inputs)[0]
    return layer.reshape(product, x.shape[:-2])
