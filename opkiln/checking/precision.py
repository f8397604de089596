"""What --precision lets a product do. Checks mark a graph's products with it, and their probes then round as much."""

from dataclasses import replace

import numpy as np

from opkiln.checking.differences import Arrays, Finding, distances, sizes_of
from opkiln.checking.tolerances import root_mean_square
from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Pointwise, Type
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.products import Product
from opkiln.schedules.dtypes import DType

# Of a sum's size, beside the rounding of its operands: for another tie rule, and for short sums in float16.
_SUM_ERRORS = {"f32": 0.0, "tf32": 2.0**-11, "bf16": 2.0**-9, "f16": 2.0**-9}
_TF32_DROPS = 13  # bits


class _Narrowed(Pointwise):
    precision: str
    is_exact = True

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if self.precision == "tf32":
            bits = (x.view(np.uint32) + np.uint32(1 << _TF32_DROPS - 1)) >> _TF32_DROPS << _TF32_DROPS
            narrow = np.asarray(bits, np.uint32).view(np.float32)
        else:
            narrow = x.astype((DType.float16 if self.precision == "f16" else DType.bfloat16).numpy)
        return np.where(np.isfinite(narrow), narrow, x)  # an overflow is a wrong result, and excuses nothing


def allowing(graph: Graph, precision: str) -> Graph:
    """With each float product marked."""

    def marked(node: Node) -> Node:
        node = node.op.with_bodies(node, lambda body: allowing(body, precision))
        if isinstance(node.op, Product | Attention) and node.output.dtype.is_float and node.op.precision != precision:
            return replace(node, op=replace(node.op, precision=precision))
        return node

    return replace(graph, nodes=[*map(marked, graph.nodes)])


def sum_error(node: Node) -> float:
    return _SUM_ERRORS[node.op.precision] if isinstance(node.op, Product | Attention) else 0.0


def with_narrow_operands(graph: Graph) -> Graph:
    """Each marked product rounds what it reads."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not (isinstance(node.op, Product | Attention) and sum_error(node) and node.inputs[0].dtype == "float32"):
            return None
        count = 3 if isinstance(node.op, Attention) else 2
        operands = (
            new.add(_Narrowed(node.op.precision), x) if x.dtype == "float32" else x for x in node.inputs[:count]
        )
        return new.add(node.op, *operands, *node.inputs[count:], like=node.output)

    if not any(map(sum_error, nested_nodes(graph))):
        return graph
    return replace(graph.with_bodies(with_narrow_operands).rewritten(rule), calling=graph.calling)


def cost_of(precision: str, actual: Arrays, reference: Arrays) -> Finding:
    """It judges nothing."""
    notes, largest = [], 0.0
    for name, wanted in reference.items():
        apart = distances(actual[name], wanted) if actual[name].shape == wanted.shape else np.array([np.inf])
        share = root_mean_square(apart) / (root_mean_square(sizes_of(wanted)) or 1)
        notes.append(f"{name!r} moves by {share:.2g} of its rms, and by {apart.max(initial=0):.3g} at most")
        largest = max(largest, apart.max(initial=0))
    return Finding("ok", f"cost of --precision {precision}", "; ".join(notes), largest)
