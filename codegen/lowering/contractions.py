"""Workloads for the reductions and scheduled stages of users' own operators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.lowering.fusion import Fused
from opkiln.codegen.lowering.placer import Job, PlacedEpilogue, Placer
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.base import Strided, permuted
from opkiln.codegen.ops.custom.primitives import Contract, strided
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Access, Contraction, Expr, Scheduled
from opkiln.schedules.sizes import Shape, most
from opkiln.targets.machines import Machine

_LONG_AXIS = 16  # it fills the vectors of any machine


@dataclass(frozen=True)
class _Term(Fused, key="Term(steps, booleans)"):
    """Families mark the names of an epilogue, and take a problem's term as it comes."""

    def __call__(self, values: Sequence[Expr]) -> Expr:
        return with_opaque_names(super().__call__(values))


def choose_schedule(graph: Graph, node: Node, machine: Machine) -> Tensor | None:
    if not (isinstance(node.op, Contract) and node.op.schedules):
        return None
    own = tuple(each for each in node.op.schedules if machine.name in each.machines)
    return graph.add(replace(node.op, schedules=own[-1:]), *node.inputs, like=node.output)


def _cost(extent: int, strides: Sequence[int]) -> float:
    """Of running vectors along an axis: operands that must be gathered, and lanes that stay empty."""
    return (1 + 4 * sum(stride not in (0, 1) for stride in strides)) * _LONG_AXIS / min(most(extent), _LONG_AXIS)


def _best_last(axes: range, space: Shape, operands: Sequence[Place]) -> tuple[list[int], float]:
    """The axes with the one for the vectors last, and its cost. Before it come those that reread the same lines."""
    costs = {axis: _cost(space[axis], [x.strides[axis] for x in operands]) for axis in axes if space[axis] != 1}
    if not costs:
        return list(axes), float("inf")
    best = min(reversed(costs), key=costs.__getitem__)
    reach = {axis: sum(most(abs(x.strides[axis])) for x in operands) for axis in axes}
    return sorted(axes, key=lambda axis: (axis == best, -reach[axis])), costs[best]


def _in_order(place: Place, order: Sequence[int]) -> Place:
    return replace(place, shape=permuted(place.shape, order), strides=permuted(place.strides, order))


def contraction(placer: Placer, node: Node, op: Contract, epilogue: PlacedEpilogue) -> Job:
    space, rank, operands = (*op.shape, *op.extents), len(op.shape), []
    for x, lines in zip(map(placer.place, node.inputs), op.reads, strict=True):
        start, strides = strided(Strided(x.offset, x.strides), lines, len(space))
        operands.append(replace(x, shape=space, strides=strides, offset=start))
    formula = _Term(op.steps, tuple(i for i, x in enumerate(node.inputs) if x.dtype.kind == "bool"))
    accumulator = op.result_type.stored
    if op.schedules:
        accesses, (schedule,) = tuple(x.access for x in operands), op.schedules
        terms = Contraction(op.combiner, accesses[0], op.extents, accumulator, True, operands=accesses, formula=formula)
        return epilogue.job(op.shape, epilogue.strides, Scheduled(terms, schedule.tile, schedule.steps), *operands)

    outer, across = _best_last(range(rank), space, operands)
    inner, along = _best_last(range(rank, len(space)), space, operands)
    is_row = 2 * along < across and any(x.strides[inner[-1]] == 1 for x in operands)  # lanes are folded at its end
    if is_row:  # no lanes run along the results, so those that reread the same lines come last
        outer.sort(key=lambda axis: -sum(most(abs(x.strides[axis])) for x in operands))
    operands = [_in_order(x, (*outer, *(inner if is_row else sorted(inner)))) for x in operands]
    epilogue = replace(epilogue, places=tuple(_in_order(place, outer) for place in epilogue.places))
    extents, steps = coalesced(operands[0].shape[rank:], *(x.strides[rank:] for x in operands))
    shape, strides_of_all = coalesced(epilogue.shape, *(x.strides[:rank] for x in operands), *epilogue.strides)
    accesses = tuple(Access(x.dtype, (*a, *b)) for x, a, b in zip(operands, strides_of_all, steps, strict=False))
    leading = [x for x in accesses if x.strides[-1 if is_row else len(shape) - 1] == 1] or accesses
    problem = Contraction(op.combiner, leading[0], extents, accumulator, not is_row, operands=accesses, formula=formula)
    return epilogue.job(shape, strides_of_all[len(operands) :], problem, *operands)
