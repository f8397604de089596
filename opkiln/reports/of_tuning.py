"""What `tune` adds for --report."""

from pathlib import Path

from opkiln.checking import peers
from opkiln.checking.timing import take_turns
from opkiln.reports.outcome import closing_lines
from opkiln.reports.page import Engines, Report, TuningHistory
from opkiln.reports.peaks import measure_peaks
from opkiln.reports.profile import measure_profile
from opkiln.reports.tables import tuning_table
from opkiln.tuning.decision import Decision
from opkiln.tuning.session import Session
from opkiln.tuning.subjects import knobs_of
from opkiln.tuning.workshop import Workshop


class TuningReport:
    """All that does not depend on the outcome is measured before the search, so that the run ends on time."""

    def __init__(self, source: Path, session: Session, workshop: Workshop) -> None:
        self._source, self._session, self._workshop = source, session, workshop
        subject, builder = workshop.subject, workshop.builder
        self._profile = measure_profile(subject, None, builder, measure_peaks(builder))
        self._is_tuned = False
        self._peers: dict[str, float] = {}
        self._notes = ["`opkiln bench` races several functions one by one, and peers only on this machine's CPU"]
        if len(subject.samples) == 1 and builder.testbed.is_here and not workshop.is_for_gpu:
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
        workshop, decision = self._workshop, self._session.decision
        if decision and (plan := decision.plan):
            self._profile = measure_profile(workshop.subject, knobs_of(plan), workshop.builder, self._profile.peaks)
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
