"""Float scales and shifts by constants, such as batch normalisation: merged, and folded into weights and biases."""

from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.functions import Ceil, Floor, Round
from opkiln.codegen.ops.logic import Compare, Div, Mod
from opkiln.codegen.ops.products import Conv, MatMul, Product
from opkiln.codegen.ops.quantized import Quantize
from opkiln.codegen.passes.rewriting import MOVEMENT, apply, is_pointwise, made_only_for_this, with_data
from opkiln.codegen.passes.views import before_transposes, transposed

# Folding a shift makes the product sum terms of this size, which then cancel against the bias. Up to here that costs
# a float32 result of order 1 less than 1e-5.
_LARGEST_CANCELLATION = 64
# Weights below the first give subnormal products, and beside one above the second they change no digit of a sum.
_VANISHING, _ORDINARY = 2.0**-100, 2.0**-30


class Affine(NamedTuple):
    """x * scale + shift. Both are float64, and have x's rank."""

    x: Tensor
    scale: np.ndarray
    shift: np.ndarray


def as_affine(node: Node | None) -> Affine | None:
    """The node as arithmetic of one float tensor with a finite constant."""
    if node is None or not isinstance(node.op, Add | Mul | Div) or node.output.dtype != "float32":
        return None
    constant_first = node.inputs[0].data is not None
    x, other = node.inputs[::-1] if constant_first else node.inputs
    if other.data is None or x.data is not None or x.shape != node.output.shape:
        return None
    value = other.data.astype(np.float64).reshape((1,) * (x.rank - other.rank) + other.shape)
    ones, zeros = np.ones_like(value), np.zeros_like(value)
    match node.op:
        case _ if not np.isfinite(value).all():
            return None
        case Sub():
            return Affine(x, -ones, value) if constant_first else Affine(x, ones, -value)
        case Add():
            return Affine(x, ones, value)
        case Mul():
            return Affine(x, value, zeros)
    return Affine(x, 1 / value, zeros) if not constant_first and _is_normal(value) and value.all() else None


def _is_normal(values: np.ndarray) -> bool:
    """Whether the values and their reciprocals are zeros or float32 numbers with all their digits."""
    return bool(((values == 0) | ((abs(values) > 1e-30) & (abs(values) < 1e30))).all())


def _per_channel(values: np.ndarray, channels: int) -> np.ndarray | None:
    """One value for each index of the last axis, if they vary along no other."""
    return np.broadcast_to(values.ravel(), channels) if values.size == values.shape[-1] else None


def _has_float_constants(node: Node) -> bool:
    return node.inputs[0].dtype == "float32" and all(t.data is not None for t in node.inputs[1:])


def _weights_and_bias(node: Node) -> tuple[np.ndarray, np.ndarray]:
    weights, *bias = (np.asarray(t.data, np.float64) for t in node.inputs[1:])
    return weights, bias[0] if bias else np.zeros(node.output.shape[-1])


def _product(graph: Rewrite, node: Node, x: Tensor, weights: np.ndarray, bias: np.ndarray) -> Tensor:
    w = node.inputs[1]
    graph.layer = node.name
    biases = [constant(bias, "float32", f"{w.name}/bias")] if bias.any() else []
    return graph.add(node.op, x, with_data(w, weights), *biases)


def _folded_output_scale(graph: Rewrite, node: Node) -> Tensor | None:
    affine = as_affine(node)
    product = made_only_for_this(graph, affine.x, Product) if affine else None
    if affine is None or product is None or not _has_float_constants(product):
        return None
    scale, shift = (_per_channel(values, node.output.shape[-1]) for values in (affine.scale, affine.shift))
    if scale is None or shift is None:
        return None
    weights, bias = _weights_and_bias(product)
    factors = scale if isinstance(product.op, MatMul) else scale[:, None, None, None]
    return _product(graph, product, product.inputs[0], weights * factors, bias * scale + shift)


def fold_output_scales(graph: Graph) -> Graph:
    """Arithmetic with a constant for each channel goes into the weights and bias of the product before it."""
    return apply(graph, _folded_output_scale)


def _for_each_weight(op: Conv | MatMul, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values for each input channel, shaped to broadcast against the weights."""
    if isinstance(op, MatMul):
        return values[:, None]
    return values.reshape(op.groups, 1, 1, -1).repeat(len(weights) // op.groups, 0)


def _folded_input_scales(graph: Rewrite, node: Node) -> Tensor | None:
    op = node.op
    if not isinstance(op, Conv | MatMul) or not _has_float_constants(node) or graph.is_shared(node.inputs[0]):
        return None
    x, order = before_transposes(graph, node.inputs[0], range(node.inputs[0].rank))
    if not as_affine(graph.producer(x)) or (isinstance(op, MatMul) and node.inputs[1].rank != 2):
        return None
    first, channels, (weights, bias) = x, node.inputs[0].shape[-1], _weights_and_bias(node)
    while not graph.is_shared(x) and (affine := as_affine(graph.producer(x))):
        scale, shift = (_per_channel(values.transpose(order), channels) for values in (affine.scale, affine.shift))
        if scale is None or shift is None:
            break
        terms, summed = weights * _for_each_weight(op, weights, shift), (1, 2, 3) if isinstance(op, Conv) else 0
        is_padded = isinstance(op, Conv) and np.any(op.sliding.pads)  # padding is not shifted
        if shift.any() and (is_padded or abs(terms).sum(summed).max() > _LARGEST_CANCELLATION):
            break
        x, weights, bias = affine.x, weights * _for_each_weight(op, weights, scale), bias + terms.sum(summed)
    return None if x is first else _product(graph, node, transposed(graph, x, order), weights, bias)


def fold_input_scales(graph: Graph) -> Graph:
    """Arithmetic with a constant for each channel, such as input normalisation, goes into the product after it."""
    return apply(graph, _folded_input_scales)


def _rounded_later(graph: Graph) -> set[Tensor]:
    """Float tensors whose last bit can decide a comparison, or an integer, with no sum in between."""
    sensitive: set[Tensor] = set()
    for node in reversed(graph.nodes):
        rounds = isinstance(node.op, Quantize | Cast | Compare | Floor | Ceil | Round | Mod)
        if rounds or (node.output in sensitive and (is_pointwise(node) or isinstance(node.op, MOVEMENT))):
            sensitive.update(node.inputs)
    return sensitive


def merge_factors(graph: Graph) -> Graph:
    """Division by a constant becomes a product, and two products become one, where the last bit does not matter."""
    sensitive = _rounded_later(graph)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        outer = as_affine(node)
        if outer is None or isinstance(node.op, Add) or node.output in sensitive:
            return None
        x, scale = outer.x, outer.scale
        inner = as_affine(made_only_for_this(new, x, Mul))
        if inner and 1 in (inner.scale.size, scale.size) and _is_normal(inner.scale * scale):
            x, scale = inner.x, inner.scale * scale
        elif isinstance(node.op, Mul):
            return None
        factor = constant(scale, "float32", f"{node.name}/factor")
        return x if np.all(factor.data == 1) else new.add(Mul(), x, factor)

    return apply(graph, rule)


def zero_vanishing_weights(graph: Graph) -> Graph:
    """Weight decay leaves subnormal weights, and Intel's cores take a hundred times as long to multiply by one."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not (isinstance(node.op, Product) and _has_float_constants(node)):
            return None
        x, *constants = node.inputs
        values = [np.asarray(t.data) for t in constants]
        cleared = [np.where(np.abs(each) < _VANISHING, 0, each) for each in values]
        changed = sum(map(np.count_nonzero, cleared)) < sum(map(np.count_nonzero, values))
        if not (changed and np.any(np.abs(values[0]) > _ORDINARY)):
            return None
        return new.add(node.op, x, *map(with_data, constants, cleared), like=node.output)

    return apply(graph, rule)
