"""Where a rewrite may round floats in another way: what becomes of a tensor's last bit."""

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Additive, Mul
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.functions import Erf
from opkiln.codegen.ops.logic import Where
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import Product

_FLOAT = np.finfo(np.float32)


def is_normal(values: np.ndarray | float) -> bool:
    """Whether the values are zeros, or float32 numbers with all their digits."""
    size = np.abs(values)
    return bool(np.all((size == 0) | ((size >= _FLOAT.tiny) & (size <= _FLOAT.max))))


def is_power_of_two(values: np.ndarray) -> bool:
    return bool((np.abs(np.frexp(values)[0]) == 0.5).all())


def ahead_of_steps(graph: Graph, quantizers: bool = True) -> set[Tensor]:
    """The tensors whose last bit can decide a comparison or a whole number, with no product in between.

    Rounding to the nearest, as `quantizers` do, steps at halves, where a model has no reason to put its values.
    """
    found: set[Tensor] = set()
    for node in reversed(graph.nodes):
        op = node.op
        passes_on = op.is_pointwise(node) or op.moves or (op.pools and quantizers)
        decides = quantizers if op.rounds_to_nearest else op.jumps or (passes_on and node.output in found)
        if decides:
            found.update(node.inputs)
        elif isinstance(op, Attention) and any(step.jumps for step, _ in op.steps):
            found.update(node.inputs[3:])
    return found


def rounded_away(graph: Graph) -> set[Tensor]:
    """The tensors that go only into products, softmaxes and erf, whose own rounding is as large as their last bit."""
    readers, outputs, steps = graph.consumers(), set(graph.outputs.values()), ahead_of_steps(graph)
    found: set[Tensor] = set()

    def absorbs(reader: Node, x: Tensor) -> bool:
        if isinstance(reader.op, Attention):  # its masks may be compared
            return x not in reader.inputs[3:] and reader.output not in steps
        if isinstance(reader.op, Additive | Where):  # an attention mask; any other sum may cancel the leading digits
            return reader.output in found and all(isinstance(r.op, Softmax) for r in readers[reader.output])
        if isinstance(reader.op, Product | Softmax | Erf):
            return reader.output not in steps
        return (isinstance(reader.op, Mul) or reader.op.moves) and reader.output in found

    for node in reversed(graph.nodes):
        if node.output not in outputs and all(absorbs(reader, node.output) for reader in readers[node.output]):
            found.add(node.output)
    return found
