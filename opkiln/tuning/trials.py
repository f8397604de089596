"""Timing plans against the defaults inside the whole subject, and finding the candidate at fault when one fails."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import numpy as np

from opkiln.errors import WrongResult
from opkiln.targets.runners import Timing
from opkiln.tuning.experiments import Experiment, Fault, Run, trusted
from opkiln.tuning.isolation import Isolation
from opkiln.tuning.pairs import LEAST_PAIRS, Pairs
from opkiln.tuning.sites import Pick, Plan, Site
from opkiln.tuning.stock import Stock
from opkiln.tuning_file.records import UNCOMPILABLE, WRONG

Result = TypeVar("Result")
Blame = Callable[[Site, Any, Fault], None]

ROUND_SECONDS = 0.002  # short, so that most rounds escape the other programs of a busy machine
_PATIENCE = 10  # a job has hung once it takes this many times as long as it should
_LEAST_TIME_LIMIT, _GPU_START_SECONDS = 2.0, 10.0
_GPU_TIMERS_COST = 20  # times a run's own time: each kernel is launched eight times, and a round has two runs
_UNTIMED_TURNS = 2  # in each process: one is checked, and one warms up
_PROCESSES, _MOST_ROUNDS = 6, 40  # of repeated trials, if time allows


@dataclass(frozen=True)
class RoundTimes:
    """One version of the subject in each round."""

    total: np.ndarray
    calls: np.ndarray  # [round, call]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "RoundTimes":
        return cls(np.sum([run.seconds for run in runs], 0), np.hstack([run.call_seconds for run in runs]))

    @classmethod
    def joined(cls, parts: Sequence["RoundTimes"]) -> "RoundTimes":
        return cls(np.concatenate([part.total for part in parts]), np.vstack([part.calls for part in parts]))


@dataclass(frozen=True)
class Duel:
    """A plan that computed the right outputs, and the defaults that it took turns with."""

    plan: Plan
    default: RoundTimes
    rival: RoundTimes

    @classmethod
    def pooled(cls, duels: Sequence["Duel"]) -> "Duel":
        """Of one plan, from several processes."""
        defaults, rivals = [duel.default for duel in duels], [duel.rival for duel in duels]
        return cls(duels[0].plan, RoundTimes.joined(defaults), RoundTimes.joined(rivals))

    def of_site(self, site: Site) -> Pairs:
        return Pairs(site.share(self.default.calls), site.share(self.rival.calls))

    @property
    def whole(self) -> Pairs:
        return Pairs(self.default.total, self.rival.total)


class Trials:
    """Making one builds the defaults, checks them against the reference, and finds what each kernel costs."""

    def __init__(self, stock: Stock, blame: Blame) -> None:
        self.stock, self.sites, self._blame = stock, stock.sites, blame
        with stock.versions([], profile=True) as experiment:
            runs = experiment.run_trusted(Timing(5, ROUND_SECONDS, 0))
        self._outputs = [run.outputs for run in runs]
        if fault := stock.fault(self._outputs):
            raise WrongResult(f"the source is compiled wrongly even untuned: {fault}; `opkiln verify` finds the layer")
        self._fastest = RoundTimes.of(runs).calls
        self._price(RoundTimes.of(runs))
        self._isolation = Isolation(stock)

    def _price(self, default: RoundTimes) -> None:
        """Noise only ever adds time, so each call costs the least of its medians."""
        self._fastest = np.vstack([self._fastest, np.median(default.calls, 0)]).min(0, keepdims=True)
        for site in self.sites:
            site.seconds = float(site.share(self._fastest)[0])

    @property
    def turn_seconds(self) -> float:
        """How long one version of the subject takes in one round."""
        cost = _GPU_TIMERS_COST if self.stock.is_for_gpu else 1
        return cost * float(self._fastest.sum()) + ROUND_SECONDS * len(self.stock.feeds)

    def _time_limit(self, turns: int) -> float:
        return _LEAST_TIME_LIMIT + _GPU_START_SECONDS * self.stock.is_for_gpu + _PATIENCE * turns * self.turn_seconds

    def admitted(self, picks: Sequence[Pick], until: float) -> list[Pick]:
        """Those that were compiled and checked by about the time `until`, and that are right on their own."""
        self.stock.compile(picks, until)
        for pick in picks:
            if reason := self.stock.why_broken(pick):
                self._blame(*pick, Fault(UNCOMPILABLE, reason))
        sound: list[Pick] = []
        for batch in self._isolation.batches([*filter(self.stock.has, picks)]):
            faults = self._isolation.faults(batch, self._time_limit(len(batch)))
            for pick, fault in faults.items():
                self._blame(*pick, fault)
            sound += (pick for pick in batch if pick not in faults)
            if time.monotonic() > until:
                break
        return sound

    def screen(self, plans: Sequence[Plan], rounds: int) -> Iterator[Duel]:
        """Share the plans among the devices. One that fails is halved until the candidate at fault stands alone."""
        while plans:
            devices = min(self.stock.runner.concurrency, len(plans))
            groups = [plans[device::devices] for device in range(devices)]
            plans = []
            with ExitStack() as stack:
                experiments = [stack.enter_context(self.stock.versions(group, profile=True)) for group in groups]
                jobs = [partial(self._duels, *job, rounds) for job in zip(experiments, groups, strict=True)]
                for plan, outcome in (pair for pairs in _at_once(jobs, devices) for pair in pairs):
                    picks = list(plan.items())
                    if isinstance(outcome, Duel):
                        self._price(outcome.default)
                        yield outcome
                    elif len(picks) == 1:
                        self._blame(*picks[0], outcome)
                    else:
                        plans += [dict(picks[::2]), dict(picks[1::2])]

    def repeat(self, plans: Sequence[Plan], until: float, profile: bool = True) -> list[Duel]:
        """Of the plans that do not fail. It pools several processes, as each gets pages of its own luck."""
        if not plans:
            return []
        devices, answers = self.stock.runner.concurrency, list[list[tuple[Plan, Duel | Fault]]]()
        with self.stock.versions(plans, profile) as experiment:
            turns = (until - time.monotonic()) * devices / self.turn_seconds / (len(plans) + 1) / _PROCESSES
            rounds = min(max(int(turns) - _UNTIMED_TURNS, LEAST_PAIRS // 2), _MOST_ROUNDS)
            job, is_late = partial(self._duels, experiment, plans, rounds), False
            while len(answers) < _PROCESSES and not (is_late and len(answers) * rounds >= LEAST_PAIRS):
                started = time.monotonic()
                answers += _at_once([job] * devices, devices)
                is_late = 2 * time.monotonic() - started > until  # another would end after it
        by_plan = ([duel for _, duel in pairs if isinstance(duel, Duel)] for pairs in zip(*answers, strict=True))
        return [Duel.pooled(duels) for duels in by_plan if len(duels) == len(answers)]

    def _duels(self, experiment: Experiment, plans: Sequence[Plan], rounds: int) -> list[tuple[Plan, Duel | Fault]]:
        time_limit = self._time_limit((rounds + _UNTIMED_TURNS) * (len(plans) + 1))
        outcomes, each = experiment.run(Timing(rounds, ROUND_SECONDS, ROUND_SECONDS), time_limit), len(self.stock.feeds)
        default = RoundTimes.of(list(map(trusted, outcomes[:each])))

        def judged(plan: Plan, own: Sequence[Run | Fault]) -> Duel | Fault:
            runs = [run for run in own if isinstance(run, Run)]
            if len(runs) < each:
                return next(fault for fault in own if isinstance(fault, Fault))
            if fault := self.stock.fault([run.outputs for run in runs], self._outputs):
                return Fault(WRONG, fault)
            return Duel(plan, default, RoundTimes.of(runs))

        return [(plan, judged(plan, outcomes[i * each : (i + 1) * each])) for i, plan in enumerate(plans, 1)]


def _at_once(jobs: Sequence[Callable[[], Result]], devices: int) -> Iterator[Result]:
    """The results as they come. Unlike an executor's, these threads do not keep a command alive past its time."""
    if devices == 1:
        yield from (job() for job in jobs)
        return
    with ThreadPool(len(jobs)) as pool:  # the tracker queues those for which no device is free
        yield from pool.imap_unordered(operator.call, jobs)
