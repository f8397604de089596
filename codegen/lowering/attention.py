"""Attention as one workload where a machine has a family for it, and as products and a softmax elsewhere."""

from dataclasses import replace

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.lowering.fusion import Fused
from opkiln.codegen.lowering.placer import Job, PlacedEpilogue, Placer, broadcast
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import with_extent
from opkiln.schedules import problems
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.families import has_family
from opkiln.schedules.problems import Access
from opkiln.schedules.sizes import is_open
from opkiln.targets.machines import Gpu, Machine


def spell_out_attention(graph: Graph, machine: Machine) -> Graph:
    """Wherever no family takes it."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(node.op, Attention):
            return None
        features = node.inputs[0].shape[-1], node.output.shape[-1]
        fits = not is_open(*features) and max(features) <= problems.Attention.MOST_FEATURES
        if not (fits and has_family(problems.Attention, machine)):
            return node.op.spelled_out(new, *node.inputs)
        is_rounded = isinstance(machine, Gpu) and machine.precision != node.op.precision
        return (
            new.add(replace(node.op, precision=machine.precision), *node.inputs, like=node.output)
            if is_rounded
            else None
        )

    if not any(isinstance(node.op, Attention) for node in graph.nodes):
        return graph
    return replace(graph.rewritten(rule), calling=graph.calling)


def attention(placer: Placer, node: Node, op: Attention, epilogue: PlacedEpilogue) -> Job:
    """Grouped heads become two axes, along the second of which keys and values stay where they are."""
    *batch, queries, width = epilogue.shape
    q, k, v, *sides = operands = [placer.place(x) for x in node.inputs]
    (keys, depth), heads = k.shape[-2:], len(batch) - 1
    parted = (*batch[:-1], batch[-1] // op.copies, op.copies) if op.copies > 1 else tuple(batch)

    def of_each_head(x: Place, *matrix: int) -> tuple[int, ...]:
        strides = broadcast(x, (*batch, *matrix)).strides
        return with_extent(strides, heads, strides[heads] * op.copies, strides[heads]) if op.copies > 1 else strides

    def of_each_group(x: Place) -> tuple[int, ...]:
        strides = broadcast(x, (*parted[: len(batch)], *x.shape[-2:])).strides
        return with_extent(strides, heads, strides[heads], 0) if op.copies > 1 else strides

    strides = [
        of_each_head(q, queries, depth),
        of_each_group(k),
        of_each_group(v),
        *(of_each_head(side, queries, keys) for side in sides),
        *(of_each_head(place, queries, width) for place in epilogue.places),
    ]
    axes, leading = coalesced(parted, *(each[:-2] for each in strides))
    strides = [(*outer, *each[-2:]) for outer, each in zip(leading, strides, strict=True)]
    for_q, for_k, for_v, *for_sides = map(Access, (x.dtype for x in operands), strides)
    booleans = tuple(i for i, side in enumerate(node.inputs[3:], 1) if side.dtype.kind == "bool")
    scoring = Fused(op.steps, booleans)
    problem = problems.Attention(
        for_q, for_k, for_v, tuple(for_sides), keys, depth, scoring, op.zeroes_nan, op.flagged, op.precision
    )
    return epilogue.job((*axes, queries, width), strides[len(operands) :], problem, *operands)
