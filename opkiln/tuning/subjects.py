"""What is tuned or profiled: a sample of each function of a source, for one machine."""

from collections.abc import Iterator, Sequence

from opkiln.checking.differences import Arrays
from opkiln.checking.functions import Sample
from opkiln.checking.straight_parts import straight, visits
from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.ops.control import Control
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Function
from opkiln.codegen.settings import KnobsFor
from opkiln.targets.machines import Cpu


class Subject:
    def __init__(self, samples: Sequence[Sample], machine: Cpu) -> None:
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
        return [each for graph, sample in fixed for each in _parts(primitive_graph(graph, self._machine), sample.feeds)]


def _parts(primitives: Graph, feeds: Arrays) -> Iterator[tuple[list[Job], Arrays]]:
    """Loops and branches are cut out, and the reference gives what comes in and out of them."""
    if not any(isinstance(node.op, Control) or node.op.defines for node in primitives.nodes):
        yield jobs_of(primitives), feeds
        return
    for visit in visits(primitives, feeds, {}):
        part = straight(visit.graph)
        yield jobs_of(part.pinned(visit.sizes)), {str(i): visit.values[x] for i, x in enumerate(part.inputs)}
