"""What is tuned or profiled: a sample of each function of a source, for one machine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from opkiln.checking.differences import Arrays
from opkiln.checking.functions import Sample
from opkiln.checking.straight_parts import straight, visits
from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering.feeding import with_fed_products
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.ops.control import Control
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Call, Function
from opkiln.codegen.settings import KnobsFor
from opkiln.schedules.cpu.banding import Chain
from opkiln.schedules.kernel import Kernel, Tunable
from opkiln.targets.machines import Gpu, Machine
from opkiln.tuning.experiments import timed_calls
from opkiln.tuning.sites import Pick, Plan, Site
from opkiln.tuning_file.records import Record, candidates_of


class Subject:
    def __init__(self, samples: Sequence[Sample], machine: Machine) -> None:
        self.samples, self.feeds, self._machine = samples, [sample.feeds for sample in samples], machine
        self._optimized = [optimize(sample.function.graph) for sample in samples]

    def functions(self, knobs_for: KnobsFor | None) -> list[Function]:
        """Whatever the knobs, they make the same calls in the same order."""
        return [lower(graph, self._machine, knobs_for) for graph in self._optimized]

    def fault(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays] | None = None) -> str | None:
        """What is wrong with the functions' outputs. It is quicker given what the default knobs computed."""
        twins: Sequence[Arrays | None] = defaults or [None] * len(outputs)
        return next(filter(None, map(Sample.fault, self.samples, outputs, twins)), None)

    def inner_jobs(self) -> list[tuple[list[Job], Arrays]]:
        """The work whose faults the outputs might hide, with its feeds. Only fixed sizes can be run apart."""
        pairs = zip(self._optimized, self.samples, strict=True)
        fixed = ((graph, sample) for graph, sample in pairs if sample.function.has_layers and not sample.dims)
        machine = self._machine
        parts = [each for graph, sample in fixed for each in _parts(primitive_graph(graph, machine), sample.feeds)]
        return [(with_fed_products(jobs, machine), x) for jobs, x in parts] if isinstance(machine, Gpu) else parts


def _parts(primitives: Graph, feeds: Arrays) -> Iterator[tuple[list[Job], Arrays]]:
    """Loops and branches are cut out, and the reference gives what comes in and out of them."""
    if not any(isinstance(node.op, Control) or node.op.defines for node in primitives.nodes):
        yield jobs_of(primitives), feeds
        return
    for visit in visits(primitives, feeds, {}):
        part = straight(visit.graph)
        yield jobs_of(part.pinned(visit.sizes)), {str(i): visit.values[x] for i, x in enumerate(part.inputs)}


@dataclass(eq=False, kw_only=True)
class KernelSite(Site):
    """One whose candidates can be compiled."""

    kernel: Tunable


def code_for(pick: Pick) -> list[Kernel]:
    """What must be compiled to try it."""
    kernel = cast(KernelSite, pick[0]).kernel
    return [replace(kernel, knobs=pick[1])] if isinstance(kernel, Kernel) else []


def knobs_of(plan: Plan) -> KnobsFor:
    return {cast(KernelSite, site).kernel: knobs for site, knobs in plan.items()}.get


def sites_of(subject: Subject) -> tuple[list[Function], list[KernelSite]]:
    """The subject with default knobs, and its kernels."""
    asked: list[Tunable] = []
    functions = subject.functions(asked.append)
    calls, places = timed_calls(functions), defaultdict[Tunable, list[int]](list)
    for index, call in enumerate(calls):
        places[call.kernel].append(index)
    sites = []
    for kernel in dict.fromkeys(asked):
        chain = kernel.workload if isinstance(kernel.workload, Chain) else None
        if own := _stages(chain, calls) if chain else places[kernel]:
            layers = tuple(dict.fromkeys(layer for index in own for layer in calls[index].layers))
            known = (Record.blank(kernel), kernel.knobs, own, layers, candidates_of(kernel)[1:])
            sites.append(KernelSite(*known, is_chain=chain is not None, kernel=kernel))
    return functions, sites


def _stages(chain: Chain, calls: Sequence[Call]) -> list[int]:
    workloads, length = tuple(call.kernel.workload for call in calls), len(chain.stages)
    starts = (start for start in range(len(calls)) if workloads[start : start + length] == chain.stages)
    return sorted({start + stage for start in starts for stage in range(length)})
