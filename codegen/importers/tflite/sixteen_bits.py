"""TFLite's 16x8 quantization: int16 activations with the zero point 0, int8 weights and int64 biases.

Products run on the kernels for bytes, once for each byte of the activations. Sums are exact, and are rounded as those
of 8 bits are, so every target gives the same result.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.ops.arithmetic import Arithmetic, Clamp, HardSwish, Unary
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.bits import Shift
from opkiln.codegen.ops.functions import LeakyRelu, Round
from opkiln.codegen.ops.integer_forms import QuantizedSquaredDifference, QuantizedSum
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.movement import Broadcast, Gather
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool, Reduce
from opkiln.codegen.ops.products import Product
from opkiln.codegen.ops.quantized import Conversion
from opkiln.schedules.dtypes import DType

_EVERY_VALUE = np.arange(2**16, dtype=np.uint16).view(np.int16)  # a negative index counts from the end


def is_wide(x: Tensor | None) -> bool:
    return bool(x and x.quant and x.dtype == DType.int16)


class WideLayer(TfliteLayer):
    """One with a tensor of 16 bits. It computes in plain numbers what other layers leave to quantized operators."""

    def result(self, op: Op, *inputs: Tensor) -> Tensor:
        x, y = inputs[0], self.output
        if isinstance(op, Compare):
            return super().result(op, *inputs)
        require(y.quant and (x.quant or isinstance(op, Conversion)), "only some of its tensors are quantized")
        match op:
            case Conversion():
                return self.stored(self.real(x))
            case Product():
                return self._product(op, *inputs)
            case Arithmetic():
                return self._rounded(self._exact(x).then(op, self._exact(inputs[1])), 1 / y.affine.scale)
            case QuantizedSquaredDifference():
                difference = self._exact(x) - self._exact(inputs[1])
                return self._rounded(difference * difference, 1 / y.affine.scale)
            case Mean() | QuantizedSum():
                total = self._levels(x, "int64").then(Reduce("sum", op.axes)).cast("float32")
                count = math.prod(x.shape[axis] for axis in op.axes) if isinstance(op, Mean) else 1
                return self._rounded(total / count, x.affine.scale / y.affine.scale)
            case AveragePool():
                return self._average(Pool("sum", op.size, op.sliding), x)
            case Softmax():
                return self._softmax(op, x)
            case Unary() if not (op.is_exact or isinstance(op, HardSwish | LeakyRelu)):  # those need no table
                with np.errstate(all="ignore"):
                    table = self.stored(constant(op.function(_EVERY_VALUE * np.float64(x.affine.scale)), "float32"))
                return self.add(Gather(0), table, self._levels(x, "int32").tensor)
            case Clamp():
                return self.add(op, self.rescaled(x))
        return self.stored(self.add(op, *map(self.real, inputs)))

    def rescaled(self, x: Tensor) -> Tensor:
        return x if x.quant in (None, self.output.quant) else self.stored(self.real(x))

    def real(self, x: Tensor) -> Tensor:
        return (self._levels(x, "float32") * x.affine.arrays(x.rank)[0]).tensor if is_wide(x) else super().real(x)

    def stored(self, x: Tensor) -> Tensor:
        y = self.output
        return self._rounded(Term(self.graph, x) / y.affine.scale) if is_wide(y) else super().stored(x)

    def _levels(self, x: Tensor, dtype: str) -> Term:
        require(is_wide(x), f"{x.name!r} is not quantized to 16 bits, as the layer's other tensors are")
        return Term(self.graph, self.graph.labelled(x, None) if dtype == x.dtype else x).cast(dtype)

    def _exact(self, x: Tensor) -> Term:
        """float64 holds the product, so FMA changes nothing."""
        return self._levels(x, "float64") * x.affine.scale

    def _rounded(self, value: Term, multiplier: np.ndarray | np.floating | None = None) -> Tensor:
        require(is_wide(y := self.output), f"its output {y.name!r} should be quantized to 16 bits")
        steps = value.cast("float32") if multiplier is None else value.cast("float32") * multiplier
        return self.graph.labelled(steps.then(Round()).cast(y.dtype).tensor, y.quant)

    def _bytes(self, x: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Each with what it counts for."""
        if x.dtype.is_byte:
            yield x, 1
            return
        levels = self._levels(x, "int16")
        for part, unit in ((levels.then(Shift(left=False), 8).cast("int8"), 256), (levels.cast("uint8"), 1)):
            yield self.graph.labelled(part.tensor, Quant.of(1, 0)), unit

    def _product(self, op: Product, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        sums, terms = replace(x, name="", dtype=DType.int64, quant=None), []
        for (a, of_a), (b, of_b) in product(self._bytes(x), self._bytes(w)):
            terms.append(Term(self.graph, self.graph.add(op, a, b, like=sums)).cast("float64") * (of_a * of_b))
        total = sum(terms[1:], terms[0] + self.cast(bias, "float64") if bias else terms[0])
        return self._rounded(total, x.affine.scale * np.array(w.affine.scales, np.float32) / self.output.affine.scale)

    def _average(self, summing: Pool, x: Tensor) -> Tensor:
        require(math.prod(summing.size) <= 2**16, f"its window of {summing.size} is too large for 16 bits")
        ones = self.add(Broadcast((1, *x.shape[1:3], 1)), constant(1, "float32"))
        means = self._levels(x, "int16").then(summing).cast("float32") / self.add(summing, ones)
        return self._rounded(means, x.affine.scale / self.output.affine.scale)

    def _softmax(self, op: Softmax, x: Tensor) -> Tensor:
        levels = self._levels(x, "int32")
        table = np.rint(2.0**30 * np.exp(np.arange(2**16) * -np.float64(x.affine.scale) * op.beta))
        distances = levels.then(Reduce("max", (op.axis,))) - levels
        weights = Term(self.graph, constant(table, "int32")).then(Gather(0), distances)
        total = weights.cast("int64").then(Reduce("sum", (op.axis,))).cast("float32")
        return self._rounded(weights.cast("float32") / total, 1 / self.output.affine.scale)
