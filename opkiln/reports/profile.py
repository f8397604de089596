"""The time of each kernel call, measured inside the running model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.checking.functions import Sample
from opkiln.codegen.graph import Node
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.quantized import Conversion
from opkiln.codegen.program import Bands, Call, Function, OpenBands, Repeat, Step
from opkiln.codegen.settings import KnobsFor
from opkiln.errors import WrongResult
from opkiln.reports.peaks import Peaks
from opkiln.schedules.problems import Product
from opkiln.schedules.sizes import Shape, Size, is_open, pinned
from opkiln.targets.runners import Timing
from opkiln.tuning.experiments import Run, timed_calls
from opkiln.tuning.programs import ProgramBuilder
from opkiln.tuning.subjects import Subject

_TICK = 1e-9  # a coarse clock can read zero


@dataclass(frozen=True)
class Row:
    """One kernel call."""

    layers: tuple[str, ...]
    operator: str
    shape: tuple[int | str, ...]  # of the result
    family: str
    seconds: float
    steps: float  # multiply-adds, or elements
    bytes_moved: float  # each operand and the output once
    is_integer_product: bool

    @property
    def step_rate(self) -> float:
        return self.steps / self.seconds

    @property
    def byte_rate(self) -> float:
        return self.bytes_moved / self.seconds

    def share_of_peak(self, peaks: Peaks) -> float:
        """Only products have the integer instructions. Other kernels do at best one step in each float lane."""
        return self.step_rate / (peaks.integer_steps if self.is_integer_product else peaks.float_steps)


@dataclass(frozen=True)
class Profile:
    functions: Sequence[Function]
    rows: Sequence[Row]  # in the order of the calls
    peaks: Peaks

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def slowest_first(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: -row.seconds)


def measure_profile(subject: Subject, knobs_for: KnobsFor | None, builder: ProgramBuilder, peaks: Peaks) -> Profile:
    functions = subject.functions(knobs_for)
    with builder.experiment(functions, subject.feeds, profile=True) as experiment:
        runs = experiment.run_trusted(Timing(rounds=15, round_seconds=0.005, warm_up_seconds=0.02))
    if fault := subject.fault([run.outputs for run in runs]):
        raise WrongResult(f"the profiling build is compiled wrongly: {fault}")
    rows = [row for each in zip(functions, subject.samples, runs, strict=True) for row in _rows(*each)]
    return Profile(functions, rows, peaks)


def _rows(function: Function, sample: Sample, run: Run) -> Iterator[Row]:
    nodes = defaultdict(list)
    for node in nested_nodes(sample.graph):
        nodes[node.name].append(node)
    counts = (count for call, count in _counted(function.steps, 1) if call.tasks != 0)
    for call, count, seconds in zip(timed_calls([function]), counts, np.median(run.call_seconds, 0), strict=True):
        totals = (pinned(count * size, sample.dims) for size in (call.steps, call.bytes_moved))
        steps, moved = (0 if is_open(total) else total for total in totals)
        problem = getattr(call.kernel.workload, "problem", None)
        is_integer_product = isinstance(problem, Product) and problem.x.dtype.is_integer
        operator, shape = _described(call, [node for layer in call.layers for node in nodes[layer]])
        sizes = tuple(str(size) if is_open(size) else size for size in (pinned(n, sample.dims) for n in shape))
        family, seconds = call.kernel.family.name, max(float(seconds), _TICK)
        yield Row(call.layers, operator, sizes, family, seconds, steps, moved, is_integer_product)


def _described(call: Call, nodes: Sequence[Node]) -> tuple[str, Shape]:
    """In the model's own operators and layout, unless the compiler has added the kernel."""
    if nodes := [node for node in nodes if not (node.op.moves or isinstance(node.op, Conversion))] or nodes:
        return "+".join(dict.fromkeys(node.op.label for node in nodes)), nodes[-1].output.shape
    workload = call.kernel.workload
    return type(getattr(workload, "problem", workload)).__name__, getattr(workload, "shape", ())


def _counted(steps: Sequence[Step], count: Size) -> Iterator[tuple[Call, Size]]:
    """Each call with how often it runs, which is taken as 0 where the data decides. That leaves it without a rate."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from _counted(step.steps, 0 if step.flag else count * step.count)
        elif isinstance(step, Bands | OpenBands):
            yield from ((stage.call, count) for stage in step.stages)
        elif isinstance(step, Call):
            yield step, count
