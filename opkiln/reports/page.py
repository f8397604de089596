"""The report: one HTML file with no script, which asks for nothing beside itself."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from opkiln.reports import charts
from opkiln.reports.columns import printable
from opkiln.reports.markup import tag
from opkiln.reports.profile import Profile
from opkiln.reports.tables import Table, microseconds, peaks_line, profile_table, total_line
from opkiln.runtime.folders import replacing
from opkiln.tuning.sites import Site
from opkiln.tuning_file.records import Record

_SLOWEST = 10


@dataclass(frozen=True)
class Engines:
    """One model's or operator's times."""

    subject: str
    seconds: Mapping[str, float]  # by engine; the first is what the others are compared with
    notes: Sequence[str]


@dataclass(frozen=True)
class TuningHistory:
    sites: Sequence[Site]
    history: Sequence[tuple[Record, Site]]
    raced: float | None = None  # the tuned whole's time over the default's
    table: Table | None = None


@dataclass(frozen=True)
class Report:
    title: str
    summary: Sequence[str]
    profile: Profile
    engines: Sequence[Engines] = field(default_factory=list)
    search: TuningHistory | None = None

    def write(self, path: Path) -> None:
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("link", rel="icon", href="data:,"),
            tag("title", printable(self.title)),
            tag("style", Path(__file__).with_suffix(".css").read_text(encoding="utf-8")),
        )
        text = tostring(tag("html", head, tag("body", *self._body()), lang="en"), "unicode", "html")
        with replacing([path]) as (draft,):
            draft.write_text(f"<!doctype html>\n{text}\n", encoding="utf-8")

    def _body(self) -> Iterator[Element]:
        profile, colours = self.profile, charts.colours_of(self.profile)
        yield tag("h1", printable(self.title))
        yield from (_note(line) for line in (*self.summary, peaks_line(profile.peaks)))
        yield _section("Slowest layers", f"{total_line(profile)}.", _table(profile_table(profile, _SLOWEST)))
        yield _section(
            "Roofline",
            "A circle is a kernel call, and grows with its time. A step is a multiply-add, or an element where there "
            f"are none. The roofs are the peaks of {profile.peaks.scope}. Point at a mark for its layers.",
            charts.legend(colours),
            charts.roofline(profile),
        )
        yield _section(
            "Time per layer",
            "In the order of the calls.",
            charts.legend(colours),
            charts.layer_times(profile),
            tag("details", tag("summary", "Every kernel call"), _table(profile_table(profile))),
        )
        yield _section(
            "Peers",
            "The time of one run, and its ratio to the first.",
            *(e for race in self.engines for e in _engines(race)),
        )
        planned = [function for function in profile.functions if function.blocks or function.scratch_bytes]
        total = max(function.workspace_bytes + function.scratch_bytes for function in profile.functions)
        about = " A box is a tensor, from the step that writes it to the last that reads it. Grey is scratch for bands."
        yield _section(
            "Workspace", f"{total:,} bytes for one thread.{about * bool(planned)}", *map(charts.workspace_map, planned)
        )
        yield _tuning(self.search)


def _note(text: str) -> Element:
    return tag("p", printable(text))


def _section(heading: str, about: str, *content: Element) -> Element:
    return tag("section", tag("h2", heading), _note(about), *content)


def _table(table: Table) -> Element:
    def row(cell: str, texts: Sequence[str]) -> Element:
        return tag("tr", *(tag(cell, text, class_="figure" * (i < table.figures)) for i, text in enumerate(texts)))

    return tag("div", tag("table", row("th", table.headings), *(row("td", r) for r in table.rows)), class_="scroll")


def _engines(race: Engines) -> Iterator[Element]:
    first, cells = next(iter(race.seconds.values())) or math.inf, []  # a model may have no kernel to time
    for engine, seconds in race.seconds.items():
        colour, width = 0 if engine.startswith("opkiln") else 6, seconds / (max(race.seconds.values()) or 1)
        cells += [
            tag("span", engine),
            tag("span", f"{microseconds(seconds)} us", class_="figure"),
            tag("span", f"{seconds / first:.2f}x", class_="figure"),
            tag("div", class_=f"bar colour{colour}", style=f"width: {width:.1%}"),
        ]
    if race.subject:
        yield tag("h3", printable(race.subject))
    yield tag("div", *cells, class_="engines")
    yield from map(_note, race.notes)


def _tuning(search: TuningHistory | None) -> Element:
    if not (search and search.history):
        return _section("Tuning", "No trial is on record: `opkiln tune` makes them, and `bench --tuning` reads them.")
    return _section(
        "Tuning",
        "The line adds up each kernel's best trial so far. It is an estimate, and noise makes it too hopeful.",
        charts.tuning_curve(search.history, search.sites, search.raced),
        *([_table(search.table)] if search.table else []),
    )
