"""What is tuned or profiled: a model or an operator list, with sample inputs and the means to judge its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from opkiln.checking.differences import Arrays, first_mismatch
from opkiln.checking.drift import ROUNDING, plain_allowances, reference_mismatch
from opkiln.checking.operators import allowances
from opkiln.checking.samples import model_inputs, operator_sample
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.core import Operator
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Function
from opkiln.codegen.settings import KnobsFor
from opkiln.targets.machines import Cpu


class Subject(ABC):
    feeds: list[Arrays]  # for each function

    @abstractmethod
    def functions(self, knobs_for: KnobsFor | None) -> list[Function]:
        """Whatever the knobs, they make the same calls in the same order."""

    @abstractmethod
    def reference_mismatch(self, outputs: Sequence[Arrays]) -> str | None:
        """What is wrong with the functions' outputs, by numpy's."""

    @abstractmethod
    def tuned_mismatch(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays]) -> str | None:
        """The same, and quickly, given what the default knobs computed."""

    def inner_jobs(self) -> list[Job]:
        """The work whose faults the outputs might hide."""
        return []


class Model(Subject):
    def __init__(self, graph: Graph, machine: Cpu, files: Sequence[str], seed: int) -> None:
        """The files are for its first function."""
        self.graph, self._graphs, self._machine = graph, graph.functions, machine
        self._optimized = list(map(optimize, self._graphs))
        self.feeds = [model_inputs(each, () if number else files, seed) for number, each in enumerate(self._graphs)]

    def functions(self, knobs_for: KnobsFor | None) -> list[Function]:
        return [lower(optimized, self._machine, knobs_for) for optimized in self._optimized]

    def reference_mismatch(self, outputs: Sequence[Arrays]) -> str | None:
        for graph, feeds, actual in zip(self._graphs, self.feeds, outputs, strict=True):
            if fault := reference_mismatch(graph, feeds, actual, graph.reference(feeds)):
                return fault
        return None

    def tuned_mismatch(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays]) -> str | None:
        for actual, default in zip(outputs, defaults, strict=True):
            if fault := first_mismatch(actual, default, plain_allowances(default, ROUNDING)):
                return fault
        return None

    def inner_jobs(self) -> list[Job]:
        return [job for graph in self._optimized for job in jobs_of(primitive_graph(graph, self._machine))]


class OperatorList(Subject):
    def __init__(self, operators: Sequence[Operator], machine: Cpu, files: Sequence[str], seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._operators, self._machine = operators, machine
        self._samples = [operator_sample(operator, files, rng) for operator in operators]
        self._expected = [operator.reference(feeds) for operator, feeds in self._samples]
        self.feeds = [feeds for _, feeds in self._samples]

    def functions(self, knobs_for: KnobsFor | None) -> list[Function]:
        return [lower(optimize(operator.graph()), self._machine, knobs_for) for operator in self._operators]

    def reference_mismatch(self, outputs: Sequence[Arrays]) -> str | None:
        for (operator, feeds), actual, expected in zip(self._samples, outputs, self._expected, strict=True):
            if fault := first_mismatch(actual, expected, allowances(operator, feeds)):
                return f"in {operator.name}, {fault}"
        return None

    def tuned_mismatch(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays]) -> str | None:
        return self.reference_mismatch(outputs)


def subject_of(source: Graph | Sequence[Operator], machine: Cpu, files: Sequence[str] = (), seed: int = 0) -> Subject:
    """The inputs come from the tensor files, or else from the seed."""
    if isinstance(source, Graph):
        return Model(source, machine, files, seed)
    return OperatorList(source, machine, files, seed)
