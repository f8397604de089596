"""ONNX's matrix products."""

import math
from collections import Counter
from functools import partial, reduce

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.determinants import determinant
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import require_fixed


def _product(layer: OnnxLayer, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in ("float32", "int16"):
        return layer.add(MatMul(), a, b)
    # Other types are rare and small, as in shape arithmetic, and have no kernels of their own.
    layer.equate(a.shape[-1], b.shape[-2], f"cannot multiply {a.shape} by {b.shape}")
    terms = layer.add(Mul(), layer.with_axis(a, -1), layer.with_axis(b, -3))
    return layer.without_axes(layer.combine(terms, (terms.rank - 2,), "sum"), [terms.rank - 2])


def matmul(layer: OnnxLayer) -> Tensor:
    a, b = layer.inputs
    y = _product(layer, layer.with_axis(a, 0) if a.rank == 1 else a, layer.with_axis(b, 1) if b.rank == 1 else b)
    return layer.without_axes(y, [y.rank - 2] * (a.rank == 1) + [y.rank - 1] * (b.rank == 1))


def _times(layer: OnnxLayer, x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype == "float32" and x.data is not None and factor > 0:
        return layer.graph.scaled(x, factor)
    return layer.add(Mul(), x, layer.cast(constant(int(factor), "int64"), x.dtype) if x.dtype.is_integer else factor)


def _can_take(weights: Tensor, factor: float) -> bool:
    """Whether they are constants that the factor leaves with all their digits."""
    if weights.data is None or weights.dtype != "float32":
        return False
    scaled, limits = np.abs(weights.data[weights.data != 0], dtype=np.float64) * abs(factor), np.finfo(np.float32)
    return bool(np.all((limits.tiny <= scaled) & (scaled <= limits.max)))


def gemm(layer: OnnxLayer) -> Tensor:
    a, b, bias = layer.flipped(layer.input(0), "transA"), layer.flipped(layer.input(1), "transB"), layer.optional(2)
    alpha, beta = layer.get("alpha", 1), layer.get("beta", 1)
    require(b.rank == 2, f"{b.shape} is no matrix")
    if a.rank != 2:  # from opset 29 on, every axis but the last counts as rows
        rows = layer.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        if bias and bias.rank > 1:
            bias = layer.reshape(layer.add(Broadcast((*a.shape[:-1], b.shape[1])), bias), (rows.shape[0], b.shape[1]))
        return layer.reshape(gemm(layer.on(rows, b, bias, transA=0, transB=0)), (*a.shape[:-1], b.shape[1]))
    bias, shape = bias if beta else None, (a.shape[0], b.shape[1])
    if bias:
        problem = f"the bias {bias.shape} does not fit {shape}"
        require(bias.rank <= 2, problem)
        fitted = tuple(1 if old == 1 else new for old, new in zip(bias.shape, shape[2 - bias.rank :], strict=True))
        for old, new in zip(bias.shape, fitted, strict=True):
            layer.equate(old, new, problem)
        bias = layer.graph.restated(bias, fitted)
    if alpha != 1 and _can_take(b, alpha):
        b, alpha = _times(layer, b, alpha), 1
    if bias and alpha == 1 and a.dtype == "float32":
        return layer.add(MatMul(), a, b, _times(layer, bias, beta))
    terms = [(_product(layer, a, b), alpha), *([(bias, beta)] if bias else [])]
    # Integers take a fraction in float64, and only the sum is cut to a whole number.
    dtype = DType.float64 if a.dtype.is_integer and any(factor % 1 for _, factor in terms) else a.dtype
    scaled = [_times(layer, layer.cast(term, dtype), factor) for term, factor in terms]
    return layer.cast(reduce(partial(layer.add, Add()), scaled), a.dtype)


def _subscripts(equation: str, operands: list[Tensor]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with digits for the axes that an ellipsis stands for."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, x in zip(left.split(","), operands, strict=True):
        unnamed = "76543210"[8 - (x.rank - len(term.replace("...", ""))) :]
        terms.append(term.replace("...", unnamed))
        require(len(terms[-1]) == x.rank, f"{term!r} does not fit {x.shape}")
        widest = max(widest, unnamed, key=len)
    if not arrow:
        result = "..." + "".join(sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha()))
    return terms, result.replace("...", widest)


def _arranged(layer: OnnxLayer, x: Tensor, labels: str, *groups: str) -> Tensor:
    """One axis for each group of labels. Axes whose label is in no group are summed."""
    order = "".join(groups)
    summed = tuple(axis for axis, label in enumerate(labels) if label not in order)
    shape = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return layer.reshape(layer.transpose(layer.combine(x, summed, "sum"), [*map(labels.index, order), *summed]), shape)


def _contracted(layer: OnnxLayer, a: Tensor, in_a: str, b: Tensor, in_b: str, needed: str) -> tuple[Tensor, str]:
    """Two operands as one batched matrix product, and the labels of its axes."""
    batch = "".join(label for label in in_a if label in in_b and label in needed)
    depth = "".join(label for label in in_a if label in in_b and label not in needed)
    rows = "".join(label for label in in_a if label not in in_b and label in needed)
    columns = "".join(label for label in in_b if label not in in_a and label in needed)
    left = _arranged(layer, a, in_a, *batch, rows, depth)
    y = _product(layer, left, _arranged(layer, b, in_b, *batch, depth, columns))
    extents = dict(zip(in_a + in_b, a.shape + b.shape, strict=True))
    shape = (*y.shape[:-2], *(extents[label] for label in rows + columns))
    return layer.reshape(y, shape), batch + rows + columns


def _diagonal(layer: OnnxLayer, x: Tensor, labels: str) -> tuple[Tensor, str]:
    """With no label twice."""
    if (twice := next((label for label in labels if labels.count(label) > 1), None)) is None:
        return x, labels
    pair = labels.index(twice), labels.rindex(twice)
    others, extent = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
    layer.equate(extent, x.shape[pair[1]], f"{x.shape} has no diagonal along {twice!r}")
    require_fixed("along a diagonal", extent)
    flat = layer.reshape(layer.transpose(x, (*others, *pair)), (*(x.shape[axis] for axis in others), extent * extent))
    picked = layer.slice(flat, len(others), 0, extent, extent + 1)
    return _diagonal(layer, picked, "".join(labels[axis] for axis in others) + twice)


def _einsum(layer: OnnxLayer) -> Tensor:
    operands = layer.inputs
    terms, result = _subscripts(layer.get("equation"), operands)
    operands, terms = map(list, zip(*map(partial(_diagonal, layer), operands, terms), strict=True))
    y, labels = operands[0], terms[0]
    for i in range(1, len(terms)):
        y, labels = _contracted(layer, y, labels, operands[i], terms[i], "".join([result, *terms[i + 1 :]]))
    return layer.cast(_arranged(layer, y, labels, *result), operands[0].dtype)


TRANSLATORS: dict[str, Translator] = {"Det": determinant, "Einsum": _einsum, "Gemm": gemm, "MatMul": matmul}
