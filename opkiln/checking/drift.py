"""How far a right result may lie from the reference's.

Integer arithmetic must match bit for bit. Float sums may be rounded in any order, and a later steep function, argmax
or quantize can magnify that without bound. So where a plain tolerance is exceeded, the reference is run again with
its roundings disturbed, and the result is allowed to drift a few times as far as the reference then does.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opkiln.checking.differences import Allowance, Arrays, distances, first_mismatch, magnitudes
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Cast, Clamp, Clip, Mul
from opkiln.codegen.ops.base import ScalarSetup, View
from opkiln.codegen.ops.logic import Div, Maximum, PRelu, Where
from opkiln.codegen.ops.movement import Concat, Gather, Pad
from opkiln.codegen.ops.products import Product
from opkiln.codegen.ops.quantized import Dequantize, Lookup, Scaled

ROUNDING = 1e-5  # about a hundred units in float32's last place: room for long sums and polynomial approximations
MARGIN = 3  # a result may drift this many times as far as the disturbed reference does
_PROBES = ((0, 1), (0, -1), (1, 1), (1, -1))  # seeds and signs; with both signs, a value on a boundary crosses it

MOVEMENTS = (View, Concat, Pad, Gather)
_NEVER_ROUND = (*MOVEMENTS, Cast, Clamp, Clip, Dequantize, Lookup, Maximum, Scaled, ScalarSetup, Where)
# IEEE 754 fixes these results, so a kernel has no freedom. Passes have: they merge factors.
_ROUND_ONE_WAY = (Mul, Div, PRelu)

Disturbance = Callable[[Node, np.ndarray, np.ndarray], np.ndarray]  # also takes noise, uniform in (-1, 1)


def disturbed_references(graph: Graph, feeds: Arrays, disturb: Disturbance) -> list[Arrays]:
    def probe(seed: int, sign: int) -> Arrays:
        rng = np.random.default_rng(seed)
        return graph.reference(feeds, lambda node, y: disturb(node, y, sign * rng.uniform(-1, 1, y.shape)))

    return [probe(*each) for each in _PROBES]


def is_quantized(graph: Graph) -> bool:
    return any(t.quant and t.data is None for node in graph.nodes for t in (*node.inputs, node.output))


def rounds_freely(node: Node, in_one_kernel: bool = False) -> bool:
    exact = (*_NEVER_ROUND, *(_ROUND_ONE_WAY if in_one_kernel else ()))
    takes_extremes = getattr(node.op, "combiner", None) in ("max", "min")
    return node.output.dtype.startswith("float") and not (isinstance(node.op, exact) or takes_extremes)


def with_rounding_errors(node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    sizes = magnitudes(values) if isinstance(node.op, Product) else np.nan_to_num(np.abs(values), posinf=0)
    return np.asarray(values + ROUNDING * sizes * noise, values.dtype)


def spread(tensor: Tensor, center: np.ndarray, others: Sequence[np.ndarray]) -> Allowance:
    """How far the others lie from `center`. One index or flag that moves says nothing about the tensor's others."""
    apart = np.nan_to_num([distances(other, center) for other in others], posinf=0)
    return float(apart.max(initial=0)) if tensor.quant or center.dtype.kind == "f" else apart.max(0, initial=0)


def plain_allowances(expected: Arrays, share: float) -> Mapping[str, Allowance]:
    return {name: share * magnitudes(y) if y.dtype.kind == "f" else 0.0 for name, y in expected.items()}


def drift_allowances(graph: Graph, feeds: Arrays, center: Arrays, in_one_kernel: bool = False) -> dict[str, Allowance]:
    """For each output, a few times as far as the reference moves from `center` when its roundings are disturbed."""

    def disturb(node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return with_rounding_errors(node, values, noise) if rounds_freely(node, in_one_kernel) else values

    probes = disturbed_references(graph, feeds, disturb)
    return {name: MARGIN * spread(y, center[name], [p[name] for p in probes]) for name, y in graph.outputs.items()}


def reference_mismatch(
    graph: Graph, feeds: Arrays, actual: Arrays, expected: Arrays, in_one_kernel: bool = False
) -> str | None:
    """What is wrong with `actual`, if anything. `expected` is the graph's reference on the feeds."""
    inexact: set[Tensor] = set()
    for node in graph.nodes:
        if rounds_freely(node, in_one_kernel) or not inexact.isdisjoint(node.inputs):
            inexact.add(node.output)
    plain = plain_allowances(expected, ROUNDING)
    allowed = {name: plain[name] if tensor in inexact else 0.0 for name, tensor in graph.outputs.items()}
    if (fault := first_mismatch(actual, expected, allowed)) is None or not inexact:
        return fault
    drifts = drift_allowances(graph, feeds, expected, in_one_kernel)
    return first_mismatch(actual, expected, {name: allowed[name] + drifts[name] for name in allowed})
