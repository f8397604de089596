"""The text that `opkiln bench` prints."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from opkiln.checking.racing import OURS, Race
from opkiln.checking.testbed import Testbed
from opkiln.checking.timing import Times
from opkiln.reports.columns import in_columns
from opkiln.reports.inspection import multiply_adds
from opkiln.targets.cuda_driver import open_device

Columns = Mapping[str, Callable[[Times], str]]  # by heading

_TIMES: Columns = {
    "runs": lambda times: f"{len(times.seconds):,}",
    "total ms": lambda times: f"{sum(times.seconds) * 1e3:,.1f}",
    "minimum us": lambda times: f"{times.minimum * 1e6:,.2f}",
    "median us": lambda times: f"{times.median * 1e6:,.2f}",
}


def race_lines(race: Race, testbed: Testbed) -> Iterator[str]:
    """A heading, and a row for each engine. The last column is its median over ours."""
    yield f"{race.sample.function.heading(race.sample)} for {place_of(testbed)}"
    ours = race.times[OURS].median
    rates = {heading: _rate(amount) for heading, amount in _work(race).items()}
    columns = {**_TIMES, **rates, "relative": lambda times: f"{times.median / ours:.2f}x" if ours else "-"}
    rows = [["engine", *columns]]
    rows += [[engine, *(cell(times) for cell in columns.values())] for engine, times in race.times.items()]
    yield from in_columns(rows, range(1, len(rows[0])), indent="  ")


def race_facts(races: Sequence[Race], testbed: Testbed) -> dict[str, object]:
    """For `bench --json`."""
    functions = [
        {
            "name": race.sample.function.name or "",
            "shapes": {name: array.shape for name, array in race.sample.feeds.items()},
            "engines": {
                engine: {"runs": len(times.seconds), "minimum_seconds": times.minimum, "median_seconds": times.median}
                for engine, times in race.times.items()
            },
            "not_timed": race.absent,
        }
        for race in races
    ]
    return {"place": place_of(testbed), "threads": testbed.threads, "functions": functions}


def place_of(testbed: Testbed) -> str:
    if not (testbed.runner and testbed.settings.target.cpus):
        name = testbed.runner.device_name if testbed.runner else open_device().name
        return f"{testbed.place} ({name}), replayed as a CUDA graph between CUDA events"
    return f"{testbed.place} ({testbed.runner.processor_name}), {testbed.threads} thread{'s' * (testbed.threads > 1)}"


def _work(race: Race) -> dict[str, float]:
    """What one run does, under the heading of its rate."""
    if products := multiply_adds(race.sample.graph):
        return {"GMAC/s": products / 1e9}
    outputs = race.outputs[OURS].values()
    elements = sum(array.size for array in outputs if array.ndim) or 1  # the ends of a range are no work
    return {"MOps/s": elements / 1e6, "GB/s": sum(x.nbytes for x in (*race.sample.feeds.values(), *outputs)) / 1e9}


def _rate(amount: float) -> Callable[[Times], str]:
    return lambda times: f"{amount / times.median:,.1f}" if times.median else "-"
