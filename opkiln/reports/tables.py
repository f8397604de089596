"""The tables of `bench --profile` and `tune`, as cells for the page and as lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opkiln.reports.columns import in_columns, printable
from opkiln.tuning.decision import Decision
from opkiln.tuning.sites import Site

if TYPE_CHECKING:  # they import TVM, and the table of a bundle's search is made without it
    from opkiln.reports.peaks import Peaks
    from opkiln.reports.profile import Profile

_NAME_WIDTH = 60


@dataclass(frozen=True)
class Table:
    """Figures come first and words last, since a model's names can be of any length."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: int  # how many columns hold them

    def lines(self) -> Iterator[str]:
        return in_columns([self.headings, *self.rows], range(self.figures), indent="  ")


def layer_names(layers: Sequence[str]) -> str:
    return printable(", ".join(layers))


def _first_layer(layers: Sequence[str]) -> str:
    """Short enough for one line. Converters join the names of all that they have fused."""
    name, rest = printable(layers[0]), len(layers) - 1
    return (name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}...") + f" and {rest} more" * (rest > 0)


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def peaks_line(peaks: Peaks) -> str:
    return (
        f"peaks of {peaks.scope}: float32 {peaks.float_steps / 1e9:,.1f} GMAC/s, "
        f"int8 {peaks.integer_steps / 1e9:,.1f} GMAC/s, "
        f"cache {peaks.cache_bytes / 1e9:,.1f} GB/s, memory {peaks.memory_bytes / 1e9:,.1f} GB/s"
    )


def profile_table(profile: Profile, most: int | None = None) -> Table:
    """The slowest calls first."""
    rows = [
        [
            microseconds(row.seconds),
            f"{row.seconds / profile.seconds:.1%}",
            f"{row.step_rate / 1e9:,.1f}",
            f"{row.share_of_peak(profile.peaks):.0%}",
            f"{row.byte_rate / 1e9:,.1f}",
            f"{row.byte_rate / profile.peaks.cache_bytes:.0%}",
            printable(row.operator),
            printable("x".join(map(str, row.shape))),
            row.family,
            layer_names(row.layers),
        ]
        for row in profile.slowest_first[:most]
    ]
    return Table(
        ["us", "share", "Gsteps/s", "of peak", "GB/s", "of cache", "operator", "shape", "kernel", "layers"], rows, 6
    )


def profile_lines(profile: Profile) -> Iterator[str]:
    yield peaks_line(profile.peaks)
    yield from profile_table(profile).lines()
    yield total_line(profile)


def total_line(profile: Profile) -> str:
    how = "one after the other" if profile.peaks.is_of_gpu else "summed over threads"
    return f"{len(profile.rows)} kernel calls take {microseconds(profile.seconds)} us, {how}"


def tuning_table(sites: Sequence[Site], decision: Decision) -> Table:
    """The costliest kernels first."""
    rows = [
        [
            microseconds(site.seconds),
            microseconds(site.seconds * decision.ratios.get(site, 1)),
            f"{decision.ratios[site] - 1:+.1%}" if site in decision.plan else "",
            f"{site.tried}/{site.tried + len(site.untried)}",
            site.blank.family,
            _changes(site.default, decision.plan.get(site)),
            _first_layer(site.layers),
        ]
        for site in sorted(sites, key=lambda site: -site.seconds)
    ]
    return Table(["before us", "after us", "change", "tried", "kernel", "knobs", "layers"], rows, 4)


def _changes(default: Any, knobs: Any) -> str:
    if knobs is None:
        return "default"
    return " ".join(f"{name}={value}" for name, value in vars(knobs).items() if value != vars(default).get(name))
