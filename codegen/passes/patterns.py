"""Float operators that exporters spell out in simpler ones."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from opkiln.codegen.graph import Graph, Node, Rewrite, Rule, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Clamp, Clip, HardSigmoid, HardSwish, Mul, Sub, Unary
from opkiln.codegen.ops.functions import Erf, Gelu, Reciprocal, Rsqrt, Sqrt, Tanh
from opkiln.codegen.ops.logic import Div, Extreme, Maximum, Minimum, Pow
from opkiln.codegen.ops.normalization import Normalize
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.passes.rewriting import apply, as_pass, made_by, made_only_for_this, scalar
from opkiln.codegen.passes.rounding import ahead_of_steps, is_normal
from opkiln.codegen.passes.scaling import LARGEST_CONSTANT, as_affine

_DEPTH = 5  # how far a match looks back; the longest is the cubic inside Gelu's tanh
_DIGITS = 1e-6  # constants in a file are float32, and are often typed with seven digits


def _as_clamp(node: Node) -> tuple[Tensor, Clamp] | None:
    x, *others = node.inputs[::-1] if isinstance(node.op, Extreme) and node.inputs[0].data is not None else node.inputs
    bounds = [bound for other in others if (bound := scalar(other)) is not None and not math.isnan(bound)]
    if x.dtype != "float32" or x.shape != node.output.shape or len(bounds) < len(others):
        return None
    match node.op:
        case Clamp() as clamp:
            return x, clamp
        case Minimum():
            return x, Clamp(high=bounds[0])
        case Maximum() | Clip():
            return x, Clamp(*bounds)
    return None


@as_pass
def merge_clamps(graph: Rewrite, node: Node) -> Tensor | None:
    """Minima and maxima with constants become a Clamp, and a Clamp of a Clamp becomes one."""
    if not isinstance(node.op, Clamp | Clip | Extreme) or (found := _as_clamp(node)) is None:
        return None
    x, outer = found
    inner = made_only_for_this(graph, x, Clamp)
    if inner is None or not isinstance(inner.op, Clamp):
        return graph.add(outer, x)
    low, high = (min(max(bound, outer.low), outer.high) for bound in (inner.op.low, inner.op.high))
    return graph.add(Clamp(low, high), *inner.inputs)


def _polynomial(graph: Rewrite, y: Tensor, x: Tensor, depth: int = _DEPTH) -> Polynomial | None:
    """`y` as a polynomial in `x`, if arithmetic with scalar constants is all that lies between them."""
    if y is x:
        return Polynomial([0, 1])
    if (value := scalar(y)) is not None:
        return Polynomial([value]) if abs(value) <= LARGEST_CONSTANT else None
    node = made_by(graph, y, Add | Sub | Mul | Div | Pow) if depth else None
    a, b = (_polynomial(graph, t, x, depth - 1) for t in node.inputs) if node else (None, None)
    if node is None or a is None or b is None:
        return None
    match node.op:
        case Sub():
            return a - b
        case Add():
            return a + b
        case Mul():
            return a * b
        case Div() if b.degree() == 0 and b.coef[0]:
            return a / b.coef[0]
        case Pow() if b.degree() == 0 and b.coef[0] in (2, 3):
            return a ** int(b.coef[0])
    return None


def _equals(found: Polynomial | None, *coefficients: float) -> bool:
    if found is None or len(found.coef) != len(coefficients):
        return False
    return np.allclose(found.coef, coefficients, rtol=_DIGITS, atol=0)


def _unscaled(graph: Rewrite, y: Tensor) -> list[tuple[Tensor, float, float]]:
    """Each (x, scale, shift) of scalars for which y = x * scale + shift, from y itself backwards."""
    found = [(y, 1.0, 0.0)]
    while len(found) < _DEPTH and (affine := as_affine(graph.producer(found[-1][0]))) and affine.scale.size == 1:
        _, scale, shift = found[-1]
        found.append((affine.x, scale * affine.scale.item(), scale * affine.shift.item() + shift))
    return found


def _activation(graph: Rewrite, x: Tensor, gated: Tensor) -> tuple[Unary, float] | None:
    """The function f and the factor for which x * gated = f(x) * factor."""
    gate, scale, shift = _unscaled(graph, gated)[-1]
    node = made_by(graph, gate, HardSigmoid | Clamp | Erf | Tanh)
    inner = _polynomial(graph, node.inputs[0], x) if node else None
    if node is None or inner is None:
        return None
    match node.op:
        case HardSigmoid(alpha, beta) if not shift and _equals(inner, 0, 1) and alpha > 0 and 0 <= beta <= 1:
            return HardSwish(alpha, beta), scale
        case Clamp(0, high) if not shift and 0 < high < math.inf and inner.degree() == 1 and inner.coef[1] > 0:
            alpha, beta = float(inner.coef[1] / high), float(inner.coef[0] / high)
            # A gate that opens far from zero has digits that x * alpha + beta would cancel.
            return (HardSwish(alpha, beta), scale * high) if 0 <= beta <= 1 and is_normal(alpha) else None
        case Erf() if scale == shift and _equals(inner, 0, math.sqrt(0.5)):
            return Gelu(), 2 * scale
        case Tanh() if scale == shift and _equals(inner / math.sqrt(2 / math.pi), 0, 1, 0, 0.044715):
            return Gelu(approximate=True), 2 * scale
    return None


def _gated_activation(graph: Rewrite, node: Node) -> Tensor | None:
    if not isinstance(node.op, Mul) or node.output.dtype != "float32":
        return None
    for scaled, gated in (node.inputs, node.inputs[::-1]):
        for x, scale, shift in _unscaled(graph, scaled):
            found = _activation(graph, x, gated) if not shift and x.shape == node.output.shape else None
            if found and is_normal(found[1] * scale):
                y, factor = graph.add(found[0], x), np.float32(found[1] * scale)
                return y if factor == 1 else graph.add(Mul(), y, constant(factor))
    return None


def _apply_unless_steps_follow(graph: Graph, rule: Rule) -> Graph:
    """These operators multiply by reciprocals, so a whole number may come out one bit short."""
    steps = ahead_of_steps(graph, quantizers=False)
    return apply(graph, lambda new, node: None if node.output in steps else rule(new, node))


def find_activations(graph: Graph) -> Graph:
    """x times a gate of x becomes HardSwish or Gelu."""
    return _apply_unless_steps_follow(graph, _gated_activation)


def _under_root(graph: Rewrite, node: Node) -> tuple[Tensor, Tensor] | None:
    """(a, b) where the node computes a / sqrt(b)."""
    if isinstance(node.op, Div):
        root = made_by(graph, node.inputs[1], Sqrt)
        return (node.inputs[0], root.inputs[0]) if root else None
    pairs = (node.inputs, node.inputs[::-1])
    return next(((a, b) for a, factor in pairs if (b := _under_inverse_root(graph, factor))), None)


def _under_inverse_root(graph: Rewrite, y: Tensor) -> Tensor | None:
    if (node := made_by(graph, y, Rsqrt | Pow | Reciprocal | Div)) is None:
        return None
    match node.op:
        case Rsqrt():
            return node.inputs[0]
        case Pow():
            return node.inputs[0] if scalar(node.inputs[1]) == -0.5 else None
        case Div() if scalar(node.inputs[0]) != 1:
            return None
    root = made_by(graph, node.inputs[-1], Sqrt)
    return root.inputs[0] if root else None


def _normalization(graph: Rewrite, node: Node) -> Tensor | None:
    quotient = _under_root(graph, node) if isinstance(node.op, Mul | Div) and node.output.dtype == "float32" else None
    if quotient is None:
        return None
    deviation, (variance, scale, epsilon) = quotient[0], _unscaled(graph, quotient[1])[-1]
    mean_square = made_by(graph, variance, Mean)
    if not (mean_square and isinstance(mean_square.op, Mean)) or scale != 1 or deviation.shape != node.output.shape:
        return None
    square, axes = mean_square.inputs[0], mean_square.op.axes
    if square.rank != node.output.rank or not _equals(_polynomial(graph, square, deviation), 0, 0, 1):
        return None
    centering = made_by(graph, deviation, Sub)
    mean = made_by(graph, centering.inputs[1], Mean) if centering else None
    if centering and mean and mean.op == mean_square.op and mean.inputs == centering.inputs[:1]:
        return graph.add(Normalize(axes, epsilon), *mean.inputs)
    return graph.add(Normalize(axes, epsilon, centered=False), deviation)


def find_normalizations(graph: Graph) -> Graph:
    """(x - mean) / sqrt(variance + epsilon), and x / sqrt(mean square + epsilon), become Normalize."""
    return _apply_unless_steps_follow(graph, _normalization)
