"""ONNX's matrix products."""

import math
from collections import Counter
from functools import partial, reduce

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.base import broadcast_shape, require
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.products import MatMul
from opkiln.errors import InvalidArgument


def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in ("float32", "int16"):
        return call.add(MatMul(), a, b)
    # Other types are rare and small, as in shape arithmetic, and have no kernels of their own.
    require(a.shape[-1] == b.shape[-2], f"cannot multiply {a.shape} by {b.shape}")
    terms = call.add(Mul(), call.reshape(a, (*a.shape, 1)), call.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
    return call.without_axes(call.add(Reduce("sum", (terms.rank - 2,)), terms), [terms.rank - 2])


def matmul(call: Call) -> Tensor:
    a, b = call.inputs
    rows = call.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    columns = call.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = _product(call, rows, columns)
    return call.without_axes(y, [y.rank - 2] * (a.rank == 1) + [y.rank - 1] * (b.rank == 1))


def _times(call: Call, x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype == "float32" and x.data is not None and factor > 0:
        return call.graph.scaled(x, factor)
    return call.add(Mul(), x, call.cast(constant(int(factor), "int64"), x.dtype) if "int" in x.dtype else factor)


def _can_take(weights: Tensor, factor: float) -> bool:
    """Whether they are constants that the factor leaves with all their digits."""
    if weights.data is None or weights.dtype != "float32":
        return False
    scaled, limits = np.abs(weights.data[weights.data != 0], dtype=np.float64) * abs(factor), np.finfo(np.float32)
    return bool(np.all((limits.tiny <= scaled) & (scaled <= limits.max)))


def gemm(call: Call) -> Tensor:
    a, b, bias = call.input(0), call.input(1), call.optional(2)
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)
    a = call.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2)) if call.get("transA") and a.rank > 1 else a
    b = call.transpose(b, (1, 0)) if call.get("transB") else b
    if a.rank != 2:  # from opset 29 on, every axis but the last counts as rows
        rows = call.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        if bias and bias.rank > 1:
            bias = call.reshape(call.add(Broadcast((*a.shape[:-1], b.shape[1])), bias), (rows.shape[0], b.shape[1]))
        return call.reshape(gemm(call.on(rows, b, bias, transA=0, transB=0)), (*a.shape[:-1], b.shape[1]))
    bias, shape = bias if beta else None, (a.shape[0], b.shape[1])
    if bias and broadcast_shape(bias, Tensor("y", shape, a.dtype)) != shape:
        raise InvalidArgument(f"the bias {bias.shape} does not fit {shape}")
    if alpha != 1 and _can_take(b, alpha):
        b, alpha = _times(call, b, alpha), 1
    if bias and alpha == 1 and a.dtype == "float32":
        return call.add(MatMul(), a, b, _times(call, bias, beta))
    terms = [(_product(call, a, b), alpha), *([(bias, beta)] if bias else [])]
    # Integers take a fraction in float64, and only the sum is cut to a whole number.
    dtype = "float64" if "int" in a.dtype and any(factor % 1 for _, factor in terms) else a.dtype
    scaled = [_times(call, call.cast(term, dtype), factor) for term, factor in terms]
    return call.cast(reduce(partial(call.add, Add()), scaled), a.dtype)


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


def _arranged(call: Call, x: Tensor, labels: str, *groups: str) -> Tensor:
    """One axis for each group of labels. Axes whose label is in no group are summed."""
    order = "".join(groups)
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in order):
        x = call.add(Reduce("sum", summed), x)
    shape = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return call.reshape(call.transpose(x, [*map(labels.index, order), *summed]), shape)


def _contracted(call: Call, a: Tensor, in_a: str, b: Tensor, in_b: str, needed: str) -> tuple[Tensor, str]:
    """Two operands as one batched matrix product, and the labels of its axes."""
    batch = "".join(label for label in in_a if label in in_b and label in needed)
    depth = "".join(label for label in in_a if label in in_b and label not in needed)
    rows = "".join(label for label in in_a if label not in in_b and label in needed)
    columns = "".join(label for label in in_b if label not in in_a and label in needed)
    y = _product(call, _arranged(call, a, in_a, *batch, rows, depth), _arranged(call, b, in_b, *batch, depth, columns))
    extents = dict(zip(in_a + in_b, a.shape + b.shape, strict=True))
    shape = (*y.shape[:-2], *(extents[label] for label in rows + columns))
    return call.reshape(y, shape), batch + rows + columns


def _einsum(call: Call) -> Tensor:
    operands = call.inputs
    terms, result = _subscripts(call.get("equation"), operands)
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported(f"{call.get('equation')!r} takes a diagonal", "write it with Gather")
    y, labels = operands[0], terms[0]
    for i in range(1, len(terms)):
        y, labels = _contracted(call, y, labels, operands[i], terms[i], "".join([result, *terms[i + 1 :]]))
    return call.cast(_arranged(call, y, labels, *result), operands[0].dtype)


TRANSLATORS: dict[str, Translator] = {"Einsum": _einsum, "Gemm": gemm, "MatMul": matmul}
