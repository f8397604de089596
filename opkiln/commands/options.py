"""Flags that several commands share."""

import argparse
import re
from pathlib import Path

from opkiln.errors import InvalidArgument


def add_source(parser: argparse.ArgumentParser) -> None:
    """SOURCE and --shape; read the latter with `shapes_of`."""
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a .onnx or .tflite model, or a .toml operator list"
    )
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="INPUT=1x3x224x224",
        help="fix an input's shape; may be given once for each input",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    """--target, --cpu, --arch and --cc."""
    parser.add_argument("--target", default="host", metavar="T", help="one of `opkiln targets` (default: host)")
    parser.add_argument("--cpu", metavar="CORE", help="the core to order instructions for, such as cortex-a55")
    add_architectures(parser)
    add_compiler(parser)


def add_architectures(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", metavar="A", help="for cuda, the GPU architectures (default: sm_80,sm_90)")


def add_compiler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cc", metavar="CC", help="the C compiler and its flags, such as 'clang --sysroot=DIR'")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive_integer, default=1, metavar="N", help="threads to use (default: 1)")


def add_device(parser: argparse.ArgumentParser) -> None:
    """--ssh, --tracker and --key; read them with `device_of`."""
    parser.add_argument("--ssh", metavar="HOST", help="run on this device, which needs no Python")
    parser.add_argument("--tracker", metavar="HOST:PORT", help="run on the devices of this TVM RPC tracker")
    parser.add_argument("--key", metavar="KEY", help="which of the tracker's devices")


def device_of(options: argparse.Namespace) -> dict[str, str]:
    """Keywords for `load` and `open_runner`. There are none for this machine."""
    return {name: value for name in ("ssh", "tracker", "key") if (value := getattr(options, name)) is not None}


def shapes_of(options: argparse.Namespace) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in options.shape:
        if shapes.setdefault(name, shape) != shape:
            raise InvalidArgument(f"--shape gives {name!r} two different shapes; keep one")
    return shapes


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")  # a tensor's name may hold "=" too
    if not name or not re.fullmatch(r"\s*(\d+\s*([xX,]\s*\d+\s*)*)?", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form INPUT=1x3x224x224")
    return name, tuple(int(size) for size in re.findall(r"\d+", sizes))
