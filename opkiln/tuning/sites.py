"""A subject's distinct kernels, and what is known about each one's candidates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opkiln.codegen.program import Call, Function
from opkiln.codegen.settings import KnobsFor
from opkiln.schedules.cpu.banding import Chain
from opkiln.schedules.kernel import Kernel, Tunable
from opkiln.tuning.programs import timed_calls
from opkiln.tuning.subjects import Subject
from opkiln.tuning_file.records import CHOSEN, TIMED, Record, candidates_of, kernel_key


@dataclass(eq=False)
class Site:
    """One kernel with default knobs, for all the calls that share it. A chain of bands is its stages' calls."""

    kernel: Tunable
    calls: list[int]  # indices into the subject's timed calls
    layers: tuple[str, ...]
    untried: list[Any]  # the likeliest first
    seconds: float = 0.0  # of all its calls, with default knobs
    ratios: dict[Any, float] = field(default_factory=dict)  # by knobs: the time over the default's
    faults: dict[Any, str] = field(default_factory=dict)
    chosen: Any = None  # the knobs that a build would take from the file, unless they are the default's

    @property
    def is_chain(self) -> bool:
        return isinstance(self.kernel.workload, Chain)

    @property
    def tried(self) -> int:
        return len(self.ratios) + len(self.faults)

    def code_for(self, knobs: Any) -> list[Kernel]:
        """What must be compiled to try them."""
        return [replace(self.kernel, knobs=knobs)] if isinstance(self.kernel, Kernel) else []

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
            self.chosen = None if knobs == self.kernel.knobs else knobs
        if record.result not in (TIMED, CHOSEN):
            self.faults[knobs] = record.result
            self.ratios.pop(knobs, None)
        elif record.ratio and knobs != self.kernel.knobs and knobs not in self.faults:
            self.ratios[knobs] = record.ratio


Plan = Mapping[Site, Any]  # the knobs of those kernels that leave their defaults


def knobs_of(plan: Plan) -> KnobsFor:
    return {site.kernel: knobs for site, knobs in plan.items()}.get


def sites_of(subject: Subject) -> tuple[list[Function], list[Site]]:
    """The subject with default knobs, and its kernels."""
    asked: list[Tunable] = []
    functions = subject.functions(asked.append)
    calls, places = timed_calls(functions), defaultdict[Tunable, list[int]](list)
    for index, call in enumerate(calls):
        places[call.kernel].append(index)
    sites = []
    for kernel in dict.fromkeys(asked):
        if own := _stages(kernel.workload, calls) if isinstance(kernel.workload, Chain) else places[kernel]:
            layers = tuple(dict.fromkeys(layer for index in own for layer in calls[index].layers))
            sites.append(Site(kernel, own, layers, candidates_of(kernel)[1:]))
    return functions, sites


def _stages(chain: Chain, calls: Sequence[Call]) -> list[int]:
    workloads, length = tuple(call.kernel.workload for call in calls), len(chain.stages)
    starts = (start for start in range(len(calls)) if workloads[start : start + length] == chain.stages)
    return sorted({start + stage for start in starts for stage in range(length)})


def matched(records: Iterable[Record], sites: Iterable[Site]) -> list[tuple[Record, Site, Any]]:
    """The records of these sites, each with its site and its knobs. The knobs of a stale one are None."""
    by_key = {kernel_key(site.kernel): site for site in sites}
    found = ((record, by_key.get(record.kernel)) for record in records)
    return [(record, site, record.knobs_of(site.kernel)) for record, site in found if site]


def estimated_seconds(sites: Iterable[Site], ratios: Mapping[Site, float]) -> float:
    """The subject's time if each of these ratios held. A chain's applies on top of its kernels'."""
    seconds: dict[int, float] = {}
    for site in sorted(sites, key=lambda site: site.is_chain):
        for call in site.calls:
            seconds[call] = seconds.get(call, site.seconds / len(site.calls)) * ratios.get(site, 1)
    return sum(seconds.values())
