"""What `tune` says at its end, and what it adds for --report."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opkiln.checking import peers
from opkiln.checking.timing import take_turns
from opkiln.reports.page import Engines, Report, TuningHistory
from opkiln.reports.peaks import measure_peaks
from opkiln.reports.profile import measure_profile
from opkiln.reports.tables import microseconds, tuning_table
from opkiln.tuning.decision import Decision
from opkiln.tuning.session import Session
from opkiln.tuning.sites import knobs_of


def closing_lines(session: Session) -> Iterator[str]:
    total = session.tried + sum(len(site.untried) for site in session.sites)
    faults = Counter(result for site in session.sites for result in site.faults.values())
    resumed = f", {session.resumed} of them in earlier runs" if session.resumed else ""
    left_out = "".join(f"; {count} {result}" for result, count in faults.items())
    yield f"tried {session.tried} of {total} candidates for {session.target} on {session.processor}{resumed}{left_out}"
    if (decision := session.decision) is None:
        yield f"the time ran out before the final race; {session.path} keeps every trial, and a rerun goes on from them"
        return
    if race := decision.race:
        yield (
            f"final race: {microseconds(float(np.median(race.default)))} us untuned, {race.ratio - 1:+.1%} tuned, "
            f"which was the faster in {race.won} of {len(race.default)} rounds"
        )
    if decision.plan:
        testbed = session.trials.builder.testbed
        target = [] if testbed.is_here else ["--target", testbed.settings.target.name]
        target += ["--system", system.name] if (system := testbed.settings.target.system) else []
        flags = shlex.join(["--tuning", str(session.path), *target])
        yield f"tuned {len(decision.plan)} of {len(session.sites)} kernels; build with {flags}"
    else:
        yield f"tuned 0 of {len(session.sites)} kernels: nothing was surely faster, so the defaults stay"
        yield why_nothing(decision, total - session.tried)


def why_nothing(decision: Decision, untried: int) -> str:
    if decision.in_doubt:
        return (
            f"the times were too noisy to tell for {decision.in_doubt} kernel{'s' * (decision.in_doubt > 1)}; "
            "run again on a quieter machine, or with more --seconds"
        )
    if untried:
        return f"the defaults are best of what was tried; run again to go on with the other {untried} candidates"
    return "the defaults are best: every candidate was tried, and none gains enough to count"


class TuningReport:
    """All that does not depend on the outcome is measured before the search, so that the run ends on time."""

    def __init__(self, source: Path, session: Session) -> None:
        self._source, self._session = source, session
        subject, builder = session.trials.subject, session.trials.builder
        self._profile = measure_profile(subject, None, builder, measure_peaks(builder))
        self._is_tuned = False
        self._peers: dict[str, float] = {}
        self._notes = ["`opkiln bench` races several functions one by one, and peers only on this machine"]
        if len(subject.samples) == 1 and builder.testbed.is_here:
            (sample,) = subject.samples
            engines, absent = peers.available(*sample.function.rivals(sample, builder.testbed.threads))
            times = take_turns({peer.name: peer.call for peer in engines})
            self._peers = {name: each.minimum for name, each in times.items()}
            self._notes = [
                *absent,
                "Each engine's fastest run, as the peers ran before the search. `opkiln bench` times all in turns.",
            ]

    def profile_again(self) -> None:
        """With the chosen knobs."""
        trials, decision = self._session.trials, self._session.decision
        if decision and (plan := decision.plan):
            self._profile = measure_profile(trials.subject, knobs_of(plan), trials.builder, self._profile.peaks)
            self._is_tuned = True

    def page(self) -> Report:
        session, decision = self._session, self._session.decision or Decision()
        race = decision.race if decision.plan else None
        ours = {"opkiln (the sum of its kernels' medians)": self._profile.seconds}
        if race:
            ours = {"opkiln, tuned": float(race.rival.min()), "opkiln, untuned": float(race.default.min())}
        summary = [*closing_lines(session), f"the charts show the {'tuned' if self._is_tuned else 'default'} knobs"]
        table = tuning_table(session.sites, decision)
        search = TuningHistory(session.sites, session.history, race.ratio if race else None, table)
        return Report(self._source.name, summary, self._profile, [Engines("", ours | self._peers, self._notes)], search)
