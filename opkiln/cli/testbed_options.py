"""The flags of the commands that build a source and try it out: verify and bench."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opkiln.cli import options as flags
from opkiln.cli.progress import notice, terminal_progress
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.checking.functions import SourceFunction
    from opkiln.checking.testbed import Testbed
    from opkiln.tuning_file.choices import Tuning

_seed = flags.number(int, lambda seed: seed >= 0, "a whole number of 0 or more")


def add_testbed(parser: argparse.ArgumentParser, repeat_help: str) -> None:
    flags.add_source(parser)
    flags.add_target(parser)
    flags.add_tuning(parser)
    flags.add_threads(parser)
    flags.add_device(parser)
    parser.add_argument("--function", metavar="F", help="only this table of an operator list, or signature of a model")
    parser.add_argument("--repeat", type=flags.positive_integer, metavar="N", help=f"{repeat_help} (default: $REPEAT)")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="of the random inputs (default: 0)")
    flags.add_tensor_files(parser, "--inputs", "in place of random inputs")
    flags.add_json(parser)


def repeat_of(options: argparse.Namespace) -> int | None:
    text = os.environ.get("REPEAT", "").strip()
    try:
        return options.repeat or (flags.positive_integer(text) if text else None)
    except argparse.ArgumentTypeError as error:
        raise InvalidArgument(f"the environment variable REPEAT: {error}") from None


@contextmanager
def open_testbed(options: argparse.Namespace, tuning: Tuning | None) -> Iterator[Testbed]:
    from opkiln.building import source_name
    from opkiln.checking.testbed import Testbed
    from opkiln.codegen.settings import Settings

    target = flags.target_of(options)
    if text := target.precision_notice:
        notice(text)
    with terminal_progress() as progress:
        knobs_for = tuning.knobs_for if tuning else None
        settings = Settings(source_name(options.source), target, options.cc, knobs_for, progress=progress)
        with Testbed(settings, flags.device_of(options), options.threads) as testbed:
            yield testbed
    if tuning:
        tuning.warn_of_unused()


def judged_functions(options: argparse.Namespace) -> list[SourceFunction]:
    """They allow results the precision that the target has of what was asked for."""
    functions, target = flags.functions_of(options), flags.target_of(options)
    for function in functions:
        function.precision = target.narrowest_for(function.graph.calling.precision)
    return functions


def chosen_functions(options: argparse.Namespace) -> list[SourceFunction]:
    from opkiln.checking.functions import chosen

    return chosen(judged_functions(options), options.function, bool(options.inputs), notice)
