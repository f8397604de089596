"""Quantize a float ONNX model to standard int8 QDQ, or only its weights, and report the error and the speed."""

import argparse
import math
from pathlib import Path

from opkiln.cli import options as flags
from opkiln.cli.progress import notice

_share = flags.number(float, lambda value: 0 < value < math.inf, "a share above 0, such as 0.05")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a float .onnx model")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    parser.add_argument(
        "--calibration",
        type=Path,
        nargs="+",
        action="extend",
        metavar="DATA",
        help="real inputs: .npz files by tensor name, pictures, or folders of either",
    )
    parser.add_argument("--weight-only", choices=["int8", "int4"], help="quantize the weights alone, with no data")
    parser.add_argument(
        "--max-error", type=_share, metavar="E", help="keep the worst layers in float until the outputs are this near"
    )
    flags.add_shape(parser)
    parser.add_argument("--mean", type=_numbers, metavar="R,G,B", help="taken off pixels of 0 to 255 (default: 0)")
    parser.add_argument("--std", type=_numbers, metavar="R,G,B", help="what they are then divided by (default: 255)")
    parser.add_argument("--no-timing", action="store_true", help="do not build both models to compare their speed")


def run(options: argparse.Namespace) -> int:
    from opkiln.quantizing.entry import quantize
    from opkiln.reports.of_quantizing import quantizing_lines

    flags.check_distinct([options.model], [options.output])
    result = quantize(
        options.model,
        options.calibration,
        options.output,
        weight_only=options.weight_only,
        max_error=options.max_error,
        shapes=flags.shapes_of(options),
        mean=options.mean,
        std=options.std,
        timing=not options.no_timing,
        notice=notice,
    )
    print(*quantizing_lines(result), f"wrote {options.output}: {options.output.stat().st_size:,} bytes", sep="\n")
    return 0


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number, or three with commas between") from None
