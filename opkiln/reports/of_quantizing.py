"""The text that `opkiln quantize` prints."""

from collections.abc import Iterator

from opkiln.quantizing.entry import Quantized
from opkiln.reports.columns import in_columns, printable


def quantizing_lines(result: Quantized) -> Iterator[str]:
    """The totals come last, where they stay in sight after a long table."""
    rows = [
        [f"{layer.error:.2%}", "quantized" if layer.is_quantized else "float", layer.op, printable(layer.name)]
        for layer in result.layers
    ]
    yield from in_columns([["error", "kept as", "operator", "layer"], *rows], [0], indent="  ")
    yield f"quantized {sum(layer.is_quantized for layer in result.layers)} of {len(result.layers)} layers"
    if result.error is not None:
        samples = f"{result.samples} calibration sample{'s' * (result.samples > 1)}"
        yield f"the outputs are {result.error:.2%} from the float model's, on {samples}"
    if result.seconds and result.float_seconds:
        yield (
            f"one thread here takes {result.seconds * 1e6:,.1f} us, and {result.float_seconds * 1e6:,.1f} us "
            f"in float: {result.float_seconds / result.seconds:.2f}x the speed"
        )
