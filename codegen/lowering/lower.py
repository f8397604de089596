"""From a graph to a function: kernels with their knobs and packed weights, in a planned workspace."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering import memory
from opkiln.codegen.lowering.attention import spell_out_attention
from opkiln.codegen.lowering.bands import Banded, in_bands
from opkiln.codegen.lowering.feeding import with_fed_products
from opkiln.codegen.lowering.fusion import fuse
from opkiln.codegen.lowering.in_place import InPlace, with_in_place
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.launches import OVERREAD_BYTES, Launch, launches_of
from opkiln.codegen.lowering.overlap import InLevel, in_levels
from opkiln.codegen.lowering.placer import BodyStart, Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.shared_packings import SharedPackings
from opkiln.codegen.lowering.siblings import Siblings, with_siblings
from opkiln.codegen.lowering.state import StateLayout
from opkiln.codegen.ops.base import ScalarSetup, View
from opkiln.codegen.program import (
    Block,
    Call,
    Function,
    Pointer,
    Repeat,
    SetupCall,
    Step,
    input_ports,
    measured_dimensions,
    output_ports,
)
from opkiln.codegen.settings import Dump, KnobsFor
from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import Size, covering, dimension, dimensions_in, is_open, most, open_sizes
from opkiln.targets.machines import Cpu, Gpu, Machine

_SIZES_TO_CHAIN = 6  # the largest of a model's tensors
_Planned = Launch | Banded | Siblings | InPlace | InLevel | Job


def lower(
    graph: Graph,
    machine: Machine,
    knobs_for: KnobsFor | None = None,
    dump: Dump | None = None,
    packings: SharedPackings | None = None,
) -> Function:
    """`knobs_for` sees each distinct kernel with its default knobs, and may answer with others."""
    if not graph.calling.states:
        primitives = replace(primitive_graph(graph, machine, dump), calling=graph.calling)
        return _function(jobs_of(primitives), graph, machine, knobs_for, packings)
    layout = StateLayout(spell_out_attention(graph, machine))
    jobs = layout.jobs(primitive_graph(layout.graph, machine, dump))
    function = _function(jobs, layout.graph, machine, knobs_for, packings)
    return replace(function, inputs=layout.inputs, outputs=layout.outputs, states=layout.parts)


def lower_each_kernel(
    primitives: Graph, machine: Machine, knobs_for: KnobsFor | None = None, packings: SharedPackings | None = None
) -> list[tuple[Graph, Function]]:
    """Each fused group of a primitive graph as a graph and a function of its own, whose inputs are that graph's."""
    lowered = []
    for group in fuse(primitives):
        if not isinstance(group.nodes[-1].op, View):
            made = {node.output for node in group.nodes}
            read = dict.fromkeys(t for node in group.nodes for t in node.inputs if t.data is None and t not in made)
            part = Graph(list(read), {group.output.name: group.output}, group.nodes)
            lowered.append((part, _function(jobs_of(part), part, machine, knobs_for, packings)))
    return lowered


def _function(
    jobs: Sequence[Job], graph: Graph, machine: Machine, knobs_for: KnobsFor | None, packings: SharedPackings | None
) -> Function:
    if isinstance(machine, Gpu):
        jobs = with_fed_products(jobs, machine)
    launches = launches_of(jobs, machine, knobs_for, packings)
    remaining = iter(launches)
    ordered = [next(remaining) if isinstance(job.work, Workload) else job for job in jobs]
    steps: Sequence[_Planned]
    if isinstance(machine, Cpu) and machine.scarce_memory and machine.one_core:  # in place, bands must run in order
        steps = _in_least_memory(ordered, machine, graph.calling.dims)
    elif isinstance(machine, Cpu):
        steps = with_siblings(in_bands(ordered, machine, knobs_for), machine)
    else:
        steps = [*in_levels(ordered)]
    chains = _scratch_by_step(steps)
    layout = _Layout(steps, chains, graph.calling.dims)
    calling = graph.calling
    function = Function(
        "" if calling.is_main else calling.function,
        input_ports(graph),
        output_ports(graph),
        [],
        dims=list(calling.dims),
        limits=calling.limits,
        blocks=list(layout.blocks.values()),
        bounds=dimensions_in(*_stated_sizes(graph)) + measured_dimensions(graph),
        definitions=layout.definitions,
        alias=(calling.function or None) if calling.is_main else None,
    )
    function.steps += layout.nested(iter(steps))
    if function.blocks:
        function.fullest_layers = _layers_of(steps[layout.fullest_step])
    function.constants = [np.asarray(buffer.data, order="C") for buffer in layout.constants if buffer.data is not None]
    read_past = [layout.blocks.get(launch.places[0].buffer) for launch in launches if launch.overreads]
    end = max([memory.extent(function.blocks), *(b.offset + b.size + OVERREAD_BYTES for b in read_past if b)])
    _size_workspace(function, end, chains)
    if layout.open_bytes is not None:
        function.workspace_bytes = layout.open_bytes + OVERREAD_BYTES
    return function


def _scratch_by_step(steps: Sequence[_Planned]) -> dict[int, int]:
    return {number: step.scratch_bytes for number, step in enumerate(steps) if isinstance(step, Banded)}


def _in_least_memory(ordered: Sequence[Launch | Job], machine: Cpu, dims: Sequence[str]) -> Sequence[_Planned]:
    """Layers run in place. Chains of bands replace ever smaller tensors too, if that saves a tenth."""
    sizes = {place.buffer.size for step in ordered for place in step.places if place.buffer.space == "workspace"}
    best, least = list[_Planned](ordered), math.inf
    for most_whole in [None] if is_open(*sizes) else sorted(sizes, reverse=True)[:_SIZES_TO_CHAIN]:
        chained = in_bands(ordered, machine, None, most_whole)
        steps: list[_Planned] = [*with_in_place(chained, [step.places for step in chained])]
        scratch = _scratch_by_step(steps)
        if (
            size := memory.extent_with_scratch([*_Layout(steps, scratch, dims).blocks.values()], scratch)
        ) < 0.9 * least:
            best, least = steps, size
    return best


def _layers_of(step: _Planned) -> tuple[str, ...]:
    if isinstance(step, Job):
        return step.layers
    single = step.launch if isinstance(step, InPlace | InLevel) else step
    launches = [single] if isinstance(single, Launch) else single.launches
    return tuple(dict.fromkeys(layer for launch in launches for layer in launch.job.layers))


def _stated_sizes(graph: Graph) -> list[Size]:
    return [size for x in graph.inputs for size in graph.calling.shapes.get(x.name, x.shape)]


def _size_workspace(function: Function, end: int, chains: Mapping[int, int]) -> None:
    """`end` is how far kernels reach into the blocks, and `chains` has the scratch that each such step needs."""
    function.scratch_bytes = max(chains.values(), default=0)
    # Scratch is used only during chains, so it may cover the blocks that are dead then.
    beside = memory.alive_in(function.blocks, chains)
    function.workspace_bytes = max(memory.extent(beside), end - function.scratch_bytes)
    function.blocks += [
        Block("bands", function.workspace_bytes, size, step, step, is_scratch=True) for step, size in chains.items()
    ]


class _Layout:
    """Turns the steps' places into pointers."""

    def __init__(self, steps: Sequence[_Planned], scratch: Mapping[int, int], dims: Sequence[str]) -> None:
        blocks: dict[Buffer, Block] = {}
        for step, places in enumerate(each.places for each in steps):
            for buffer in (place.buffer for place in places if place.buffer.space == "workspace"):
                first = blocks[buffer].first_step if buffer in blocks else step
                blocks[buffer] = Block(buffer.name, 0, memory.aligned(covering(buffer.size, dims)), first, step)
        self.constants: dict[Buffer, int] = {}
        self.definitions: dict[str, Size] = {}
        self.open_bytes: Size | None = None
        overlaps: memory.Overlaps = {}
        if is_open(*(block.size for block in blocks.values())):
            self._plan_open(blocks)
        else:
            numbers = {buffer: number for number, buffer in enumerate(blocks)}
            in_place = (step for step in steps if isinstance(step, InPlace))
            overlaps = {(numbers[each.buffers[0]], numbers[each.buffers[1]]): each.overlap for each in in_place}
            self.blocks = dict(zip(blocks, memory.plan(list(blocks.values()), scratch, overlaps), strict=True))
            self._offsets = {buffer: block.offset for buffer, block in self.blocks.items()}
        alive = memory.alive_by_step([*self.blocks.values()], overlaps)
        self.fullest_step = max(range(len(alive)), key=lambda step: alive[step] + scratch.get(step, 0))

    def _plan_open(self, blocks: Mapping[Buffer, Block]) -> None:
        """`blocks` then shows the plan at the bounds."""
        slots, sizes = memory.plan_in_slots(list(blocks.values()))
        starts, bounds = [0], [0, *accumulate(map(most, sizes))]
        for slot, size in enumerate(sizes[:-1], 1):
            self.definitions[name := f"slot {slot}"] = starts[-1] + size
            starts.append(dimension(name, 0, bounds[slot]))
        self.open_bytes = sum(sizes)
        self._offsets = {buffer: starts[slot] for buffer, slot in zip(blocks, slots, strict=True)}
        self.blocks = {
            buffer: replace(block, offset=bounds[slot], size=most(block.size))
            for (buffer, block), slot in zip(blocks.items(), slots, strict=True)
        }

    def pointer(self, place: Place) -> Pointer:
        buffer, offset = place.buffer, place.offset * place.dtype.bytes
        if buffer.space == "workspace":
            return Pointer("workspace", 0, self._offsets[buffer] + offset)
        index = self.constants.setdefault(buffer, len(self.constants)) if buffer.space == "constant" else buffer.index
        return Pointer("output" if buffer.space == "state" else buffer.space, index, offset)

    def nested(self, steps: Iterator[_Planned]) -> Iterator[Step]:
        """Up to the end of the body that they are in."""
        for step in steps:
            if isinstance(step, InLevel):
                yield replace(self.call(step.launch, {}), beside_previous=not step.is_first)
            elif not isinstance(step, Job):
                yield self.call(step, {}) if isinstance(step, Launch) else step.step(self.call)
            elif isinstance(work := step.work, ScalarSetup):
                arguments: tuple[Pointer | Size, ...] = (*map(self.pointer, step.places), *work.sizes)
                yield SetupCall(step.layers, *work.c_function(), arguments, work.defines.name if work.defines else "")
            elif isinstance(work, BodyStart):
                flag = None if work.runs_while is None else self.pointer(step.places[0])
                yield Repeat(step.layers, work.counter, work.count, flag, bool(work.runs_while), (*self.nested(steps),))
            else:
                return

    def call(self, launch: Launch, in_scratch: Mapping[Buffer, Pointer]) -> Call:
        def pointer(place: Place) -> Pointer:
            start = in_scratch.get(place.buffer)
            return (
                replace(start, offset=start.offset + place.offset * place.dtype.bytes) if start else self.pointer(place)
            )

        pointers = map(pointer, launch.places)
        kernel, moved = launch.kernel, sum(place.bytes_touched for place in launch.places)
        tasks = kernel.tasks
        arguments: tuple[Pointer | Size, ...] = (*pointers, *open_sizes(kernel.workload))
        return Call(launch.job.layers, kernel, arguments, tasks.count, tasks.grain, kernel.workload.steps, moved)
