"""From a graph to a function: kernels with their knobs and packed weights, in a planned workspace."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering.attention import spell_out_attention
from opkiln.codegen.lowering.bands import in_bands
from opkiln.codegen.lowering.feeding import with_fed_products
from opkiln.codegen.lowering.fusion import fuse
from opkiln.codegen.lowering.in_place import with_in_place
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.launches import Launch, launches_of
from opkiln.codegen.lowering.overlap import in_levels
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.shared_packings import SharedPackings
from opkiln.codegen.lowering.siblings import with_siblings
from opkiln.codegen.lowering.state import StateLayout
from opkiln.codegen.lowering.workspace import Layout, Planned
from opkiln.codegen.ops.base import View
from opkiln.codegen.program import Function, input_ports, measured_dimensions, output_ports
from opkiln.codegen.settings import Dump, KnobsFor
from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import dimensions_in, is_open
from opkiln.targets.machines import Cpu, Gpu, Machine

_SIZES_TO_CHAIN = 6  # the largest of a model's tensors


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
    steps: Sequence[Planned]
    if isinstance(machine, Cpu) and machine.scarce_memory and machine.one_core:  # in place, bands must run in order
        steps = _in_least_memory(ordered, machine, graph.calling.dims)
    elif isinstance(machine, Cpu):
        steps = with_siblings(in_bands(ordered, machine, knobs_for), machine)
    else:
        steps = [*in_levels(ordered)]
    calling = graph.calling
    layout = Layout(steps, calling.dims)
    calls = [*layout.nested(iter(steps))]
    workspace_bytes, blocks = layout.workspace(launches)
    stated_sizes = (size for x in graph.inputs for size in calling.stated_shape(x))
    return Function(
        "" if calling.is_main else calling.function,
        input_ports(graph),
        output_ports(graph),
        calls,
        [np.asarray(buffer.data, order="C") for buffer in layout.constants if buffer.data is not None],
        workspace_bytes,
        layout.scratch_bytes,
        dims=list(calling.dims),
        limits=calling.limits,
        blocks=blocks,
        bounds=dimensions_in(*stated_sizes) + measured_dimensions(graph),
        definitions=layout.definitions,
        alias=(calling.function or None) if calling.is_main else None,
        fullest_layers=layout.fullest_layers,
    )


def _in_least_memory(ordered: Sequence[Launch | Job], machine: Cpu, dims: Sequence[str]) -> Sequence[Planned]:
    """Layers run in place. Chains of bands replace ever smaller tensors too, if that saves a tenth."""
    sizes = {place.buffer.size for step in ordered for place in step.places if place.buffer.space == "workspace"}
    best, least = list[Planned](ordered), math.inf
    for most_whole in [None] if is_open(*sizes) else sorted(sizes, reverse=True)[:_SIZES_TO_CHAIN]:
        chained = in_bands(ordered, machine, None, most_whole)
        steps: list[Planned] = [*with_in_place(chained, [step.places for step in chained])]
        if (size := Layout(steps, dims).extent) < 0.9 * least:
            best, least = steps, size
    return best
