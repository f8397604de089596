"""What `bench` adds for --profile and --report."""

from collections.abc import Sequence

from opkiln.checking.racing import Race
from opkiln.checking.testbed import Testbed
from opkiln.reports.benchmark import place_of
from opkiln.reports.page import Engines, Report, TuningHistory
from opkiln.reports.peaks import measure_peaks
from opkiln.reports.profile import Profile, measure_profile
from opkiln.tuning.programs import open_builder
from opkiln.tuning.sites import matched
from opkiln.tuning.subjects import Subject, sites_of
from opkiln.tuning_file.choices import Tuning
from opkiln.tuning_file.records import CHOSEN, Record, target_key


def bench_report(title: str, races: Sequence[Race], testbed: Testbed, tuning: Tuning | None) -> Report:
    with open_builder(testbed) as builder:
        subject = Subject([race.sample for race in races], builder.machine)
        profile = measure_profile(subject, testbed.settings.knobs_for, builder, measure_peaks(builder))
    engines = [
        Engines(
            race.sample.function.name or "",
            {engine: times.median for engine, times in race.times.items()},
            ["Medians, timed in turns.", *race.absent],
        )
        for race in races
    ]
    summary = [place_of(testbed)]
    search = None
    if tuning:
        summary.append(tuning.summary())
        records = [record for record in tuning.records if record.target == target_key(builder.machine)]
        search = _search(subject, profile, records)
    return Report(title, summary, profile, engines, search)


def _search(subject: Subject, tuned: Profile, records: Sequence[Record]) -> TuningHistory:
    """The defaults were not run, so a tuned kernel's default time is worked back from its record."""
    _, sites = sites_of(subject)
    history = [(record, site) for record, site, knobs in matched(records, sites) if knobs is not None]
    ratios = {site: record.ratio for record, site in history if record.result == CHOSEN}
    for site in sites:
        site.seconds = sum(tuned.rows[call].seconds for call in site.calls) / (ratios.get(site) or 1)
    return TuningHistory(sites, history)
