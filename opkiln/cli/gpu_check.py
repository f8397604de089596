"""Check and time CUDA modules on a GPU, from a folder that --prepare has built, perhaps on another machine.

Running the folder needs only numpy and NVIDIA's driver. The exit status is 0 if every result is right, and 1 if not.
"""

import argparse
from pathlib import Path

from opkiln.cli.options import add_architectures, add_precision, positive_integer
from opkiln.cli.progress import notice
from opkiln.errors import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder to run, or to prepare")
    parser.add_argument(
        "--prepare",
        nargs="*",
        type=Path,
        metavar="MODEL",
        help="build the five operators, every family and these models or folders, with their results; needs no GPU",
    )
    add_architectures(parser)
    add_precision(parser)
    parser.add_argument("--sanitize", action="store_true", help="also run the checks under compute-sanitizer")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    parser.add_argument(
        "--megabytes", type=positive_integer, default=256, metavar="N", help="input to time operators on (default: 256)"
    )


def run(options: argparse.Namespace) -> int:
    return _check(options) if options.prepare is None else _prepare(options)


def _prepare(options: argparse.Namespace) -> int:
    from opkiln.codegen.settings import Settings
    from opkiln.gpu.preparing import prepare
    from opkiln.runtime.folders import check_destination
    from opkiln.targets.table import resolve_target

    check_destination(options.folder)
    settings = Settings("model", resolve_target("cuda", arch=options.arch, precision=options.precision))
    for name in prepare(options.folder, options.prepare, settings, notice):
        print(f"prepared {name}", flush=True)
    return 0


def _check(options: argparse.Namespace) -> int:
    from opkiln.checking.differences import Finding
    from opkiln.gpu.checking import PreparedFolder, sanitized
    from opkiln.gpu.trials import read_index
    from opkiln.targets.cuda_driver import open_device

    if options.arch is not None or options.precision != "f32":
        raise InvalidArgument("--arch and --precision choose what is built; give them with --prepare")
    trials, prepared, verdicts = read_index(options.folder), PreparedFolder(options.folder), []

    def report(line: Finding | str) -> None:
        print(line, flush=True)
        if isinstance(line, Finding):
            verdicts.append(line.verdict == "ok")

    report(f"on {open_device().name}")
    for trial in trials:
        report(prepared.check(trial, prepared.tensors(trial)))
    if options.sanitize:
        for finding in sanitized(["gpu-check", str(options.folder.absolute()), "--no-timing"]):
            report(finding)
    if all(verdicts) and not options.no_timing:
        for trial in (trial for trial in trials if trial.operator or trial.function is None):
            for line in prepared.speed(trial, options.megabytes):
                report(line)
    print(f"{sum(verdicts)} of {len(verdicts)} checks are right")
    return 0 if all(verdicts) else 1
