"""Search for faster knobs for a source's kernels, and keep them in a tuning file for `build --tuning`.

A run adds to the file and goes on from what it holds, so nothing is lost if one is cut short.
For a machine that has no compiler, --prepare writes a bundle, which then takes the place of SOURCE there.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.cli import options as flags
from opkiln.cli.progress import notice, terminal_progress, warning
from opkiln.cli.testbed_options import judged_functions
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.checking.functions import Sample
    from opkiln.codegen.settings import Progress, Settings
    from opkiln.reports.of_tuning import TuningReport
    from opkiln.tuning.bundle import Bundle
    from opkiln.tuning.session import Session
    from opkiln.tuning.workshop import Workshop

_MOST_SECONDS = 10**6
_OVERTIME = 1.05  # the search plans to end on time, and is cut off here whatever it is doing
_WITH_A_BUNDLE = {"source", "output", "seconds", "ssh", "command", "default_of"}
_seconds = flags.number(
    float, lambda seconds: 0 < seconds <= _MOST_SECONDS, f"a number of seconds above 0 and up to {_MOST_SECONDS:,}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_target(parser)
    flags.add_device(parser)
    parser.add_argument("--seconds", type=_seconds, default=120.0, metavar="S", help="how long (default: 120)")
    result = parser.add_mutually_exclusive_group(required=True)
    result.add_argument("-o", "--output", type=Path, metavar="FILE", help="the tuning file to add to")
    result.add_argument("--prepare", type=Path, metavar="BUNDLE", help="only compile candidates, to be timed elsewhere")
    parser.add_argument("--tuning", type=Path, metavar="FILE", help="with --prepare, go on from this file's trials")
    flags.add_tensor_files(parser, "--inputs", "in place of random inputs")
    flags.add_report(parser)
    parser.set_defaults(default_of=parser.get_default)


def run(options: argparse.Namespace) -> int:
    if options.prepare:
        _prepare(options, time.monotonic())
        return 0
    try:
        _tune(options, time.monotonic())
    except KeyboardInterrupt:
        print(f"opkiln: every finished trial is in {options.output}; the same command goes on", file=sys.stderr)
        raise
    return 0


def _tune(options: argparse.Namespace, started: float) -> None:
    from opkiln.cli.deadline import cut_off_at
    from opkiln.cli.display import Display
    from opkiln.tuning.bundle import is_bundle
    from opkiln.tuning.session import Session
    from opkiln.tuning_file.records import append_records, read_records

    path = options.output
    if options.tuning:
        raise InvalidArgument("--tuning goes with --prepare; a search goes on from the file that -o names")
    flags.check_writable([options.source], [path])
    flags.check_writable([options.source, path], [options.report], flags.REPORT_MARK)
    records = read_records(path, warning) if path.exists() else []
    session = report = None
    with ExitStack() as stack:
        display = Display(stack.enter_context(terminal_progress()), started, options.seconds)
        with cut_off_at(started + _OVERTIME * options.seconds):
            workshop = None if is_bundle(options.source) else _open_workshop(options, display.progress, stack)
            session = Session(workshop or _open_bundle(options, stack), path, records, display.announce, warning)
            if workshop and options.report:
                from opkiln.reports.of_tuning import TuningReport

                report = TuningReport(options.source, session, workshop)
            session.run(started + options.seconds)
            if report:
                report.profile_again()
    if session is None:
        append_records(path, [])  # a build that follows finds a file, and uses the defaults
        print(f"{options.seconds:g} s ran out before the defaults were built and timed; give more with --seconds")
    else:
        _show_outcome(session, report, options)


def _settings(options: argparse.Namespace, progress: "Progress") -> "Settings":
    from opkiln.building import source_name
    from opkiln.codegen.settings import Settings

    return Settings(source_name(options.source), flags.target_of(options), options.cc, progress=progress)


def _samples(options: argparse.Namespace) -> list["Sample"]:
    first, *others = judged_functions(options)
    return [first.sample(options.inputs), *(function.sample() for function in others)]


def _build_flags(options: argparse.Namespace, is_here: bool) -> Sequence[str]:
    """Those that decide which kernels a build has, and whose records it takes."""
    names = (
        name for name in ("system", "cpu", "precision", "arch") if getattr(options, name) != options.default_of(name)
    )
    target = [] if is_here and options.target == "host" else ["--target", flags.target_of(options).name]
    return [*target, *(word for name in names for word in (f"--{name}", getattr(options, name)))]


def _open_workshop(options: argparse.Namespace, progress: "Progress", stack: ExitStack) -> "Workshop":
    from opkiln.checking.testbed import Testbed

    testbed = stack.enter_context(Testbed(_settings(options, progress), flags.device_of(options)))
    testbed.require_timing()
    samples = _samples(options)

    # These import TVM, which takes seconds of the allowance.
    from opkiln.tuning.programs import open_builder
    from opkiln.tuning.subjects import Subject
    from opkiln.tuning.workshop import Workshop

    builder = stack.enter_context(open_builder(testbed))
    return Workshop(Subject(samples, builder.machine), builder, _build_flags(options, testbed.is_here))


def _open_bundle(options: argparse.Namespace, stack: ExitStack) -> "Bundle":
    from opkiln.tuning.bundle import open_bundle

    if any(value != options.default_of(name) for name, value in vars(options).items() if name not in _WITH_A_BUNDLE):
        raise InvalidArgument(
            f"{options.source} is a bundle, which takes only -o, --seconds and --ssh; "
            "the source's and the target's flags go with --prepare, and `opkiln bench --tuning` writes the report"
        )
    return stack.enter_context(open_bundle(options.source, options.ssh))


def _prepare(options: argparse.Namespace, started: float) -> None:
    from opkiln.cli.display import Display
    from opkiln.tuning.bundle import SMALL_BYTES, bundled_toolchain, check_bundle_place, is_bundle
    from opkiln.tuning_file.records import read_records

    path = options.prepare
    if flags.device_of(options) or options.report:
        raise InvalidArgument("--prepare runs nothing, so it takes no device and writes no report; leave those out")
    if is_bundle(options.source):
        raise InvalidArgument(f"{options.source} is a bundle already; time it with -o FILE in place of --prepare")
    flags.check_writable([options.source, options.tuning], [path])
    check_bundle_place(path)
    records = read_records(options.tuning, warning) if options.tuning else []
    with terminal_progress() as bar, tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        display = Display(bar, started, options.seconds)
        settings = _settings(options, display.progress)
        toolchain, samples = bundled_toolchain(settings.target, settings.cc), _samples(options)

        from opkiln.tuning.bundling import Bundler
        from opkiln.tuning.programs import Linker

        linker = Linker(toolchain.target.variants[0], toolchain, settings, Path(folder))
        bundler = Bundler(samples, linker, records, display.announce, warning)
        bundler.gather(started + options.seconds)
        bundler.write(path, _build_flags(options, is_here=False))
    size = path.stat().st_size
    print(f"{path} holds {bundler.count} of {bundler.candidate_count} candidates, in {size / 2**20:.1f} MiB")
    print("on the device, run `opkiln tune BUNDLE -o FILE`")
    if bundler.was_cut_short:
        notice(f"the {options.seconds:g} s ran out; more candidates take more --seconds")
    if size > SMALL_BYTES:
        warning(f"that is over {SMALL_BYTES >> 20} MiB; smaller inputs or fewer --seconds make it smaller")


def _show_outcome(session: "Session", report: "TuningReport | None", options: argparse.Namespace) -> None:
    from opkiln.reports.outcome import closing_lines
    from opkiln.reports.tables import tuning_table

    for loss in session.stock.runner.lost:
        warning(f"{loss}; its trials were run again")
    if session.decision:
        print(*tuning_table(session.sites, session.decision).lines(), sep="\n")
    print(*closing_lines(session), sep="\n")
    if report:
        report.page().write(options.report)
    elif options.report:
        warning(f"the time ran out before the measurements for {options.report}, so it was not written")
