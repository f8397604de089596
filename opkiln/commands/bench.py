"""Build a source, check its result, and time it beside numpy and the engines that are installed."""

import argparse
import sys

from opkiln.commands.trials import add_trial, open_rig, read_trial_source, repeat_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial(parser, "time this many runs, not as many as fit a quarter of a second")


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.benchmark import bench_model, bench_operators
    from opkiln.checking.racing import WrongResult
    from opkiln.codegen.graph import Graph

    trial = (options.inputs, options.seed, repeat_of(options))
    with open_rig(options) as rig:
        rig.require_timing()
        source = read_trial_source(options)
        if isinstance(source, Graph):
            lines = bench_model(options.source, source, rig, *trial)
        else:
            lines = bench_operators(source, rig, *trial)
        try:
            for line in lines:
                print(line, flush=True)
        except WrongResult as error:
            print(f"opkiln: {error}", file=sys.stderr)
            return 1
    return 0
