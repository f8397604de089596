"""Compiling the likeliest candidates into one program, for a machine that has no compiler."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opkiln.checking.drift import blank_outputs
from opkiln.checking.functions import Sample
from opkiln.codegen.program import Function
from opkiln.schedules.problems import Product
from opkiln.schedules.sizes import typical
from opkiln.targets.machines import Gpu
from opkiln.targets.processes import usable_cores
from opkiln.tuning.bundle import Contents, write_bundle
from opkiln.tuning.decision import shortlist
from opkiln.tuning.experiments import timed_calls
from opkiln.tuning.layers import Layers
from opkiln.tuning.limits import limits_of
from opkiln.tuning.programs import Linker
from opkiln.tuning.rivals import Changes, Merger, call_of
from opkiln.tuning.search import next_picks, plans_of
from opkiln.tuning.sites import Pick, Plan, Site, matched
from opkiln.tuning.stand_ins import with_stand_ins
from opkiln.tuning.subjects import KernelSite, Subject, code_for, knobs_of, sites_of
from opkiln.tuning_file.records import Record, Warn, target_key

_MOST_CANDIDATES = 2000  # more than a search tries in minutes
_PICKS_PER_CORE, _MOST_EACH = 48, 3  # in a round, which lowers the subject about twice for each of a kernel's picks
_LINKING_SHARE = 0.15  # of the time
_STEPS_PER_BYTE = 8  # that a machine does in the time in which it moves one


class Bundler:
    """Making one compiles the defaults. Candidates that `records` know are left out, unless they are leaders."""

    def __init__(
        self,
        samples: Sequence[Sample],
        linker: Linker,
        records: Sequence[Record],
        announce: Callable[[str], None],
        warn: Warn,
    ) -> None:
        self._linker, self._announce, self._warn = linker, announce, warn
        announce("Compiling the defaults")
        light = [*map(with_stand_ins, samples)]
        self._subject = Subject(light, linker.machine)
        defaults, sites = sites_of(self._subject)
        real = sites if light == [*samples] else sites_of(Subject(samples, linker.machine))[1]
        keys = {site.key for site in real}
        self.sites = [site for site in sites if site.key in keys and not site.is_chain]
        self.candidate_count = sum(len(site.untried) for site in real)
        self._price(defaults)
        self._layers, self._whole = Layers(self._subject.inner_jobs(), self.sites, linker.machine), Merger(defaults)
        self._alone = {
            site: Merger([self._layers.function_of(*code_for((site, site.default)))]) for site in self._layers.alone
        }
        self._limits = [*map(limits_of, light)]
        for sample in (each for each in light if each not in samples):
            if blank := blank_outputs(sample.graph, sample.reference):
                warn(f"with stand-in weights {blank[0]!r} is zero or not finite; `opkiln verify --tuning` checks more")
        linker.compile(call.kernel for function in (*defaults, *self._layers.keeping) for call in function.calls)
        self.included: dict[Site, list[Any]] = {site: [] for site in self.sites}
        self.was_cut_short = False
        own = [record for record in records if record.target == target_key(linker.machine)]
        for record, site, knobs in matched((each for each in own if each.processor == own[-1].processor), self.sites):
            if knobs is not None:
                site.learn(knobs, record)

    @property
    def count(self) -> int:
        return sum(map(len, self.included.values()))

    def _price(self, defaults: Sequence[Function]) -> None:
        """Nothing can be timed here, so the work stands for the time. Every call costs a little besides."""
        work = [typical(call.steps) + _STEPS_PER_BYTE * typical(call.bytes_moved) for call in timed_calls(defaults)]
        for site in self.sites:
            site.seconds = sum(work[call] + sum(work) / len(work) / 4 + 1 for call in site.calls)

    def gather(self, until: float) -> None:
        """End early enough for the bundle to be written by the time `until`."""
        stop, merging = until - _LINKING_SHARE * (until - time.monotonic()), 0.0
        picks = shortlist(self.sites) or self._next_picks()
        while picks and time.monotonic() < stop - merging:
            self._announce(f"Compiling: {self.count} candidates")
            self._linker.compile((kernel for pick in picks for kernel in code_for(pick)), stop - merging)
            compiled = time.monotonic()
            self._include([pick for pick in picks if self._is_ready(pick)])
            picks, merging = self._next_picks(), time.monotonic() - compiled
        self.was_cut_short = bool(picks)

    def _next_picks(self) -> list[Pick]:
        count = min(_PICKS_PER_CORE * usable_cores(), _MOST_CANDIDATES - self.count)
        picks = next_picks(self.sites, count, _MOST_EACH)
        for site, knobs in picks:
            site.untried.remove(knobs)
            site.faults[knobs] = "taken"  # which makes its next one less urgent
        return picks

    def _is_ready(self, pick: Pick) -> bool:
        (kernel,) = code_for(pick)
        if reason := self._linker.why_broken(kernel):
            self._warn(f"a candidate for {pick[0].layers[0]!r} is left out as uncompilable: {pick[1]}: {reason}")
        return self._linker.has(kernel)

    def _include(self, picks: Sequence[Pick]) -> None:
        """Other kernels may read what a product has packed, so products are changed apart from those, and first."""
        products = [pick for pick in picks if isinstance(code_for(pick)[0].workload.problem, Product)]
        for plan in (*plans_of(products), *plans_of([pick for pick in picks if pick not in products])):
            for (site, knobs), changes in self._changes(plan):
                numbers = (self.sites.index(site) + 1, len(self.included[site]) + 1)  # type: ignore[arg-type]
                alone = self._alone.get(site)
                apart = alone.changes([self._layers.function_of(*code_for((site, knobs)))]) if alone else {}
                if changes and apart is not None and self._whole.add(changes, *numbers):
                    self.included[site].append(knobs)
                    if alone:
                        alone.add(apart, *numbers)

    def _changes(self, plan: Plan) -> Iterator[tuple[Pick, Changes]]:
        """What each pick changes. A plan that changes more than its kernels' calls is halved, to find the cause."""
        changes, picks = self._whole.changes(self._subject.functions(knobs_of(plan))), [*plan.items()]
        kernels = {number: call_of(self._whole.pieces[number]).kernel for number in changes or {}}
        owners = {site.kernel: site for site in plan if isinstance(site, KernelSite)}
        if len(picks) == 1:
            yield picks[0], changes or {}
        elif changes is not None and owners.keys() >= {*kernels.values()}:
            for site, knobs in picks:
                yield (site, knobs), {n: piece for n, piece in changes.items() if owners[kernels[n]] is site}
        else:
            yield from (each for half in (picks[::2], picks[1::2]) for each in self._changes(dict(half)))

    def write(self, path: Path, build_flags: Sequence[str]) -> None:
        self._announce(f"Linking {self.count} candidates")
        machine, alone = self._linker.machine, {site: self._layers.alone[site] for site in self._alone}
        functions = [*self._whole.functions(), *self._layers.keeping]
        functions += [function for merger in self._alone.values() for function in merger.functions()]
        sites = {
            site: Site(site.blank, site.default, site.calls, site.layers, self.included[site]) for site in self.sites
        }
        contents = Contents(
            *(target_key(machine), build_flags, isinstance(machine, Gpu), [*sites.values()]),
            *(self._subject.feeds, self._limits, self._layers.parts),
            {sites[site]: each for site, each in alone.items()},  # type: ignore[index]
            self.candidate_count - self.count,
        )
        with self._linker.linked(functions, profile=True) as program:
            write_bundle(path, contents, program)
