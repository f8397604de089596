"""The `opkiln` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from opkiln.cli.interrupts import interruptible, signal_of
from opkiln.errors import Error, WrongResult

# Each is a file here, with `add_arguments(parser)` and `run(options)`. Its docstring is its help.
COMMANDS = ("build", "run", "inspect", "verify", "bench", "tune", "quantize", "gpu-check", "targets", "rpc")
WRONG_RESULT, BAD_INPUT = 1, 2
BROKEN_PIPE = 128 + 13  # as a shell reports SIGPIPE


class _PrintCmakeFolder(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(Path(__file__).parents[1] / "cmake")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opkiln", description="Compile ONNX models, TFLite models and operator lists to C libraries."
    )
    parser.add_argument("--version", action="version", version=f"opkiln {version('opkiln')}")
    parser.add_argument("--cmake-dir", action=_PrintCmakeFolder, nargs=0, help="print where the CMake package is")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = import_module(f"opkiln.cli.{name.replace('-', '_')}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.run)
    return parser


def _run(options: argparse.Namespace) -> int:
    try:
        if getattr(options, "plugin", None):
            from opkiln.codegen.importers.plugins import load_plugins

            options.plugin = load_plugins(options.plugin)
        return options.command(options)
    except ModuleNotFoundError:
        from opkiln.runtime.install import require_compiler

        require_compiler()
        raise


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    try:
        options = make_parser().parse_args(arguments)
        with interruptible():
            status = _run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `opkiln targets | head -1`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (Error, OSError) as error:
        print(f"opkiln: {error}", file=sys.stderr)
        return WRONG_RESULT if isinstance(error, WrongResult) else BAD_INPUT
    except KeyboardInterrupt as interrupt:
        print("opkiln: interrupted", file=sys.stderr)
        return 128 + signal_of(interrupt)
