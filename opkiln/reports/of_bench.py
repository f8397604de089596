"""What `bench` adds for --profile and --report."""

from collections.abc import Mapping, Sequence

from opkiln.checking.racing import Race
from opkiln.checking.rig import Rig
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.core import Operator
from opkiln.reports.page import Engines, Report, Search
from opkiln.reports.peaks import measure_peaks
from opkiln.reports.profile import Profile, measure_profile
from opkiln.tuning.choices import Tuning
from opkiln.tuning.records import CHOSEN, Record, target_key
from opkiln.tuning.sites import matched, sites_of
from opkiln.tuning.subjects import Subject, subject_of
from opkiln.tuning.workshop import open_workshop


def bench_report(
    title: str,
    source: Graph | Sequence[Operator],
    rig: Rig,
    inputs: Sequence[str],
    seed: int,
    races: Mapping[str, Race],
    tuning: Tuning | None,
) -> Report:
    """`races` are by operator; a model's has no name."""
    with open_workshop(rig) as workshop:
        subject = subject_of(source, workshop.machine, inputs, seed)
        profile = measure_profile(subject, rig.settings.knobs_for, workshop, measure_peaks(workshop))
    engines = [
        Engines(
            name,
            {engine: times.median for engine, times in race.times.items()},
            ["Medians, timed in turns.", *race.absent],
        )
        for name, race in races.items()
    ]
    threads = f"{rig.threads} thread{'s' * (rig.threads > 1)}"
    summary = [f"{rig.place} ({workshop.runner.processor_name}), {threads}"]
    search = None
    if tuning:
        summary.append(tuning.summary())
        records = [record for record in tuning.records if record.target == target_key(workshop.machine)]
        search = _search(subject, profile, records)
    return Report(title, summary, profile, engines, search)


def _search(subject: Subject, tuned: Profile, records: Sequence[Record]) -> Search:
    """The defaults were not run, so a tuned kernel's default time is worked back from its record."""
    _, sites = sites_of(subject)
    history = [(record, site) for record, site, knobs in matched(records, sites) if knobs is not None]
    ratios = {site: record.ratio for record, site in history if record.result == CHOSEN}
    for site in sites:
        site.seconds = sum(tuned.rows[call].seconds for call in site.calls) / (ratios.get(site) or 1)
    return Search(sites, history)
