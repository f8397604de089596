"""From a graph to a function: kernels with their knobs and packed weights, in a planned workspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.lowering import memory
from opkiln.codegen.lowering.fusion import fuse
from opkiln.codegen.lowering.jobs import Job, jobs_of
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.lowering.primitives import Dump, primitive_graph
from opkiln.codegen.ops.base import ScalarSetup, View
from opkiln.codegen.program import Block, Call, Function, Pointer, Port, SetupCall, Step
from opkiln.schedules.families import kernel_for
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.problems import Product, Workload
from opkiln.targets.machines import Machine

KnobsFor = Callable[[Kernel], Any]

_OVERREAD_BYTES = 64  # what an integer product may read past its input


def lower(graph: Graph, machine: Machine, knobs_for: KnobsFor | None = None, dump: Dump | None = None) -> Function:
    """`knobs_for` sees each distinct kernel with its default knobs, and may answer with others."""
    return _function(primitive_graph(graph, machine, dump), graph, machine, knobs_for)


def lower_each_kernel(
    primitives: Graph, machine: Machine, knobs_for: KnobsFor | None = None
) -> list[tuple[Graph, Function]]:
    """Each fused group of a primitive graph as a graph and a function of its own, whose inputs are that graph's."""
    lowered = []
    for group in fuse(primitives):
        if not isinstance(group.nodes[-1].op, View):
            made = {node.output for node in group.nodes}
            read = dict.fromkeys(t for node in group.nodes for t in node.inputs if t.data is None and t not in made)
            part = Graph(list(read), {group.output.name: group.output}, group.nodes)
            lowered.append((part, _function(part, part, machine, knobs_for)))
    return lowered


def _port(name: str, tensor: Tensor) -> Port:
    if (quant := tensor.quant) is None:
        return Port(name, tensor.dtype, tensor.shape)
    if quant.axis is None:
        return Port(name, tensor.dtype, tensor.shape, None, float(quant.scale), quant.zero_point)
    return Port(name, tensor.dtype, tensor.shape, None, quant.scales, quant.zero_points)


@dataclass(frozen=True)
class Launch:
    """A job with its kernel, and with its packed weights among its places."""

    job: Job
    kernel: Kernel | None
    places: tuple[Place, ...]


def _launches(jobs: Sequence[Job], machine: Machine, knobs_for: KnobsFor | None) -> list[Launch]:
    @cache
    def kernel_of(workload: Workload) -> Kernel:
        kernel = kernel_for(workload, machine)
        knobs = knobs_for(kernel) if knobs_for else None
        return kernel if knobs is None else replace(kernel, knobs=knobs)

    def launch(job: Job) -> Launch:
        if isinstance(job.work, ScalarSetup):
            return Launch(job, None, job.places)
        kernel, (x, *others) = kernel_of(job.work), job.places
        if job.weights is not None:
            others.insert(0, Place.dense(constant(kernel.pack(job.weights)), "constant"))
        return Launch(job, kernel, (x, *others))

    # Set-ups may refuse their arguments, which they must do before anything is written.
    return [launch(job) for job in sorted(jobs, key=lambda job: not isinstance(job.work, ScalarSetup))]


def _function(primitives: Graph, graph: Graph, machine: Machine, knobs_for: KnobsFor | None) -> Function:
    launches = _launches(jobs_of(primitives), machine, knobs_for)
    function = Function(
        "", [_port(t.name, t) for t in graph.inputs], [_port(name, t) for name, t in graph.outputs.items()], []
    )
    blocks = _planned([launch.places for launch in launches])
    constants: dict[Buffer, int] = {}

    def pointer(place: Place) -> Pointer:
        buffer, offset = place.buffer, place.offset * place.itemsize
        if buffer.space == "workspace":
            return Pointer("workspace", 0, blocks[buffer].offset + offset)
        index = constants.setdefault(buffer, len(constants)) if buffer.space == "constant" else buffer.index
        return Pointer(buffer.space, index, offset)

    function.steps = [_step(launch, tuple(map(pointer, launch.places))) for launch in launches]
    function.constants = [buffer.data.copy("C") for buffer in constants if buffer.data is not None]
    function.blocks = list(blocks.values())
    ends = [
        blocks[launch.places[0].buffer].offset + launch.places[0].buffer.size + _OVERREAD_BYTES
        for launch in launches
        if _overreads(launch.job)
    ]
    function.workspace_bytes = memory.aligned(max([memory.extent(function.blocks), *ends]))
    return function


def _overreads(job: Job) -> bool:
    problem = job.work.problem if isinstance(job.work, Workload) else None
    return isinstance(problem, Product) and problem.x.dtype != "float32"


def _planned(uses: Sequence[Sequence[Place]]) -> dict[Buffer, Block]:
    blocks: dict[Buffer, Block] = {}
    for step, places in enumerate(uses):
        for buffer in (place.buffer for place in places if place.buffer.space == "workspace"):
            first = blocks[buffer].first_step if buffer in blocks else step
            blocks[buffer] = Block(buffer.name, 0, memory.aligned(buffer.size), first, step)
    return dict(zip(blocks, memory.plan(list(blocks.values())), strict=True))


def _step(launch: Launch, arguments: tuple[Pointer, ...]) -> Step:
    job, kernel = launch.job, launch.kernel
    if kernel is None:
        assert isinstance(job.work, ScalarSetup)
        return SetupCall(job.layers, *job.work.c_function(), arguments)
    moved = sum(place.bytes_touched for place in launch.places)
    return Call(job.layers, kernel, arguments, kernel.tasks.count, kernel.tasks.grain, kernel.workload.steps, moved)
