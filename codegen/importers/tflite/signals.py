"""TFLite's Fourier transform, and what takes its results apart.

A complex64 lies in a uint64, which no file may otherwise have. So every operator that moves elements takes it.
"""

from functools import partial

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.spectra import transformed
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.bits import BitCast, Bitwise, Shift
from opkiln.codegen.ops.functions import Sqrt
from opkiln.schedules.dtypes import DType

COMPLEX = DType.uint64


def _rfft2d(layer: TfliteLayer, x: Tensor, lengths: Tensor) -> Tensor:
    require(x.dtype == "float32" and x.rank >= 2, f"it cannot transform {x}")
    height, width = layer.integers(lengths, "lengths")
    y = transformed(layer, layer.with_axis(x, -1), x.rank - 1, width, one_sided=True)
    y = y if height == x.shape[-2] == 1 else transformed(layer, y, x.rank - 2, height)
    real, imaginary = (Term(layer.graph, y).then(BitCast("uint32")).cast(COMPLEX) for y in layer.unstack(y, x.rank))
    return imaginary.then(Shift(left=True), 32).then(Bitwise("or_"), real).tensor


def _part(shift: int, layer: TfliteLayer, x: Tensor) -> Tensor:
    require(x.dtype == COMPLEX, f"it takes complex64, not {x.dtype}")
    return Term(layer.graph, x).then(Shift(left=False), shift).cast("uint32").then(BitCast("float32")).tensor


def _magnitude(layer: TfliteLayer, x: Tensor) -> Tensor:
    """In float64, where no square overflows."""
    real, imaginary = (Term(layer.graph, _part(shift, layer, x)).cast("float64") for shift in (0, 32))
    return (real * real + imaginary * imaginary).then(Sqrt()).cast("float32").tensor


TRANSLATORS: dict[str, Translator] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": partial(_part, 32),
    "REAL": partial(_part, 0),
    "RFFT2D": _rfft2d,
}
