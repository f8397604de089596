"""The flags of the commands that build a source and try it out: verify and bench."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opkiln.cli.options import (
    add_device,
    add_source,
    add_target,
    add_tensor_files,
    add_threads,
    add_tuning,
    device_of,
    positive_integer,
    shapes_of,
)
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.checking.rig import Rig
    from opkiln.codegen.graph import Graph
    from opkiln.codegen.importers.core import Operator
    from opkiln.tuning.choices import Tuning


def add_trial(parser: argparse.ArgumentParser, repeat_help: str) -> None:
    add_source(parser)
    add_target(parser)
    add_tuning(parser)
    add_threads(parser)
    add_device(parser)
    parser.add_argument("--function", metavar="F", help="only this table of an operator list, or signature of a model")
    parser.add_argument("--repeat", type=positive_integer, metavar="N", help=f"{repeat_help} (default: $REPEAT)")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="of the random inputs (default: 0)")
    add_tensor_files(parser, "--inputs", "in place of random inputs")


def _seed(text: str) -> int:
    return 0 if text == "0" else positive_integer(text)


def repeat_of(options: argparse.Namespace) -> int | None:
    text = os.environ.get("REPEAT", "").strip()
    try:
        return options.repeat or (positive_integer(text) if text else None)
    except argparse.ArgumentTypeError as error:
        raise InvalidArgument(f"the environment variable REPEAT: {error}") from None


@contextmanager
def open_rig(options: argparse.Namespace, tuning: Tuning | None) -> Iterator[Rig]:
    from opkiln.building import source_name
    from opkiln.checking.rig import Rig
    from opkiln.cli.progress import terminal_progress
    from opkiln.codegen.settings import Settings
    from opkiln.targets.table import resolve_target

    target = resolve_target(options.target, options.cpu, options.arch)
    with terminal_progress() as progress:
        knobs_for = tuning.knobs_for if tuning else None
        settings = Settings(source_name(options.source), target, options.cc, knobs_for, progress=progress)
        with Rig(settings, device_of(options), options.threads) as rig:
            yield rig
    if tuning:
        tuning.warn_of_unused()


def read_trial_source(options: argparse.Namespace) -> Graph | Sequence[Operator]:
    """One function of a model as imported, or those operators of a list that are to be tried."""
    from opkiln.building import read_source
    from opkiln.checking.samples import chosen_operators, chosen_signature
    from opkiln.cli.progress import notice

    source = read_source(options.source, shapes_of(options), notice)
    if isinstance(source, list):
        return chosen_operators(source, options.function, bool(options.inputs))
    return chosen_signature(source, options.function, notice)
