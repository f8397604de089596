"""Float scales and shifts by constants, such as batch normalisation: merged, and folded into weights and biases."""

from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Additive, Mul, Sub
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.products import Conv, MatMul, Product
from opkiln.codegen.passes.rewriting import apply, made_only_for_this, with_data
from opkiln.codegen.passes.rounding import ahead_of_steps, is_normal, is_power_of_two, rounded_away
from opkiln.codegen.passes.views import before_transposes, transposed
from opkiln.schedules.encodings import EncodedArray

# A larger constant may be there to overflow or to round off digits, as 1.5 * 2^23 does when it is added and taken off.
LARGEST_CONSTANT = 2.0**16


class Affine(NamedTuple):
    """x * scale + shift. Both are float64, and have x's rank."""

    x: Tensor
    scale: np.ndarray
    shift: np.ndarray


def as_affine(node: Node | None) -> Affine | None:
    """The node as arithmetic of one float tensor with a constant of moderate size."""
    if node is None or not isinstance(node.op, Additive | Mul | Div) or node.output.dtype != "float32":
        return None
    constant_first = node.inputs[0].data is not None
    x, other = node.inputs[::-1] if constant_first else node.inputs
    if other.data is None or x.data is not None or x.shape != node.output.shape:
        return None
    value = other.data.astype(np.float64).reshape((1,) * (x.rank - other.rank) + other.shape)
    ones, zeros = np.ones_like(value), np.zeros_like(value)
    match node.op:
        case Div():
            is_moderate = (abs(value) >= 1 / LARGEST_CONSTANT).all() and is_normal(1 / value) and is_normal(value)
            return Affine(x, 1 / value, zeros) if is_moderate and not constant_first else None
        case _ if not (abs(value) <= LARGEST_CONSTANT).all():
            return None
        case Sub():
            return Affine(x, -ones, value) if constant_first else Affine(x, ones, -value)
        case Add():
            return Affine(x, ones, value)
    return Affine(x, value, zeros)


def _per_channel(values: np.ndarray, channels: int) -> np.ndarray | None:
    """One value for each index of the last axis, if they vary along no other."""
    return np.broadcast_to(values.ravel(), channels) if values.size == values.shape[-1] else None


def _has_float_constants(node: Node) -> bool:
    return node.inputs[0].dtype == "float32" and all(t.data is not None for t in node.inputs[1:])


def _weights_and_bias(node: Node) -> tuple[np.ndarray, np.ndarray]:
    weights, *bias = (t.data for t in node.inputs[1:])
    assert weights is not None
    return weights, np.asarray(bias[0], np.float64) if bias else np.zeros(node.output.shape[-1])


def _product(graph: Rewrite, node: Node, x: Tensor, weights: np.ndarray, bias: np.ndarray) -> Tensor:
    w = node.inputs[1]
    graph.layer = node.name
    biases = [constant(bias, "float32", f"{w.name}/bias")] if bias.any() else []
    return graph.add(node.op, x, w if weights is w.data else with_data(w, weights), *biases)


def _folded_output_scale(graph: Rewrite, node: Node, keeps_bits: bool) -> Tensor | None:
    affine = as_affine(node)
    product = made_only_for_this(graph, affine.x, Product) if affine else None
    if affine is None or product is None or not _has_float_constants(product):
        return None
    scale, shift = (_per_channel(values, node.output.shape[-1]) for values in (affine.scale, affine.shift))
    if scale is None or shift is None:
        return None
    weights, bias = _weights_and_bias(product)
    if keeps_bits and (not is_power_of_two(scale) or (bias.any() and shift.any())):
        return None
    factors = scale if isinstance(product.op, MatMul) else scale[:, None, None, None]
    if not (_can_scale(weights, factors) and _can_scale(bias, scale)):
        return None
    return _product(graph, product, product.inputs[0], _scaled(weights, factors), bias * scale + shift)


def _can_scale(values: np.ndarray, factors: np.ndarray) -> bool:
    """Narrow weights would not stay so."""
    if isinstance(values, EncodedArray):
        return bool((factors == 1).all())
    return bool((abs(factors) == 1).all()) or (is_normal(values) and is_normal(values * factors))


def _scaled(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return weights if (factors == 1).all() else weights * factors


def fold_output_scales(graph: Graph) -> Graph:
    """Arithmetic with a constant for each channel goes into the weights and bias of the product before it."""
    steps = ahead_of_steps(graph)
    return apply(graph, lambda new, node: _folded_output_scale(new, node, node.output in steps))


def _for_each_weight(op: Conv | MatMul, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values for each input channel, shaped to broadcast against the weights."""
    if isinstance(op, MatMul):
        return values[:, None]
    return values.reshape(op.groups, 1, 1, -1).repeat(len(weights) // op.groups, 0)


def _folded_input_scales(graph: Rewrite, node: Node, keeps_bits: bool) -> Tensor | None:
    op = node.op
    if not isinstance(op, Conv | MatMul) or not _has_float_constants(node) or graph.is_shared(node.inputs[0]):
        return None
    x, order = before_transposes(graph, node.inputs[0], range(node.inputs[0].rank))
    if not as_affine(graph.producer(x)) or (isinstance(op, MatMul) and node.inputs[1].rank != 2):
        return None
    first, channels, (weights, bias) = x, node.inputs[0].shape[-1], _weights_and_bias(node)
    while not graph.is_shared(x) and (affine := as_affine(graph.producer(x))):
        scale = _per_channel(affine.scale.transpose(order), channels)
        if scale is None or affine.shift.any() or (keeps_bits and not is_power_of_two(scale)):
            break
        if not _can_scale(weights, factors := _for_each_weight(op, weights, scale)):
            break
        x, weights = affine.x, _scaled(weights, factors)
    return None if x is first else _product(graph, node, transposed(graph, x, order), weights, bias)


def fold_input_scales(graph: Graph) -> Graph:
    """A factor for each channel goes into the product after it.

    A shift never does: the sum would cancel against the bias, and lose the digits that centring the input keeps.
    """
    steps = ahead_of_steps(graph)
    return apply(graph, lambda new, node: _folded_input_scales(new, node, node.output in steps))


def merge_factors(graph: Graph) -> Graph:
    """Division by a constant becomes a product, and two products become one, if the factor is exact or need not be."""
    steps, forgiving = ahead_of_steps(graph), rounded_away(graph)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        outer = as_affine(node)
        if outer is None or isinstance(node.op, Additive):
            return None
        forms = [(outer.x, outer.scale)] if isinstance(node.op, Div) else []
        inner = as_affine(made_only_for_this(new, outer.x, Mul))
        if inner and 1 in (inner.scale.size, outer.scale.size) and node.output not in steps:
            forms.insert(0, (inner.x, inner.scale * outer.scale))
        for x, scale in forms:
            # Two products whose joint factor does not fit have rounded anyway, but a quotient may have been exact.
            if is_normal(scale) and (isinstance(node.op, Mul) or node.output in forgiving or _fits_float32(scale)):
                factor = constant(scale, "float32", f"{node.name}/factor")
                return x if np.all(factor.data == 1) else new.add(Mul(), x, factor)
        return None

    return apply(graph, rule)


def _fits_float32(values: np.ndarray) -> bool:
    """But for the rounding of a float64 reciprocal."""
    return np.allclose(values.astype(np.float32), values, rtol=2.0**-50, atol=0)
