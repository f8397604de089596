"""The page's drawings. Each mark has a title, which a browser shows under the pointer."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from opkiln.codegen.program import Function
from opkiln.reports.columns import printable
from opkiln.reports.markup import Axis, Plot, tag
from opkiln.reports.profile import Profile, Row
from opkiln.reports.tables import layer_names, microseconds
from opkiln.tuning.sites import Site, estimated_seconds
from opkiln.tuning_file.records import CHOSEN, TIMED, Record

_COLOURS = 7  # in page.css


def colours_of(profile: Profile) -> dict[str, str]:
    """The style of each kernel family."""
    families = dict.fromkeys(row.family for row in profile.rows)
    return {family: f"colour{number % _COLOURS}" for number, family in enumerate(families)}


def legend(colours: Mapping[str, str]) -> Element:
    return tag("ul", *(tag("li", family, class_=style) for family, style in colours.items()), class_="legend")


def _hint(row: Row) -> str:
    rates = f"{row.step_rate / 1e9:,.1f} Gsteps/s, {row.byte_rate / 1e9:,.1f} GB/s"
    return f"{layer_names(row.layers)}\n{row.family}: {microseconds(row.seconds)} us, {rates}"


def roofline(profile: Profile) -> Element:
    peaks, colours = profile.peaks, colours_of(profile)
    ceilings = {"float32": peaks.float_steps / 1e9, "int8": peaks.integer_steps / 1e9}
    slopes = {"cache": peaks.cache_bytes / 1e9, "memory": peaks.memory_bytes / 1e9}
    rows = sorted((row for row in profile.rows if row.steps and row.bytes_moved), key=lambda row: -row.seconds)
    points = [(row.steps / row.bytes_moved, row.step_rate / 1e9) for row in rows]
    lowest, highest = sorted(ceilings.values())
    knees = [lowest / max(slopes.values()) / 16, 2 * highest / min(slopes.values())]
    across = Axis.logarithmic("steps for each byte", [*knees, *(x for x, _ in points)])
    left, right = across.ticks[0], across.ticks[-1]
    plot = Plot(across, Axis.logarithmic("Gsteps/s", [lowest / 10, 1.5 * highest, *(y for _, y in points)]))
    marks = []
    for name, rate in ceilings.items():
        marks.append(plot.line([(rate / max(slopes.values()), rate), (right, rate)], "roof"))
        # The two ceilings can lie close together, so the lower one's label goes under its line.
        marks.append(plot.label(f"{name} {rate:,.1f} GMAC/s", right, rate, "end", under=rate != highest))
    for name, rate in slopes.items():
        start = max(left, plot.up.ticks[0] / rate)
        marks.append(plot.line([(start, start * rate), (highest / rate, highest)], f"roof {name}"))
        anchor, under = ("end", False) if name == "cache" else ("start", True)
        marks.append(plot.label(f"{name} {rate:,.1f} GB/s", lowest / 4 / rate, lowest / 4, anchor, under))
    for row, (x, y) in zip(rows, points, strict=True):
        radius = 2.5 + 22 * math.sqrt(row.seconds / profile.seconds)
        circle = tag(
            "circle", tag("title", _hint(row)), cx=plot.x(x), cy=plot.y(y), r=radius, class_=colours[row.family]
        )
        marks.append(circle)
    return plot.svg("Each kernel's rate under the machine's peaks", marks)


def layer_times(profile: Profile) -> Element:
    rows, colours = profile.rows, colours_of(profile)
    longest = max((row.seconds for row in rows), default=0)
    plot = Plot(Axis.linear("kernel call", 0, len(rows), finest=1), Axis.linear("microseconds", 0, longest * 1e6))
    bars = [
        plot.box((i + 0.08, i + 0.92), (0, row.seconds * 1e6), colours[row.family], _hint(row))
        for i, row in enumerate(rows)
    ]
    return plot.svg("The time of each kernel call, in the order in which they run", bars)


def workspace_map(function: Function) -> Element:
    """Tensors from their first step to their last, and the scratch that chains of bands keep for each thread."""
    total = (function.workspace_bytes + function.scratch_bytes) / 1024
    plot = Plot(Axis.linear("step", 0, len(function.steps), finest=1), Axis.linear("KiB", 0, total))
    boxes = [
        plot.box(
            (block.first_step, block.last_step + 1),
            (block.offset / 1024, (block.offset + block.size) / 1024),
            "scratch" if block.is_scratch else f"colour{number % 2 * 2}",
            f"{printable(block.name)}\n{block.size:,} bytes at {block.offset:,}",
        )
        for number, block in enumerate(function.blocks)
    ]
    return plot.svg("Where each tensor lies in the workspace, and when", boxes)


def tuning_curve(history: Sequence[tuple[Record, Site]], sites: Sequence[Site], raced: float | None) -> Element:
    """`raced` is the tuned whole's measured time over the default's."""
    default, best, shares = estimated_seconds(sites, {}) or 1, dict[Site, float](), [100.0]
    for record, site in history:
        if record.result == TIMED and record.ratio and record.ratio < best.get(site, 1):
            best[site] = record.ratio
            shares.append(100 * estimated_seconds(sites, best) / default)
        elif record.result != CHOSEN:
            shares.append(shares[-1])
    trials, ends = len(shares) - 1, [100 * (raced or 1), *shares]
    plot = Plot(
        Axis.linear("trials", 0, trials, finest=1), Axis.linear("% of the default's time", min(ends) - 1, max(ends) + 1)
    )
    marks = [plot.line(list(enumerate(shares)), "curve")]
    if raced:
        right = plot.across.ticks[-1]
        marks.append(plot.line([(0, 100 * raced), (right, 100 * raced)], "roof memory"))
        marks.append(plot.label(f"the tuned whole, as raced: {raced:.1%}", right, 100 * raced, "end"))
    return plot.svg("The time that the best trials so far would give", marks)
