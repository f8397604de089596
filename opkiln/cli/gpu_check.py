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
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="run this case alone; repeatable")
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

    if options.only:
        raise InvalidArgument("--only chooses among the cases of a prepared folder; give it without --prepare")
    check_destination(options.folder)
    settings = Settings("model", resolve_target("cuda", arch=options.arch, precision=options.precision))
    for name in prepare(options.folder, options.prepare, settings, notice):
        print(f"prepared {name}", flush=True)
    return 0


def _check(options: argparse.Namespace) -> int:
    from opkiln.checking.differences import Finding
    from opkiln.gpu.checking import PreparedFolder, checked_apart, sanitized
    from opkiln.gpu.trials import read_index
    from opkiln.targets.cuda_driver import open_device

    if options.arch is not None or options.precision != "f32":
        raise InvalidArgument("--arch and --precision choose what is built; give them with --prepare")
    trials, prepared, verdicts = read_index(options.folder), PreparedFolder(options.folder), []
    names = [trial.name for trial in trials]
    if unknown := [name for name in options.only if name not in names]:
        raise InvalidArgument(f"{options.folder} has no case {unknown[0]!r}; name one of: {', '.join(names)}")
    trials = [trial for trial in trials if trial.name in (options.only or names)]

    def report(line: Finding | str) -> None:
        print(line, flush=True)
        if isinstance(line, Finding):
            verdicts.append(line.verdict == "ok")

    report(f"on {(device := open_device()).name}")
    for trial in trials:
        if device.has_faulted():
            report(checked_apart(options.folder, trial))
        else:
            report(prepared.check(trial, prepared.tensors(trial)))
    if options.sanitize:
        chosen = (f"--only={name}" for name in options.only)
        for finding in sanitized(["gpu-check", str(options.folder.absolute()), "--no-timing", *chosen]):
            report(finding)
    if all(verdicts) and not options.no_timing:
        for trial in (trial for trial in trials if trial.operator or trial.function is None):
            for line in prepared.speed(trial, options.megabytes):
                report(line)
    print(f"{sum(verdicts)} of {len(verdicts)} checks are right")
    return 0 if all(verdicts) else 1
