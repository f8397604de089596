"""How far a right result may lie from the reference's.

Integer arithmetic must match bit for bit. Float sums may be rounded in any order, and a later steep function, argmax
or quantize can magnify that without bound. So where a plain tolerance is exceeded, the reference is run again with
its roundings disturbed, and the result is allowed to drift twice as far as the reference then does.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from opkiln.checking.differences import Allowance, Arrays, distances, magnitudes, masked
from opkiln.checking.precision import sum_error, with_narrow_operands
from opkiln.checking.tolerances import Comparison, Tolerance, compare, first_fault, is_blank, root_mean_square
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Additive
from opkiln.codegen.ops.control import Control, nested_nodes
from opkiln.codegen.ops.products import Product
from opkiln.schedules.dtypes import DType

ROUNDING = 1e-5  # about a hundred units in float32's last place: room for long sums and polynomial approximations
MARGIN = 2  # a result may drift this many times as far as the disturbed reference does
_PROBES = ((0, 1), (0, -1), (1, 1), (1, -1))  # seeds and signs; with both signs, a value on a boundary crosses it

Disturbance = Callable[[Node, np.ndarray, np.ndarray], np.ndarray]  # also takes noise, uniform in (-1, 1)


def disturbed_references(graph: Graph, feeds: Arrays, disturb: Disturbance) -> list[Arrays]:
    graph = with_narrow_operands(graph)

    def probe(seed: int, sign: int) -> Arrays:
        rng = np.random.default_rng(seed)
        return graph.reference(feeds, lambda node, y: disturb(node, y, sign * rng.uniform(-1, 1, y.shape)))

    return [probe(*each) for each in _PROBES]


def is_quantized(graph: Graph) -> bool:
    return any(t.quant and t.data is None for node in nested_nodes(graph) for t in (*node.inputs, node.output))


def rounds_freely(node: Node, in_one_kernel: bool = False) -> bool:
    return node.output.dtype.is_float and not (node.op.is_exact or (in_one_kernel and node.op.rounds_one_way))


def inexact_tensors(graph: Graph, in_one_kernel: bool = False) -> set[Tensor]:
    inexact: set[Tensor] = set()
    for node in graph.nodes:
        inner = (each for body in node.op.bodies for each in nested_nodes(body)) if isinstance(node.op, Control) else ()
        if any(rounds_freely(each, in_one_kernel) for each in (node, *inner)) or not inexact.isdisjoint(node.inputs):
            inexact.add(node.output)
    return inexact


def zero_of(tensor: Tensor) -> Allowance:
    return tensor.quant.arrays(tensor.rank)[1] if tensor.quant else 0


def blank_outputs(graph: Graph, outputs: Arrays) -> list[str]:
    return [name for name, y in graph.outputs.items() if y.size and is_blank(outputs[name], zero_of(y))]


def with_rounding_errors(node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    # Sums of whole numbers are exact, as a dynamic quantizer's are. The cast after it would turn 4.99995 into 4.
    if isinstance(node.op, Additive) and np.all((values == np.rint(values)) & (np.abs(values) < np.float32(2**24))):
        return values
    sizes = magnitudes(values) if isinstance(node.op, Product) else np.nan_to_num(np.abs(values), posinf=0)
    with np.errstate(over="ignore"):
        disturbed = np.asarray(values + (ROUNDING + sum_error(node)) * sizes * noise, values.dtype)
    return np.where(np.isinf(disturbed), values, disturbed)  # a mask at the type's limit stays finite


def scatter(tensor: Tensor, center: np.ndarray, others: Sequence[np.ndarray], each: Allowance = 0.0) -> Tolerance:
    """`each`, and twice as far as the others lie from `center`. One index or flag that moves excuses no other."""
    apart = np.nan_to_num([distances(other, center) for other in others], posinf=0)
    if tensor.quant is None and not DType.of_array(center).is_float:
        return Tolerance(each + MARGIN * apart.max(0))
    mask = masked(center)
    each, apart = each + mask * MARGIN * (apart * mask).max(initial=0), apart * ~mask
    return Tolerance(each, MARGIN * float(apart.max(initial=0)), MARGIN * max(map(root_mean_square, apart)))


def plain_allowance(expected: np.ndarray, share: float = ROUNDING) -> Allowance:
    return share * magnitudes(expected) if DType.of_array(expected).is_float else 0.0


def tolerances_of(
    graph: Graph, feeds: Arrays, expected: Arrays, in_one_kernel: bool = False, may_drift: bool = True
) -> dict[str, Iterator[Tolerance]]:
    """For each output, growing ones that are worked out as they are asked for. `expected` is the reference."""

    def disturb(node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return with_rounding_errors(node, values, noise) if rounds_freely(node, in_one_kernel) else values

    inexact = inexact_tensors(graph, in_one_kernel)
    probes = cache(partial(disturbed_references, graph, feeds, disturb))

    def tolerances(name: str, y: Tensor) -> Iterator[Tolerance]:
        yield Tolerance(plain := plain_allowance(expected[name]) if y in inexact else 0.0)
        if y in inexact and may_drift:
            yield scatter(y, expected[name], [probe[name] for probe in probes()], plain)

    return {name: tolerances(name, y) for name, y in graph.outputs.items()}


def against_reference(
    graph: Graph, feeds: Arrays, actual: Arrays, expected: Arrays, in_one_kernel: bool = False, may_drift: bool = True
) -> list[Comparison]:
    """One for each output."""
    ladders = tolerances_of(graph, feeds, expected, in_one_kernel, may_drift)
    return [compare(n, actual[n], expected[n], zero_of(y), ladders[n]) for n, y in graph.outputs.items()]


def reference_mismatch(graph: Graph, feeds: Arrays, actual: Arrays, expected: Arrays) -> str | None:
    """What is wrong with `actual`, if anything."""
    return first_fault(against_reference(graph, feeds, actual, expected))
