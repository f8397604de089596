"""Build a source, check its result, and time it beside numpy and the engines that are installed."""

import argparse
from collections.abc import Callable
from functools import partial

from opkiln.cli.options import REPORT_MARK, add_report, check_writable, print_json, tuning_of
from opkiln.cli.testbed_options import add_testbed, chosen_functions, open_testbed, repeat_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_testbed(parser, "time this many runs, not as many as fit a quarter of a second")
    parser.add_argument("--profile", action="store_true", help="also time each kernel, beside the machine's peaks")
    add_report(parser)


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.racing import race
    from opkiln.codegen.settings import ignore
    from opkiln.reports.benchmark import race_facts, race_lines

    check_writable([options.source, options.tuning], [options.report], REPORT_MARK)
    repeat, races = repeat_of(options), []
    show: Callable[[str], None] = ignore if options.json else partial(print, flush=True)
    with open_testbed(options, tuning := tuning_of(options)) as testbed:
        testbed.require_timing()
        samples = [function.sample(options.inputs, options.seed) for function in chosen_functions(options)]
        module = testbed.build_graphs([sample.function.graph for sample in samples])
        for sample in samples:
            races.append(race(sample, module, testbed, repeat))
            show("\n" * (len(races) > 1) + "\n".join(race_lines(races[-1], testbed)))
        for reason in dict.fromkeys(reason for each in races for reason in each.absent):
            show(f"  not timed: {reason}")
        if tuning:
            show(tuning.summary())
        facts = {"source": str(options.source), **race_facts(races, testbed)}
        if options.profile or options.report:
            from opkiln.reports.of_bench import bench_report
            from opkiln.reports.tables import profile_lines

            report = bench_report(options.source.name, races, testbed, tuning)
            if options.profile:
                show("\n".join(["", *profile_lines(report.profile)]))
                facts["profile"] = report.profile.slowest_first
            if options.report:
                report.write(options.report)
    if options.json:
        print_json(facts)
    return 0
