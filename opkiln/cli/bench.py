"""Build a source, check its result, and time it beside numpy and the engines that are installed."""

import argparse

from opkiln.cli.options import REPORT_MARK, add_report, check_writable, tuning_of
from opkiln.cli.trials import add_trial, open_rig, read_trial_source, repeat_of
from opkiln.errors import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial(parser, "time this many runs, not as many as fit a quarter of a second")
    parser.add_argument("--profile", action="store_true", help="also time each kernel, beside the machine's peaks")
    add_report(parser)


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.racing import Race
    from opkiln.codegen.graph import Graph
    from opkiln.reports.benchmark import bench_model, bench_operators

    check_writable([options.source, options.tuning], [options.report], REPORT_MARK)
    races: dict[str, Race] = {}
    trial = (options.inputs, options.seed, repeat_of(options), races.__setitem__)
    with open_rig(options, tuning := tuning_of(options)) as rig:
        if (options.profile or options.report) and not rig.settings.target.cpus:
            raise InvalidArgument(
                "--profile and --report are for CPU targets; on a GPU, Nsight Systems times each kernel"
            )
        rig.require_timing()
        source = read_trial_source(options)
        if isinstance(source, Graph):
            lines = bench_model(options.source, source, rig, *trial)
        else:
            lines = bench_operators(source, rig, *trial)
        for line in lines:
            print(line, flush=True)
        if tuning:
            print(tuning.summary())
        if options.profile or options.report:
            from opkiln.reports.of_bench import bench_report
            from opkiln.reports.tables import profile_lines

            report = bench_report(options.source.name, source, rig, options.inputs, options.seed, races, tuning)
            if options.profile:
                print("", *profile_lines(report.profile), sep="\n")
            if options.report:
                report.write(options.report)
    return 0
