"""Search for faster knobs for a source's kernels, and keep them in a tuning file for `build --tuning`.

A run adds to the file and goes on from what it holds, so nothing is lost if one is cut short.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.cli import options as flags
from opkiln.cli.progress import terminal_progress, warning
from opkiln.cli.testbed_options import judged_functions
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.reports.of_tuning import TuningReport
    from opkiln.tuning.session import Session

_MOST_SECONDS = 10**6
_OVERTIME = 1.05  # the search plans to end on time, and is cut off here whatever it is doing
_seconds = flags.number(
    float, lambda seconds: 0 < seconds <= _MOST_SECONDS, f"a number of seconds above 0 and up to {_MOST_SECONDS:,}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_target(parser)
    flags.add_device(parser)
    parser.add_argument("--seconds", type=_seconds, default=120.0, metavar="S", help="how long (default: 120)")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the tuning file to add to")
    flags.add_tensor_files(parser, "--inputs", "in place of random inputs")
    flags.add_report(parser)


def run(options: argparse.Namespace) -> int:
    try:
        _tune(options, time.monotonic())
    except KeyboardInterrupt:
        print(f"opkiln: every finished trial is in {options.output}; the same command goes on", file=sys.stderr)
        raise
    return 0


def _tune(options: argparse.Namespace, started: float) -> None:
    from opkiln.building import source_name
    from opkiln.checking.testbed import Testbed
    from opkiln.cli.deadline import cut_off_at
    from opkiln.cli.display import Display
    from opkiln.codegen.settings import Settings
    from opkiln.tuning_file.records import append_records, read_records

    path, target = options.output, flags.target_of(options)
    if not target.cpus:
        raise InvalidArgument(f"tune measures CPU targets only; a build for {target.name} uses its default knobs")
    flags.check_writable([options.source], [path])
    flags.check_writable([options.source, path], [options.report], flags.REPORT_MARK)
    records = read_records(path, warning) if path.exists() else []
    session = report = None
    with ExitStack() as stack:
        display = Display(stack.enter_context(terminal_progress()), started, options.seconds)
        settings = Settings(source_name(options.source), target, options.cc, progress=display.progress)
        with cut_off_at(started + _OVERTIME * options.seconds):
            testbed = stack.enter_context(Testbed(settings, flags.device_of(options)))
            testbed.require_timing()
            first, *others = judged_functions(options)
            samples = [first.sample(options.inputs), *(function.sample() for function in others)]

            # These import TVM, which takes seconds of the allowance.
            from opkiln.reports.of_tuning import TuningReport
            from opkiln.tuning.programs import open_builder
            from opkiln.tuning.session import Session
            from opkiln.tuning.subjects import Subject

            builder = stack.enter_context(open_builder(testbed))
            subject = Subject(samples, builder.machine)
            session = Session(subject, builder, path, records, display.announce, warning)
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
    from opkiln.reports.of_tuning import closing_lines
    from opkiln.reports.tables import tuning_table

    for loss in session.trials.builder.runner.lost:
        warning(f"{loss}; its trials were run again")
    if session.decision:
        print(*tuning_table(session.sites, session.decision).lines(), sep="\n")
    print(*closing_lines(session), sep="\n")
    if report:
        report.page().write(options.report)
    elif options.report:
        warning(f"the time ran out before the measurements for {options.report}, so it was not written")
