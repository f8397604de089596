"""Loops and branches as jobs: those of each body, between a start and an end."""

from collections.abc import Callable, Sequence

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.lowering.placer import BodyEnd, BodyStart, Job, Placer
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.control import Control, Loop
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import dimension, most

JobsOf = Callable[[Graph, Sequence[Place], Sequence[Place]], list[Job]]  # given where its inputs and outputs lie


def add_control(placer: Placer, node: Node, op: Control, jobs_of: JobsOf) -> list[Place]:
    """Returns the places of its results."""
    layers, inputs = (node.name,), [placer.place(x) for x in node.inputs]
    results = [Place.dense(Tensor(node.name, shape, DType(dtype))) for shape, dtype, _ in op.results]

    def enclose(start: BodyStart, flag: Sequence[Place], body: list[Job]) -> None:
        outside = (*flag, *inputs, *results)  # naming them at both ends keeps them alive through every pass
        placer.jobs += [Job(layers, start, outside), *body, Job(layers, BodyEnd(), outside)]

    if not isinstance(op, Loop):
        for body, wanted in zip(op.bodies, (True, False), strict=True):
            enclose(BodyStart(runs_while=wanted), inputs[:1], jobs_of(body, inputs[1:], results))
        return results
    carried, stacks = results[: op.carried], results[op.carried :]
    for first, place in zip(inputs, carried, strict=False):
        placer.copy(layers, first, place)
    for stack in stacks if op.is_conditional else ():
        placer.copy(layers, placer.place(constant(0, stack.dtype)), stack)
    # A pass may read a carried value after it has made the next one, so those are copied at its end.
    following = [Place.dense(Tensor(node.name, place.shape, place.dtype)) for place in carried]
    step = dimension(op.counter, 0, max(most(op.count) - 1, 0))
    ending = Placer(Graph(), [], [])
    for source, place in zip(following, carried, strict=True):
        ending.copy(layers, source, place)
    body_jobs = jobs_of(
        op.bodies[0], [*carried, *inputs[op.carried :]], [*following, *(stack.at([step]) for stack in stacks)]
    )
    start = BodyStart(op.counter, op.count, True if op.is_conditional else None)
    enclose(start, carried[: op.is_conditional], body_jobs + ending.jobs)
    return results
