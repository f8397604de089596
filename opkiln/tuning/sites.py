"""A subject's distinct kernels, and what is known about each one's candidates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from opkiln.tuning_file.records import CHOSEN, TIMED, Record


@dataclass(eq=False)
class Site:
    """One kernel with default knobs, for all the calls that share it. A chain of bands is its stages' calls."""

    blank: Record  # with what all its records share
    default: Any
    calls: list[int]  # indices into the subject's timed calls
    layers: tuple[str, ...]
    untried: list[Any]  # the likeliest first
    seconds: float = 0.0  # of all its calls, with default knobs
    ratios: dict[Any, float] = field(default_factory=dict)  # by knobs: the time over the default's
    faults: dict[Any, str] = field(default_factory=dict)
    chosen: Any = None  # the knobs that a build would take from the file, unless they are the default's
    is_chain: bool = False

    @property
    def key(self) -> str:
        return self.blank.kernel

    @property
    def tried(self) -> int:
        return len(self.ratios) + len(self.faults)

    def share(self, call_seconds: np.ndarray) -> np.ndarray:
        """Its time in each round."""
        return call_seconds[:, self.calls].sum(1)

    def leaders(self, count: int) -> list[Any]:
        """The fastest of the candidates that seemed to beat the default."""
        return sorted((knobs for knobs, ratio in self.ratios.items() if ratio < 1), key=self.ratios.__getitem__)[:count]

    def learn(self, knobs: Any, record: Record) -> None:
        if knobs in self.untried:
            self.untried.remove(knobs)
        if record.result == CHOSEN:
            self.chosen = None if knobs == self.default else knobs
        if record.result not in (TIMED, CHOSEN):
            self.faults[knobs] = record.result
            self.ratios.pop(knobs, None)
        elif record.ratio and knobs != self.default and knobs not in self.faults:
            self.ratios[knobs] = record.ratio


Plan = Mapping[Site, Any]  # the knobs of those kernels that leave their defaults
Pick = tuple[Site, Any]
_Site = TypeVar("_Site", bound=Site)


def matched(records: Iterable[Record], sites: Iterable[_Site]) -> list[tuple[Record, _Site, Any]]:
    """The records of sites that have learnt nothing, each with its site and knobs. Those of a stale one are None."""
    by_key = {site.key: site for site in sites}

    def knobs_of(record: Record, site: Site) -> Any:
        return record.knobs_among([site.default, *site.untried])

    found = ((record, by_key.get(record.kernel)) for record in records)
    return [(record, site, knobs_of(record, site)) for record, site in found if site]


def estimated_seconds(sites: Iterable[Site], ratios: Mapping[Site, float]) -> float:
    """The subject's time if each of these ratios held. A chain's applies on top of its kernels'."""
    seconds: dict[int, float] = {}
    for site in sorted(sites, key=lambda site: site.is_chain):
        for call in site.calls:
            seconds[call] = seconds.get(call, site.seconds / len(site.calls)) * ratios.get(site, 1)
    return sum(seconds.values())
