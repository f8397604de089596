"""Flags that several commands share."""

import argparse
import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln.cli.progress import notice, warning
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from opkiln.checking.functions import SourceFunction
    from opkiln.codegen.importers.request import SizeRequest
    from opkiln.targets.table import Target
    from opkiln.tuning_file.choices import Tuning

REPORT_MARK = r'(?s)\A<!doctype html>\n<html lang="en"><head>.*?<h2>Roofline</h2>'


def add_source(parser: argparse.ArgumentParser) -> None:
    """SOURCE and the flags that say how to read it; read the flags with `request_of`."""
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a .onnx or .tflite model, or a .toml operator list"
    )
    add_shape(parser)
    parser.add_argument(
        "--dim",
        type=_named_bounds,
        action="append",
        default=[],
        metavar="NAME=LEAST..MOST",
        help="keep a named dimension open between these bounds",
    )
    parser.add_argument(
        "--data-limit",
        type=positive_integer,
        metavar="N",
        help="the bound of a size that depends on data, where the model gives none",
    )
    parser.add_argument(
        "--state",
        type=_tied_names,
        action="append",
        default=[],
        metavar="INPUT=OUTPUT",
        help="an output is the next call's input; one * may stand for the same text on both sides",
    )
    parser.add_argument(
        "--plugin", type=Path, action="append", default=[], metavar="FILE.py", help="load your own operators"
    )
    for flag, dest, verb in (("--outputs", "cut_outputs", "end"), ("--inputs-at", "cut_inputs", "start")):
        text = f"{verb} the model at these tensors"
        parser.add_argument(flag, dest=dest, type=_names, action="extend", default=[], metavar="T,...", help=text)
    parser.add_argument(
        "--input",
        dest="frames",
        type=_named_frame,
        action="append",
        default=[],
        metavar="NAME:uint8[:nhwc][:bgr][:mean=M,...][:std=S,...]",
        help="take camera frames for this input, and give the model (byte - mean) / std",
    )


def add_shape(parser: argparse.ArgumentParser) -> None:
    """--shape; read it with `shapes_of`."""
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="INPUT=1x3x224x224",
        help="fix an input's shape, or name its axes as in INPUT=batch,3,height,width; once for each input",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    """--target, --system, --cpu, --precision, --arch and --cc; read them with `target_of`."""
    parser.add_argument("--target", default="host", metavar="T", help="one of `opkiln targets` (default: host)")
    add_system(parser)
    parser.add_argument("--cpu", metavar="CORE", help="the core to order instructions for, such as cortex-a55")
    add_precision(parser)
    add_architectures(parser)
    add_compiler(parser)


def add_system(parser: argparse.ArgumentParser) -> None:
    text = "linux, android, macos, ios or windows (default: the C compiler's)"
    parser.add_argument("--system", metavar="S", help=text)


def add_precision(parser: argparse.ArgumentParser) -> None:
    text = "allow narrower float products where the target has them (default: f32)"
    parser.add_argument("--precision", default="f32", metavar="f32|tf32|bf16|f16", help=text)


def add_architectures(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", metavar="A", help="for cuda, the GPU architectures (default: sm_80,sm_90)")


def add_compiler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cc", metavar="CC", help="the C compiler and its flags, such as 'clang --sysroot=DIR'")


def add_ram(parser: argparse.ArgumentParser) -> None:
    text = "on a microcontroller, fail if a call needs more RAM than this, such as 65536 or 64K"
    parser.add_argument("--ram", type=_byte_count, metavar="BYTES", help=text)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive_integer, default=1, metavar="N", help="threads to use (default: 1)")


def add_device(parser: argparse.ArgumentParser) -> None:
    """--ssh, --tracker and --key; read them with `device_of`."""
    parser.add_argument("--ssh", metavar="HOST", help="run on this device, which needs no Python")
    parser.add_argument("--tracker", metavar="HOST:PORT", help="run on the devices of this TVM RPC tracker")
    parser.add_argument("--key", metavar="KEY", help="which of the tracker's devices")


def add_tensor_files(parser: argparse.ArgumentParser, flag: str, purpose: str, required: bool = False) -> None:
    text = f"{purpose}: a .npz by tensor name, or a .npy or raw .bin file for each tensor"
    parser.add_argument(
        flag, nargs="+", action="extend", default=[], required=required, metavar="[NAME=]FILE", help=text
    )


def add_tuning(parser: argparse.ArgumentParser) -> None:
    """--tuning; read it with `tuning_of`."""
    parser.add_argument("--tuning", type=Path, metavar="FILE", help="take the knobs that `opkiln tune` chose")


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page that shows where the time goes")


def add_json(parser: argparse.ArgumentParser) -> None:
    """--json; answer it with `print_json`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), indent=2))


def _plain(value: Any) -> Any:
    """Records become objects. JSON has no infinity or NaN, so those become null."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = value.item() if hasattr(value, "item") else value  # numpy's scalars
    return None if isinstance(value, float) and not math.isfinite(value) else value


def target_of(options: argparse.Namespace) -> "Target":
    from opkiln.targets.table import resolve_target

    return resolve_target(options.target, options.cpu, options.arch, options.precision, options.system)


def tuning_of(options: argparse.Namespace) -> "Tuning | None":
    from opkiln.targets.table import target_name
    from opkiln.tuning_file.choices import Tuning

    if options.tuning is None:
        return None
    runs_here = target_name(options.target) == "host" and not ("ssh" in options and device_of(options))
    return Tuning(options.tuning, target_of(options), runs_here, warning)


def check_writable(inputs: Sequence[Path | None], outputs: Sequence[Path | None], mark: str | None = None) -> None:
    """Say before a long run what would stop it from writing these files, or what they would destroy.

    `mark` tells opkiln's own files of their kind from others. Tensor files can carry none.
    """
    from opkiln.codegen.ownership import check_replaceable
    from opkiln.runtime.folders import check_destination

    check_distinct(inputs, outputs)
    for path in filter(None, outputs):
        check_destination(path.parent)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InvalidArgument(
                f"cannot write {path}: it is a folder or a device, or is read-only; name another file"
            )
        if mark:
            check_replaceable(path, mark)


def check_distinct(inputs: Sequence[Path | None], outputs: Sequence[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InvalidArgument(f"{path} is named twice, and would be written over; name another file")
        taken.add(path.resolve())


def device_of(options: argparse.Namespace) -> dict[str, str]:
    """Keywords for `load` and `open_runner`. There are none for this machine."""
    return {name: value for name in ("ssh", "tracker", "key") if (value := getattr(options, name)) is not None}


def request_of(options: argparse.Namespace) -> "SizeRequest":
    from opkiln.codegen.importers.cuts import Cut
    from opkiln.codegen.importers.frames import Frame
    from opkiln.codegen.importers.request import SizeRequest

    cut = Cut(tuple(options.cut_inputs), tuple(options.cut_outputs))
    frames = _by_name([(name, Frame.parsed(text)) for name, text in options.frames], "--input", "descriptions")
    shapes, dims = shapes_of(options), _by_name(options.dim, "--dim", "bounds")
    return SizeRequest(shapes, dims, options.data_limit, _by_name(options.state, "--state", "outputs"), cut, frames)


def shapes_of(options: argparse.Namespace) -> dict[str, Any]:
    return _by_name(options.shape, "--shape", "shapes")


def _by_name(pairs: Sequence[tuple[str, Any]], flag: str, what: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise InvalidArgument(f"{flag} gives {name!r} two different {what}; keep one")
    return values


def functions_of(options: argparse.Namespace) -> "list[SourceFunction]":
    from opkiln.checking.functions import read_functions

    return read_functions(options.source, request_of(options), notice)


def number(kind: type, is_valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    """The `type` of a flag whose number must be what is `wanted`."""

    def parse(text: str) -> Any:
        with suppress(ValueError):
            if is_valid(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


positive_integer = number(int, lambda value: value >= 1, "a whole number of at least 1")


def _byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*) ?(?:([km])(?:i?b)?)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, such as 65536, 64K or 1M")
    return int(match[1]) << {None: 0, "k": 10, "m": 20}[match[2]]


def _named_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, _, sizes = text.rpartition("=")  # a tensor's name may hold "=" too
    if name and re.fullmatch(r"\s*(\d+\s*([xX,]\s*\d+\s*)*)?", sizes):
        return name, tuple(int(size) for size in re.findall(r"\d+", sizes))
    parts = [part.strip() for part in sizes.split(",")]
    if not name or not all(re.fullmatch(r"\d+|[A-Za-z_].*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form INPUT=1x3x224x224 or INPUT=batch,3,height,width")
    return name, tuple(int(part) if part.isdecimal() else part for part in parts)


def _named_bounds(text: str) -> tuple[str, tuple[int, int]]:
    if not (match := re.fullmatch(r"(.+)=\s*(\d+)\s*\.\.\s*(\d+)\s*", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=LEAST..MOST, such as batch=1..32")
    return match[1], (int(match[2]), int(match[3]))


def _names(text: str) -> list[str]:
    return text.split(",")


def _named_frame(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(.+):(uint8(:.*)?)", text, re.DOTALL | re.IGNORECASE)):  # a name may hold ":" too
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form NAME:uint8:nhwc:mean=127.5:std=127.5; tensor files go to --inputs"
        )
    return match[1], match[2]


def _tied_names(text: str) -> tuple[str, str]:
    name, _, output = text.partition("=")
    if not (name and output):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form INPUT=OUTPUT, such as past.*=present.*")
    return name, output
