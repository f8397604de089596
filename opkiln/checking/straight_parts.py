"""A graph as parts without loops and branches, whose kernels can be run one by one on the values that they meet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.control import Control, Result
from opkiln.schedules.sizes import pinned, with_sizes


@dataclass(frozen=True)
class Visit:
    """One run of a graph or of a body in it, by the reference."""

    graph: Graph
    values: Mapping[Tensor, np.ndarray]
    sizes: Mapping[str, int]  # with those that it measures, and its loops' counters


def visits(graph: Graph, feeds: Arrays, dims: Mapping[str, int]) -> Iterator[Visit]:
    """The graph's, and the last one of each body that runs. A first pass often starts from zeros."""
    values = graph.evaluate(feeds, sizes=dims)
    sizes = {**dims, **{node.op.defines.name: int(values[node.output]) for node in graph.nodes if node.op.defines}}
    yield Visit(graph, values, sizes)
    for node in graph.nodes:
        if isinstance(op := node.op, Control):
            fixed, last = with_sizes(op, partial(pinned, values=sizes)), list[tuple[int, Arrays, Mapping[str, int]]]()
            fixed.run([values[x] for x in node.inputs], partial(_noted, fixed, last))
            for index, inputs, counters in last:
                yield from visits(op.bodies[index], inputs, {**sizes, **counters})


def _noted(
    op: Control,
    last: list[tuple[int, Arrays, Mapping[str, int]]],
    index: int,
    inputs: Sequence[np.ndarray],
    counters: Mapping[str, int],
) -> list[np.ndarray]:
    body = op.bodies[index]
    last[:] = [(index, {x.name: value for x, value in zip(body.inputs, inputs, strict=True)}, counters)]
    return body.call(inputs, counters)


def straight(graph: Graph) -> Graph:
    """What its loops and branches give are inputs, and what they read are outputs."""
    nodes = [node for node in graph.nodes if not isinstance(node.op, Control | Result)]
    given = [node.output for node in graph.nodes if isinstance(node.op, Result)]
    read = dict.fromkeys(x for node in graph.nodes if isinstance(node.op, Control) for x in node.inputs)
    outputs = dict(enumerate([*graph.outputs.values(), *(node.output for node in nodes if node.output in read)]))
    return replace(graph, inputs=graph.inputs + given, outputs={str(i): y for i, y in outputs.items()}, nodes=nodes)
