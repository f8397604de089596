"""Quantized models stay in integers. Every rewrite here keeps each bit of the result."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant, evaluate_node
from opkiln.codegen.ops.arithmetic import Cast, Clamp
from opkiln.codegen.ops.movement import Pad, Reshape
from opkiln.codegen.ops.quantized import Dequantize, Lookup, Quantize, Requantize, every_byte
from opkiln.codegen.passes.rewriting import apply, as_pass, is_per_axis, made_by, relabels, varying


def _selects_values(node: Node) -> bool:
    return node.op.selects and not (node.op.has_empty_windows or relabels(node))


def _only_relabels(node: Node) -> bool:
    return isinstance(node.op, Reshape) or node.op == Cast(node.inputs[0].dtype)


def _in_integers(graph: Rewrite, node: Node, quantize: Quantize, parts: list[Tensor]) -> Tensor:
    op = node.op
    if isinstance(op, Pad):
        op = replace(op, value=int(quantize.levels(op.value)))
    moved = graph.add(op, *parts, *node.inputs[len(parts) :], name=f"{node.output.name}/quantized")
    return graph.add(Dequantize(), moved)


def _reals(quantize: Quantize, levels: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return (levels.astype(np.int32) - quantize.quant.zero_point).astype(np.float32) * quantize.quant.scale


def _is_lossless(quantize: Quantize) -> bool:
    """Whether quantizing gives back every byte that was dequantized, in their order."""
    quant, levels = quantize.quant, every_byte(quantize.dtype)
    if quant.axis is not None or not quant.scale > 0:
        return False
    return np.array_equal(quantize.levels(_reals(quantize, levels)), levels)


@as_pass
def dequantize_after_moving(graph: Rewrite, node: Node) -> Tensor | None:
    """Movements and maxima of a dequantized tensor work on its integers."""
    if not _selects_values(node):
        return None
    sources = [made.inputs[0] for x in node.op.data_operands(node) if (made := made_by(graph, x, Dequantize))]
    if len(sources) < len(node.op.data_operands(node)) or len({(q.dtype, q.quant) for q in sources}) > 1:
        return None
    quantize = Quantize(sources[0].dtype, sources[0].affine)
    if not sources[0].dtype.is_byte or not _is_lossless(quantize):
        return None
    if isinstance(node.op, Pad) and _reals(quantize, quantize.levels(node.op.value)) != np.float32(node.op.value):
        return None
    return _in_integers(graph, node, quantize, sources)


def _functions_of_bytes(graph: Graph) -> set[Tensor]:
    """The float tensors that are made from dequantized ones and constants by elementwise work and movements."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, Dequantize) and node.inputs[0].dtype.is_byte:
            found.add(node.output)
        elif node.output.dtype == "float32" and all(x in found for x in node.op.data_operands(node) if x.data is None):
            found.update([node.output] if node.op.is_pointwise(node) or _selects_values(node) else [])
    return found


def quantize_before_moving(graph: Graph) -> Graph:
    """A Quantize goes before the movements that part it from a Dequantize, as in a concatenation of several scales."""
    from_bytes, readers, outputs = _functions_of_bytes(graph), graph.consumers(), set(graph.outputs.values())
    targets: dict[Tensor, Quantize] = {}  # for the movements whose result is only ever quantized, and only one way
    for node in reversed(graph.nodes):
        y = node.output
        # Not a maximum: it would keep a NaN of the arithmetic before it, and the zero point of that NaN may lose.
        if y in from_bytes and y not in outputs and _selects_values(node) and not node.op.pools:
            ways = {r.op if isinstance(r.op, Quantize) else targets.get(r.output) for r in readers[y]}
            if len(ways) == 1 and (way := ways.pop()) and _is_lossless(way):
                targets[y] = way

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        quantize = targets.get(node.output)
        if quantize is None:
            return None
        parts = [
            new.add(quantize, x, name=f"{x.name}/quantized")
            if x.data is None
            else constant(quantize.levels(x.data), name=x.name, quant=quantize.quant)
            for x in node.op.data_operands(node)
        ]
        return _in_integers(new, node, quantize, parts)

    return apply(graph, rule)


class Table(NamedTuple):
    """A tensor as a function of each byte of `source`."""

    source: Tensor
    values: np.ndarray
    steps: int  # how many nodes compute it


def _cheapest_form(graph: Rewrite, table: Table, y: Tensor) -> Tensor:
    """Arithmetic stays on vector code, which a table does not, so it is used wherever it gives the same bytes."""
    x, values = table.source, table.values
    if x.dtype == y.dtype and (values == every_byte(x.dtype)).all():
        return x
    if y.quant and not x.quant and np.ptp(shifts := values.astype(np.int32) - every_byte(x.dtype)) == 0:
        # Between uint8 and int8, as for a camera's bytes, that is a change of zero point.
        quant = replace(y.quant, zero_points=(y.quant.zero_point - int(shifts[0]),))
        return graph.add(Requantize(), graph.add(Reshape(x.shape), x, like=replace(x, quant=quant)), like=y)
    if x.quant and y.quant:
        low, high = ((int(level) - y.quant.zero_point) * float(y.quant.scale) for level in (values.min(), values.max()))
        for op in (Requantize(), Clamp(low, high)):
            if (evaluate_node(Node("", op, (x,), y), [every_byte(x.dtype)]) == values).all():
                return graph.add(op, x, like=y)
    return graph.add(Lookup(), x, constant(values, name=f"{y.name}/table", quant=y.quant), like=y)


def make_tables(graph: Graph) -> Graph:
    """Elementwise nodes that make one byte from one other byte and scalar constants become a single node."""
    tables: dict[Tensor, Table] = {}

    def table_of(new: Rewrite, x: Tensor) -> Table | None:
        # A byte tensor with several readers is stored anyway, so tables start again from it.
        if x.dtype.is_byte and (x not in tables or new.is_shared(x)):
            return Table(x, every_byte(x.dtype), 0)
        return tables.get(x)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        y = node.output
        if not node.op.is_pointwise(node) or is_per_axis(node) or _only_relabels(node):
            return None
        if any(x.data is not None and x.size != 1 for x in node.op.data_operands(node)):
            return None
        known = {x: table for x in varying(node) if (table := table_of(new, x))}
        sources = {table.source for table in known.values()}
        if len(known) < len(varying(node)) or len(sources) != 1 or (source := sources.pop()).shape != y.shape:
            return None
        values = [known[x].values if x.data is None else x.data.ravel() for x in node.inputs]
        table = Table(source, evaluate_node(node, values), 1 + max(table.steps for table in known.values()))
        result = _cheapest_form(new, table, y) if y.dtype.is_byte and table.steps > 1 else None
        if result is not None and result.quant != y.quant:
            result = new.add(Reshape(y.shape), result, like=y)
        if result is not source:
            tables[result or y] = table
        return result

    return graph.rewritten(rule)
