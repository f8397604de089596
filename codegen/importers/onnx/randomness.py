"""ONNX's random operators. Each node has its own stream of numbers, and the caller's seed decides them all."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Clamp, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Log, Log1p, Neg
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.positions import Positions
from opkiln.codegen.ops.randomness import Fraction, Gaussian, RandomBits
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, dense_strides


def _bits(layer: OnnxLayer, shape: Shape) -> Tensor:
    """A node's own seed moves its stream."""
    seed, number = layer.graph.new_stream()
    moved = 0 if (own := layer.get("seed")) is None else zlib.crc32(np.array(own, "<f4").tobytes())
    stream = constant(np.array((number + moved) % 2**32, np.uint32).view(np.int32))
    for counter in layer.graph.passes:  # each pass of a loop has a seed of its own
        seed = layer.cast(layer.add(RandomBits(), layer.tensor(counter, DType.int32), stream, seed), "int64")
    return layer.add(RandomBits(), layer.add(Positions(shape, dense_strides(shape)), seed), stream, seed)


def _dtype(layer: OnnxLayer) -> DType:
    return dtype_for(layer.get("dtype")) if layer.get("dtype") else layer.input().dtype


def _uniform(layer: OnnxLayer, bits: Tensor, dtype: DType) -> Tensor:
    low, high = layer.get("low"), layer.get("high")
    values = layer.affine(layer.add(Fraction(), bits), high - low, low)
    # Rounding may reach the upper end, which is not to be drawn.
    below = np.nextafter(*np.array([high, low], dtype if dtype.bits < 32 else "float32"))
    return layer.add(Clamp(high=float(below)), values) if low < high else values


def _normal(layer: OnnxLayer, bits: Tensor, dtype: DType) -> Tensor:
    standard = layer.add(Gaussian(), layer.add(Fraction(0), bits), layer.add(Fraction(1), bits))
    return layer.affine(standard, layer.get("scale"), layer.get("mean"))


def _drawn(distribution: Callable[[OnnxLayer, Tensor, DType], Tensor], layer: OnnxLayer) -> Tensor:
    shape, dtype = layer.input().shape if layer.operands else tuple(layer.get("shape")), _dtype(layer)
    require(dtype.is_float, f"it cannot draw {dtype} numbers")
    return layer.cast(distribution(layer, _bits(layer, shape), dtype), dtype)


def _bernoulli(layer: OnnxLayer) -> Tensor:
    chances = layer.input()
    drawn = layer.cast(layer.add(Fraction(), _bits(layer, chances.shape)), chances.dtype)
    return layer.cast(layer.add(Compare("lt"), drawn, chances), _dtype(layer))


def _multinomial(layer: OnnxLayer) -> Tensor:
    """The largest of the logits with Gumbel's noise on each, which needs no sum of their exponentials."""
    logits = layer.cast(layer.input(), "float32")
    rows, classes = logits.shape
    drawn = layer.add(Fraction(), _bits(layer, (rows, layer.get("sample_size"), classes)))
    waits = layer.add(Neg(), layer.add(Log1p(), layer.add(Neg(), layer.add(Clamp(2**-25), drawn))))
    noisy = layer.add(Sub(), layer.with_axis(logits, 1), layer.add(Log(), waits))
    return layer.cast(layer.without_axes(layer.add(ArgExtreme("max", 2), noisy), [2]), _dtype(layer))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike"], partial(_drawn, _normal)),
    **dict.fromkeys(["RandomUniform", "RandomUniformLike"], partial(_drawn, _uniform)),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
