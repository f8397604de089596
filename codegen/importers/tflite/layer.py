"""One TFLite operator while it is translated, and the table of translators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tflite import ActivationFunctionType as Activation

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import AfterBlocker, Builder, Unsupported, constant_value
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.checks import CheckIndices
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.quantized import Dequantize, Lookup, Quantize, Requantize, every_byte

Translator = Callable[..., Tensor | Sequence[Tensor]]

# By operator name. A translator takes the layer, then the operator's inputs, and returns its output or outputs.
TRANSLATORS: dict[str, Translator] = {}

_CLAMPS = {Activation.RELU: Clamp(0), Activation.RELU_N1_TO_1: Clamp(-1, 1), Activation.RELU6: Clamp(0, 6)}


_IDLE_OPTIONS = {
    # These repeat what the tensors' shapes, types and number say.
    *("DepthMultiplier", "InDataType", "OutDataType", "OutType", "OutputType", "Num", "NumSplits", "ValuesCount"),
    # These choose among LiteRT's approximations of the same real result.
    *("AsymmetricQuantizeInputs", "PotScaleInt16", "QuantizedBiasType"),
}


def translates(*kinds: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(kinds, translator))
        return translator

    return register


@dataclass
class Layer:
    graph: Builder
    kind: str
    outputs: Sequence[Tensor]  # as the file declares them; their shapes may be stale
    options: Mapping[str, Any]
    custom_options: bytes
    follows_blocker: bool  # some input stands in for the result of a node that could not be translated
    _read: set[str] = field(default_factory=set)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def option(self, name: str, default: Any = 0) -> Any:
        """An operator without an options table has them all at their defaults."""
        self._read.add(name)
        return self.options.get(name, default)

    def check_options(self) -> None:
        """After the translation, which must have read every option that is set and could change the result."""
        for name, value in self.options.items():
            if value and name not in self._read and name not in _IDLE_OPTIONS:
                raise Unsupported(f"its option {name} is not supported", "convert the model without that option")

    def value(self, tensor: Tensor, role: str) -> np.ndarray:
        if tensor.data is None and self.follows_blocker:
            raise AfterBlocker
        return constant_value(tensor, role)

    def integers(self, tensor: Tensor, role: str) -> tuple[int, ...]:
        require(tensor.dtype in ("int32", "int64"), f"its {role} is {tensor.dtype}, not an integer")
        return tuple(self.value(tensor, role).ravel().tolist())

    def integer(self, tensor: Tensor, role: str) -> int:
        require(tensor.size == 1, f"its {role} has {tensor.size} values, not one")
        return self.integers(tensor, role)[0]

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        """A step on the way to the output."""
        return self.graph.add(op, *inputs)

    def result(self, op: Op, *inputs: Tensor) -> Tensor:
        """The output, computed at its own scale and zero point."""
        y, inferred = self.output, op.infer(*inputs)
        fits = (inferred.quant and y.quant) or (inferred.dtype == y.dtype and not (inferred.quant or y.quant))
        require(fits, f"its output {y.name!r} should be {'quantized' if inferred.quant else inferred.dtype}")
        return self.graph.add(op, *inputs, like=y)

    def activated(self, x: Tensor) -> Tensor:
        activation = self.option("FusedActivationFunction")
        if activation == Activation.NONE:
            return x
        if activation not in _CLAMPS:
            raise Unsupported("its fused activation is not ReLU, ReLU6 or ReLU1", "make it a layer of its own")
        return self.graph.add(_CLAMPS[activation], x, like=x)

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.add(Reshape(tuple(shape)), x)

    def checked(self, indices: Tensor, extent: int) -> Tensor:
        """TFLite counts no index from the end."""
        return self.add(CheckIndices(extent, from_end=False), indices)

    def without(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.reshaped(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])

    def rescaled(self, x: Tensor) -> Tensor:
        """`x` at the output's scale and zero point."""
        y = self.output
        if not (x.quant and y.quant) or (x.dtype, x.quant) == (y.dtype, y.quant):
            return x
        return self.graph.add(Requantize(), x, name=f"{x.name}/rescaled", like=y)

    def real(self, x: Tensor) -> Tensor:
        return self.add(Dequantize(), x) if x.quant else x

    def stored(self, x: Tensor) -> Tensor:
        """A float32 result in the output's type."""
        y = self.output
        return self.add(Quantize(y.dtype, y.quant), x) if y.quant else x

    def declared(self, x: Tensor, y: Tensor) -> Tensor:
        """`x` as the output `y`. Operators that only move elements copy the bytes, whatever the scales say."""
        require(x.dtype == y.dtype, f"its output {y.name!r} should be {x.dtype}, not {y.dtype}")
        if y.quant is None or x.quant == y.quant:
            return x
        if x.data is not None:
            return replace(x, quant=y.quant)
        return self.add(Lookup(), x, constant(every_byte(y.dtype), quant=y.quant))


def require_image(*tensors: Tensor) -> None:
    for x in tensors:
        require(x.rank == 4, f"{x.name!r} has the shape {list(x.shape)}, where four dimensions are needed")
