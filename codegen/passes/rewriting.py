"""How a rule is applied to a graph, and the questions that rules ask about nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from types import UnionType

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Rule, Tensor
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.movement import Reshape
from opkiln.schedules.encodings import as_held

Pass = Callable[[Graph], Graph]


def apply(graph: Graph, *rules: Rule) -> Graph:
    """Each node is answered by the first rule that accepts it. The answer keeps the node's name and quantization."""

    def answer(new: Rewrite, node: Node) -> Tensor | None:
        if is_per_axis(node):
            return None
        count = len(new.nodes)
        result = new.first_answer(node, rules)
        if result is None:
            return None
        if result.data is not None:
            return replace(node.output, data=result.data)
        if result.quant != node.output.quant:
            return new.add(Reshape(result.shape), result, like=node.output)
        if len(new.nodes) > count and new.nodes[-1].output is result:
            last = new.nodes.pop()
            return new.add(last.op, *last.inputs, like=node.output)
        return result

    return graph.rewritten(answer)


def as_pass(rule: Rule) -> Pass:
    """A pass that only applies this rule."""
    return wraps(rule)(lambda graph: apply(graph, rule))


def varying(node: Node) -> list[Tensor]:
    """The inputs that are not constants, each once."""
    return [tensor for tensor in dict.fromkeys(node.inputs) if tensor.data is None]


def is_per_axis(node: Node) -> bool:
    """Whether scales are tied to an axis of a run-time tensor. Such a node is left as it is."""
    return any(t.data is None and t.quant and t.quant.axis is not None for t in (*node.inputs, node.output))


def relabels(node: Node) -> bool:
    """Whether a movement gives its numbers another scale or zero point."""
    return node.op.moves and node.inputs[0].quant != node.output.quant


def made_by(graph: Rewrite, tensor: Tensor, kind: type | UnionType) -> Node | None:
    """The tensor's producer, if it is of this kind and does nothing else."""
    node = graph.producer(tensor, kind)
    return node if node and not relabels(node) and not is_per_axis(node) else None


def made_only_for_this(graph: Rewrite, tensor: Tensor, kind: type | UnionType) -> Node | None:
    """As `made_by`, for a tensor that has one reader, so that the producer goes away with it."""
    return None if graph.is_shared(tensor) else made_by(graph, tensor, kind)


def scalar(tensor: Tensor) -> float | None:
    """The value of a float constant with one element."""
    if tensor.data is None or tensor.size != 1 or tensor.dtype != "float32":
        return None
    return float(tensor.data.item())


def with_data(tensor: Tensor, data: np.ndarray) -> Tensor:
    """A constant like `tensor`, holding other values."""
    return replace(tensor, shape=data.shape, data=as_held(data, tensor.dtype, "C"))


def rebuilt(graph: Graph, node: Node, op: Op, operands: list[Tensor], change: str) -> Tensor:
    """The node on other `data_operands`. Its values are arranged otherwise, so `change` is added to its name."""
    inputs = (*operands, *node.inputs[len(node.op.data_operands(node)) :])
    return graph.add(op, *inputs, name=f"{node.output.name.removesuffix(f'/{change}')}/{change}", like=node.output)
