"""Show a source's inputs, outputs, operators and costs, or everything that keeps it from compiling."""

import argparse

from opkiln.cli.options import add_source, functions_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--target", default="host", metavar="T", help="whose packing and workspace to count")


def run(options: argparse.Namespace) -> int:
    from opkiln.reports.inspection import describe
    from opkiln.targets.table import resolve_target

    machine = resolve_target(options.target).variants[0]
    for function in functions_of(options):
        print(function.title, *describe(function.graph, machine), sep="\n")
    return 0
