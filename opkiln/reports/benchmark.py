"""The text that `opkiln bench` prints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from opkiln.checking.operators import build_list
from opkiln.checking.racing import OURS, Race, race_model, race_operator
from opkiln.checking.rig import Rig
from opkiln.checking.samples import model_inputs, operator_sample
from opkiln.checking.timing import Times
from opkiln.codegen.emit.text import shape_text
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.core import Operator
from opkiln.reports.columns import in_columns
from opkiln.reports.inspection import multiply_adds
from opkiln.targets.cuda_driver import open_device

Columns = Mapping[str, Callable[[Times], str]]  # by heading
Keep = Callable[[str, Race], None]  # is given each race, with its operator's name

_TIMES: Columns = {
    "runs": lambda times: f"{len(times.seconds):,}",
    "total ms": lambda times: f"{sum(times.seconds) * 1e3:,.1f}",
    "minimum us": lambda times: f"{times.minimum * 1e6:,.2f}",
    "median us": lambda times: f"{times.median * 1e6:,.2f}",
}


def bench_model(
    path: Path, graph: Graph, rig: Rig, inputs: Sequence[str], seed: int, repeat: int | None, keep: Keep
) -> Iterator[str]:
    feeds = model_inputs(graph, inputs, seed)
    race = race_model(path, graph, rig.build_graph(graph), feeds, rig, repeat)
    keep("", race)
    yield _heading(path.name, rig)
    yield from table(race, {"GMAC/s": _rate(sum(map(multiply_adds, graph.nodes)) / 1e9)})
    yield from (f"  not timed: {reason}" for reason in race.absent)


def bench_operators(
    operators: Sequence[Operator], rig: Rig, inputs: Sequence[str], seed: int, repeat: int | None, keep: Keep
) -> Iterator[str]:
    rng = np.random.default_rng(seed)
    samples = [operator_sample(operator, inputs, rng) for operator in operators]
    module = build_list(operators, rig)
    absent: dict[str, None] = {}
    yield _heading("operators", rig)
    for operator, feeds in samples:
        race = race_operator(operator, module, feeds, rig, repeat)
        keep(operator.name, race)
        outputs = race.outputs[OURS].values()
        elements = sum(array.size for array in outputs if array.ndim) or 1  # the ends of a range are no work
        moved = sum(array.nbytes for array in (*feeds.values(), *outputs))
        shapes = " + ".join(shape_text(array.shape) for array in feeds.values() if array.ndim)
        yield f"\n{operator.name}: {operator.op} of {operator.dtype} {shapes}"
        yield from table(race, {"MOps/s": _rate(elements / 1e6), "GB/s": _rate(moved / 1e9)})
        absent |= dict.fromkeys(race.absent)
    yield from (f"not timed: {reason}" for reason in absent)


def _heading(subject: str, rig: Rig) -> str:
    if rig.runner is None:
        return f"{subject} for {rig.place} ({open_device().name}), replayed as a CUDA graph between CUDA events"
    return f"{subject} for {rig.place} ({rig.runner.processor_name}), {rig.threads} thread{'s' * (rig.threads > 1)}"


def _rate(amount: float) -> Callable[[Times], str]:
    return lambda times: f"{amount / times.median:,.1f}" if times.median else "-"


def table(race: Race, rates: Columns) -> Iterator[str]:
    """A row for each engine. The last column is its median over ours."""
    ours = race.times[OURS].median
    columns = {**_TIMES, **rates, "relative": lambda times: f"{times.median / ours:.2f}x" if ours else "-"}
    rows = [["engine", *columns]]
    rows += [[engine, *(cell(times) for cell in columns.values())] for engine, times in race.times.items()]
    return in_columns(rows, range(1, len(rows[0])), indent="  ")
