"""Loops and branches as jobs: those of each body, between a start and an end."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.lowering.placer import BodyEnd, BodyStart, Job, Placer
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.control import Control, Loop, Result, results_of
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, dimension, least, maximum, most

JobsOf = Callable[[Graph, Sequence[Place], Sequence[Place]], list[Job]]  # given where its inputs and outputs lie


def add_control(placer: Placer, node: Node, op: Control, readers: Sequence[Node], jobs_of: JobsOf) -> list[Place]:
    """Returns the places of its results, which `readers` pick."""
    wanted = {reader.op.index: placer.wanted.get(reader.output) for reader in readers if isinstance(reader.op, Result)}
    results = [wanted.get(i) or _new_place(node, shape, dtype) for i, (shape, dtype, _) in enumerate(op.results)]
    inputs = [placer.place(x) for x in node.inputs]

    def body_jobs(body: Graph, sources: Sequence[Place], targets: Sequence[Place]) -> list[Job]:
        setups = [*body.outputs.values()][len(targets) :]
        return jobs_of(body, sources, [*targets, *map(Place.dense, setups)])

    if isinstance(op, Loop):
        return (_add_conditional_loop if op.is_conditional else _add_loop)(placer, node, op, results, body_jobs)
    for body, truth in zip(op.bodies, (True, False), strict=True):
        _enclose(placer, node, BodyStart(runs_while=truth), [*inputs, *results], body_jobs(body, inputs[1:], results))
    return results


def _new_place(node: Node, shape: Shape, dtype: str) -> Place:
    return Place.dense(Tensor(node.name, shape, DType(dtype)))


def _enclose(placer: Placer, node: Node, start: BodyStart, outside: Sequence[Place], body: list[Job]) -> None:
    """Naming the places from outside at both ends keeps them alive through every pass."""
    placer.jobs += [Job((node.name,), start, tuple(outside)), *body, Job((node.name,), BodyEnd(), tuple(outside))]


def _add_loop(placer: Placer, node: Node, op: Loop, results: list[Place], jobs_of: JobsOf) -> list[Place]:
    """No pass copies what it carries. A value lies in two rows that take turns, or in its own stack if it has one."""
    inputs, outputs = [placer.place(x) for x in node.inputs], results_of(op.bodies[0])
    step = dimension(op.counter, 0, max(most(op.count) - 1, 0))
    sources, targets = list(inputs), [*results[: op.carried], *(stack.at([step]) for stack in results[op.carried :])]
    stacks = {y: index for index, y in enumerate(outputs) if index >= op.carried}
    for i, y in enumerate(outputs[: op.carried]):
        if (stack := stacks.pop(y, None)) is None:
            rows, numbers = _new_place(node, (2, *y.shape), y.dtype), (0, step % 2, (step + 1) % 2, op.count % 2)
        elif least(op.count) > 1:  # the first value waits in the last row, which the first pass does not write
            last = op.count - 1
            rows, numbers = results[stack], (last, step - 1 + op.count * maximum(1 - step, 0), step, last)
        else:
            rows, numbers = _new_place(node, (op.count + 1, *y.shape), y.dtype), (0, step, step + 1, op.count)
            results[stack] = replace(rows, shape=(op.count, *y.shape), offset=y.size)
            targets[stack] = rows.at([step + 1])
        first, sources[i], targets[i], results[i] = (rows.at([number]) for number in numbers)
        placer.copy((node.name,), inputs[i], first)
    body = jobs_of(op.bodies[0], sources, targets)
    _enclose(placer, node, BodyStart(op.counter, op.count), [*sources, *targets], body)
    return results


def _add_conditional_loop(placer: Placer, node: Node, op: Loop, results: list[Place], jobs_of: JobsOf) -> list[Place]:
    """Any pass may be the last, so each ends by copying what it carries to one place."""
    inputs, carried = [placer.place(x) for x in node.inputs], results[: op.carried]
    following = [_new_place(node, place.shape, place.dtype) for place in carried]
    step, ending = dimension(op.counter, 0, max(most(op.count) - 1, 0)), Placer(Graph(), [], [])
    for first, latest, place in zip(inputs, following, carried, strict=False):
        placer.copy((node.name,), first, place)
        ending.copy((node.name,), latest, place)
    sources, rows = [*carried, *inputs[op.carried :]], [stack.at([step]) for stack in results[op.carried :]]
    body = jobs_of(op.bodies[0], sources, [*following, *rows]) + ending.jobs
    _enclose(placer, node, BodyStart(op.counter, op.count, runs_while=True), [*sources, *rows], body)
    return results
