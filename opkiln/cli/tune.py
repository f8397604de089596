"""Search for faster knobs for a source's kernels, and keep them in a tuning file for `build --tuning`.

A run adds to the file and goes on from what it holds, so nothing is lost if one is cut short.
"""

import argparse
import math
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.cli.options import (
    REPORT_MARK,
    add_device,
    add_report,
    add_source,
    add_target,
    add_tensor_files,
    check_writable,
    device_of,
    shapes_of,
)
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.reports.of_tuning import TuningReport
    from opkiln.tuning.session import Session

_MOST_SECONDS = 10**6
_OVERTIME = 1.05  # the search plans to end on time, and is cut off here whatever it is doing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_target(parser)
    add_device(parser)
    parser.add_argument("--seconds", type=_seconds, default=120.0, metavar="S", help="how long (default: 120)")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the tuning file to add to")
    add_tensor_files(parser, "--inputs", "in place of random inputs")
    add_report(parser)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {_MOST_SECONDS:,}")
    return seconds


def run(options: argparse.Namespace) -> int:
    try:
        _tune(options, time.monotonic())
    except KeyboardInterrupt:
        print(f"opkiln: every finished trial is in {options.output}; the same command goes on", file=sys.stderr)
        raise
    return 0


def _tune(options: argparse.Namespace, started: float) -> None:
    from opkiln.building import read_source, source_name
    from opkiln.checking.rig import Rig
    from opkiln.checking.samples import chosen_operators
    from opkiln.cli.deadline import cut_off_at
    from opkiln.cli.display import open_display
    from opkiln.cli.progress import notice, warning
    from opkiln.codegen.settings import Settings
    from opkiln.targets.table import resolve_target
    from opkiln.tuning.records import append_records, read_records

    path, target = options.output, resolve_target(options.target, options.cpu)
    if not target.cpus:
        raise InvalidArgument(f"tune measures CPU targets only; a build for {target.name} uses its default knobs")
    check_writable([options.source], [path])
    check_writable([options.source, path], [options.report], REPORT_MARK)
    records = read_records(path, warning) if path.exists() else []
    session = report = None
    with ExitStack() as stack:
        display = stack.enter_context(open_display(started, options.seconds))
        settings = Settings(source_name(options.source), target, options.cc, progress=display.progress)
        with cut_off_at(started + _OVERTIME * options.seconds):
            rig = stack.enter_context(Rig(settings, device_of(options)))
            rig.require_timing()
            source = read_source(options.source, shapes_of(options), notice)
            if isinstance(source, list):
                chosen_operators(source, None, bool(options.inputs))

            # These import TVM, which takes seconds of the allowance.
            from opkiln.reports.of_tuning import TuningReport
            from opkiln.tuning.session import Session
            from opkiln.tuning.subjects import subject_of
            from opkiln.tuning.workshop import open_workshop

            workshop = stack.enter_context(open_workshop(rig))
            subject = subject_of(source, workshop.machine, options.inputs)
            session = Session(subject, workshop, path, records, display.announce, warning)
            report = TuningReport(options.source, session) if options.report else None
            session.run(started + options.seconds)
            if report:
                report.profile_again()
    if session is None:
        append_records(path, [])  # a build that follows finds a file, and uses the defaults
        print(f"{options.seconds:g} s ran out before the defaults were built and timed; give more with --seconds")
    else:
        _show_outcome(session, report, options)


def _show_outcome(session: "Session", report: "TuningReport | None", options: argparse.Namespace) -> None:
    from opkiln.cli.progress import warning
    from opkiln.reports.of_tuning import closing_lines
    from opkiln.reports.tables import tuning_table

    for loss in session.trials.workshop.runner.lost:
        warning(f"{loss}; its trials were run again")
    if session.verdict:
        print(*tuning_table(session.sites, session.verdict).lines(), sep="\n")
    print(*closing_lines(session), sep="\n")
    if report:
        report.page().write(options.report)
    elif options.report:
        warning(f"the time ran out before the measurements for {options.report}, so it was not written")
