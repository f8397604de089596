"""Show a source's inputs, outputs, operators and costs, or everything that keeps it from compiling."""

import argparse

from opkiln.cli.options import (
    add_compiler,
    add_json,
    add_precision,
    add_ram,
    add_source,
    add_system,
    functions_of,
    print_json,
)
from opkiln.errors import UnsupportedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--target", default="host", metavar="T", help="whose packing and workspace to count")
    add_system(parser)
    add_precision(parser)
    add_compiler(parser)
    add_ram(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from opkiln.codegen.settings import Settings
    from opkiln.reports.inspection import describe, inspected
    from opkiln.targets.table import resolve_target

    target = resolve_target(options.target, precision=options.precision, system=options.system)
    settings = Settings("model", target, options.cc, ram_bytes=options.ram)
    try:
        functions = functions_of(options)
    except UnsupportedModel as error:
        if options.json:
            print_json({"source": str(options.source), "functions": [], "blockers": error.blockers})
        raise
    facts = [inspected(function.graph, settings) for function in functions]
    if options.json:
        print_json({"source": str(options.source), "functions": facts, "blockers": []})
    else:
        for function, each in zip(functions, facts, strict=True):
            print(function.title, *describe(each), sep="\n")
    return 0
