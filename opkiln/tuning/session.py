"""One run of `opkiln tune`: resume from the file, search in rounds, decide, and write the choices."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opkiln.targets.processes import usable_cores
from opkiln.tuning.decision import Decision, decide, shortlist
from opkiln.tuning.experiments import Fault
from opkiln.tuning.search import next_picks, plans_of
from opkiln.tuning.sites import Site, estimated_seconds, matched
from opkiln.tuning.stock import Stock
from opkiln.tuning.trials import Trials
from opkiln.tuning_file.records import CHOSEN, TIMED, Record, Warn, append_records

_PLANS = 4  # on each device in a round; each costs a lowering, a copy of the weights and a turn
_PICKS_PER_CORE = 64  # with fewer, linking and timing take most of a round
_SCREENING_SECONDS = 0.15  # for each plan
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
_DECISION_SHARE = (0.15, 0.5)  # the least and the most of the time that is kept for deciding
_DECISION_IN_ROUNDS = 5  # that takes as long as the linking and timing of about this many rounds


class Session:
    """Making one measures the defaults. From then on, every finished trial is in the file at once."""

    def __init__(
        self,
        stock: Stock,
        path: Path,
        records: Sequence[Record],
        announce: Callable[[str], None],
        warn: Warn,
    ) -> None:
        self.path, self._announce, self._warn = path, announce, warn
        self.history: list[tuple[Record, Site]] = []  # of earlier runs too
        self.decision: Decision | None = None
        append_records(path, [])  # a file that cannot be written fails now
        announce("Timing the defaults")
        self.trials = Trials(stock, self._blame)
        self.stock, self.sites, self.target, self.processor = stock, stock.sites, stock.target, stock.runner.device_name
        own = [record for record in records if (record.target, record.processor) == (self.target, self.processor)]
        known = matched(own, self.sites)
        for record, site, knobs in known:
            if knobs is not None:
                site.learn(knobs, record)
                self.history.append((record, site))
        choices = {site: knobs for record, site, knobs in known if record.result == CHOSEN}
        if stock.left_out and None in choices.values():
            warn(f"the bundle lacks earlier choices of {path}, and may replace them; prepare it with --tuning {path}")
        if not stock.left_out and (stale := len(known) - len(self.history)):
            warn(f"{path}: passed over {stale} stale records, whose kernels now have other candidates or defaults")
        self.resumed = self.tried

    @property
    def tried(self) -> int:
        return sum(site.tried for site in self.sites)

    @property
    def hoped_gain(self) -> float:
        """The share of the time that the leaders would save. The decision usually confirms only a part of it."""
        best = {site: min([1.0, *site.ratios.values()]) for site in self.sites}
        return 1 - estimated_seconds(self.sites, best) / (estimated_seconds(self.sites, {}) or 1)

    def run(self, until: float) -> None:
        """End by the time `until`, or sooner if every candidate has been tried."""
        least, most = (share * (until - time.monotonic()) for share in _DECISION_SHARE)
        if self.resumed:
            self._announce(f"Going on from {self.resumed} trials")
        self.trials.admitted([pick for pick in shortlist(self.sites) if pick[1] == pick[0].chosen], math.inf)
        self.trials.admitted(shortlist(self.sites), until - most)
        overhead = 0.0
        while any(site.untried for site in self.sites):
            stop = until - min(max(least, _DECISION_IN_ROUNDS * overhead), most) - overhead
            if time.monotonic() >= stop:
                break
            overhead = self._round(stop)
        is_hurried = until - time.monotonic() < (_DECISION_IN_ROUNDS - 1) * overhead
        self._choose(decide(self.trials, until, is_hurried, self._announce))

    def _round(self, stop: float) -> float:
        """Try more candidates, compiling none after `stop`. Return how long all but the compiling took."""
        self._announce(f"Searching: {self.tried} trials, up to {self.hoped_gain:.1%} gained")
        trials, cores = self.trials, usable_cores()
        picks = next_picks(self.sites, _PICKS_PER_CORE * cores, _PLANS * self.stock.runner.concurrency)
        self.stock.compile(picks, stop)
        compiled = time.monotonic()
        rounds = min(max(int(_SCREENING_SECONDS / trials.turn_seconds), _LEAST_ROUNDS), _MOST_ROUNDS)
        for duel in trials.screen(plans_of(trials.admitted(picks, stop)), rounds):
            self._write([(site, knobs, TIMED, duel.of_site(site).ratio, None) for site, knobs in duel.plan.items()])
        return time.monotonic() - compiled

    def _blame(self, site: Site, knobs: Any, fault: Fault) -> None:
        self._write([(site, knobs, fault.result, None, fault.detail)])
        self._warn(f"a candidate for {site.layers[0]!r} is left out as {fault.result}: {knobs}: {fault.detail}")

    def _choose(self, decision: Decision) -> None:
        """A record that chooses the default knobs takes an earlier choice back."""
        changed = [site for site in self.sites if decision.plan.get(site) != site.chosen]
        self._write([(s, decision.plan.get(s, s.default), CHOSEN, decision.ratios.get(s, 1.0), None) for s in changed])
        self.decision = decision

    def _write(self, entries: Sequence[tuple[Site, Any, str, float | None, str | None]]) -> None:
        records = [entry[0].blank.filled(self.processor, *entry[1:]) for entry in entries]
        append_records(self.path, records)
        for record, (site, knobs, *_) in zip(records, entries, strict=True):
            site.learn(knobs, record)
            self.history.append((record, site))
