"""Show a source's inputs, outputs, operators and costs, or everything that keeps it from compiling."""

import argparse

from opkiln.cli.options import add_source, shapes_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--target", default="host", metavar="T", help="whose packing and workspace to count")


def run(options: argparse.Namespace) -> int:
    from opkiln.building import read_source
    from opkiln.cli.progress import notice
    from opkiln.codegen.graph import Graph
    from opkiln.reports.inspection import describe_model, describe_operators
    from opkiln.targets.table import resolve_target

    machine = resolve_target(options.target).variants[0]
    source = read_source(options.source, shapes_of(options), notice)
    if isinstance(source, Graph):
        for graph in source.functions:
            signature = f", signature {graph.calling.function!r}" if source.siblings else ""
            print(options.source.name + signature, *describe_model(graph, machine), sep="\n")
    else:
        print(*describe_operators(source, machine), sep="\n")
    return 0
