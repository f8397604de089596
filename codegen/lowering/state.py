"""Keeps a graph's states in one buffer of the caller's, which is its function's last output.

The buffer starts with a header of int64: whether a call has been made, then each open extent of the states. So a
buffer of zeros is a reset one. A state has the strides of its largest shape, and one that grows is appended in place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, State, Tensor, constant
from opkiln.codegen.lowering.jobs import placed_jobs
from opkiln.codegen.lowering.memory import aligned
from opkiln.codegen.lowering.placer import Job, Placer
from opkiln.codegen.lowering.places import Buffer, Place, Space
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.logic import Where
from opkiln.codegen.ops.movement import Concat, Reshape, Slice, Transpose
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.run_time_sizes import Measure, size_tensor
from opkiln.codegen.program import Port, StatePart, input_ports, output_ports
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Dimension, Shape, Size, dense_strides, dimension, dimensions_in, is_open, least, most

_STARTED = Dimension("has started", 0, 1)  # no model's dimension has a space in its name


@dataclass(frozen=True)
class _Kept:
    state: State
    stated: Shape  # the input's, in dimensions that no relation has replaced
    place: Place  # of the input


class StateLayout:
    """`graph` reads and writes the header too, and takes only the dimensions that a caller can know."""

    def __init__(self, graph: Graph) -> None:
        inputs, calling = {x.name: x for x in graph.inputs}, graph.calling
        stated = {name: calling.stated_shape(x) for name, x in inputs.items()}
        self._new_extents = {
            old: new
            for state in calling.states
            for old, new in zip(stated[state.input], graph.outputs[state.output].shape, strict=True)
            if is_open(old)
        }
        self._header = Tensor("state header", (1 + len(self._new_extents),), DType.int64)
        self._buffer = Buffer("state", "state", aligned(self._header.nbytes))
        self._kept = [
            _Kept(state, stated[state.input], self._place(graph, inputs[state.input], graph.outputs[state.output]))
            for state in calling.states
        ]
        held = {state.input for state in calling.states}
        shown = dimensions_in(*(size for name, shape in stated.items() if name not in held for size in shape))
        self._own = [each for each in dimensions_in(*self._new_extents) if each not in shown]
        self.graph = self._with_header(graph)
        self.inputs = [port for port in input_ports(graph) if port.name not in held]
        made = {state.output for state in calling.states}
        self.outputs = [port for port in output_ports(graph) if port.name not in made]
        self._buffer.index = len(self.outputs)
        self.outputs.append(Port("state", DType.uint8, (self._buffer.size,), role="state"))

    def _place(self, graph: Graph, x: Tensor, y: Tensor) -> Place:
        capacity = [max(most(old), most(new)) for old, new in zip(x.shape, y.shape, strict=True)]
        order = list(range(x.rank))
        if is_open(*x.shape[-2:-1]) and _is_multiplied_transposed(graph, y):
            order[-2:] = order[-1], order[-2]
            capacity[-2] = capacity[-2] // 32 * 32 + 48  # rows that start on cache lines, in different sets
        strides = dict(zip(order, dense_strides([capacity[axis] for axis in order]), strict=True))
        place = Place(self._buffer, x.dtype.stored, x.shape, (*map(strides.__getitem__, range(x.rank)),))
        start, self._buffer.size = self._buffer.size, aligned(self._buffer.size + math.prod(capacity) * x.dtype.bytes)
        return replace(place, offset=start // x.dtype.bytes)

    def _with_header(self, graph: Graph) -> Graph:
        first, limits = Graph([*graph.inputs, self._header], layer="state"), list(graph.calling.limits)

        def read(word: int, into: Dimension) -> Size:
            first.outputs[f"state {into.name}"] = first.add(Measure(into), first.add(Slice(0, word, 1), self._header))
            return dimension(into.name, into.least, into.most)

        for word, (old, new) in enumerate(self._new_extents.items(), 1):
            (each,) = dimensions_in(old)
            if each in self._own:
                read(word, each)
                limits.append(Limit(f"the next call's {old}", new, least=least(old)))
            else:
                change = (read(word, Dimension(f"last {old}", 0, most(new))) - old) * read(0, _STARTED)
                limits.append(Limit(f"the change of {old} since the last call on this state", change, 0, 0))
        inputs, begun = {x.name: x for x in graph.inputs}, {}
        for state in graph.calling.states:
            if state.initial is not None and state.initial.tobytes().strip(b"\0"):
                x, started = inputs[state.input], first.add(Cast("bool"), first.add(Slice(0, 0, 1), self._header))
                chosen = first.add(Where(), started, x, constant(state.initial, x.dtype, quant=x.quant), like=x)
                begun[x] = chosen if x.rank else first.add(Reshape(()), chosen)
        rest = graph.with_inputs(begun)
        first.nodes += rest.nodes
        first.outputs[self._header.name] = size_tensor(first, np.array([1, *self._new_extents.values()]), DType.int64)
        dims = tuple(name for name in graph.calling.dims if name not in {each.name for each in self._own})
        calling = replace(graph.calling, dims=dims, limits=tuple(limits))
        return replace(first, outputs=rest.outputs | first.outputs, calling=calling)

    @property
    def parts(self) -> tuple[StatePart, ...]:
        return tuple(
            StatePart(
                Port.of(Tensor(kept.state.input, kept.stated, self._dtype(kept)), kept.state.input, kept.place.strides),
                kept.state.output,
                kept.place.offset * kept.place.dtype.bytes,
            )
            for kept in self._kept
        )

    def _dtype(self, kept: _Kept) -> DType:
        return self.graph.outputs[kept.state.output].dtype

    def jobs(self, primitives: Graph) -> list[Job]:
        """All that is not appended is made in the workspace, and copied once nothing reads the old state any more."""
        header = Place(self._buffer, DType.int64, self._header.shape, (1,))
        homes = {kept.state.input: kept.place for kept in self._kept} | {self._header.name: header}
        inputs = _caller_places("input", self.inputs, [(x.name, x) for x in primitives.inputs]) | homes
        outputs = _caller_places("output", self.outputs, list(primitives.outputs.items()))
        producers, ending = primitives.producers(), Placer(Graph(), [], [])
        for old, name in [*((k.state.input, k.state.output) for k in self._kept), (self._header.name,) * 2]:
            y, node = primitives.outputs[name], producers.get(primitives.outputs[name])
            home = replace(homes[old], shape=y.shape)
            past = next(x for x in primitives.inputs if x.name == old)
            if y is past or (node and isinstance(node.op, Concat) and node.inputs[0] is past):
                outputs[name] = home
            else:
                ending.copy((name,), outputs[name], home)
        places = [inputs[x.name] for x in primitives.inputs], [*outputs.values()]
        return placed_jobs(primitives, *places) + ending.jobs


def _caller_places(space: Space, ports: Sequence[Port], tensors: Sequence[tuple[str, Tensor]]) -> dict[str, Place]:
    """In the workspace for those that are no arguments."""
    indices = {port.name: index for index, port in enumerate(ports) if port.role != "state"}
    return {name: Place.dense(x, space, indices[name]) if name in indices else Place.dense(x) for name, x in tensors}


def _is_multiplied_transposed(graph: Graph, y: Tensor) -> bool:
    """As keys are. A product reads its second operand in place only along contiguous columns."""
    readers = graph.consumers()
    for node in readers[y]:
        if isinstance(node.op, Transpose) and node.op.perm[-1] == y.rank - 2:
            return any(isinstance(each.op, MatMul) and each.inputs[1] is node.output for each in readers[node.output])
    return False
