"""One TFLite operator as its translator sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tflite import ActivationFunctionType as Activation

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import AfterBlocker, Unsupported, constant_value
from opkiln.codegen.importers.layer import Layer, checked_axis
from opkiln.codegen.importers.tflite.records import FileModel, FileTensor
from opkiln.codegen.importers.tflite.variables import Variables
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.quantized import Dequantize, Quantize, Requantize
from opkiln.schedules.sizes import Shape

_CLAMPS = {Activation.RELU: Clamp(0), Activation.RELU_N1_TO_1: Clamp(-1, 1), Activation.RELU6: Clamp(0, 6)}

_IDLE_OPTIONS = {
    # These repeat what the tensors' shapes, types and number say.
    *("DepthMultiplier", "InDataType", "OutDataType", "OutType", "OutputType", "Num", "NumSplits", "ValuesCount"),
    "IdxOutType",
    # These choose among LiteRT's approximations of the same real result.
    *("AsymmetricQuantizeInputs", "PotScaleInt16", "QuantizedBiasType"),
}


@dataclass(frozen=True)
class Subgraph:
    model: FileModel
    run: Callable[..., list[Tensor]]  # translates it for these inputs


@dataclass(frozen=True)
class TfliteLayer(Layer):
    """Its attributes are the operator's options. A translator is given the inputs after the layer."""

    kind: str
    outputs: Sequence[Tensor]  # as the file declares them; their shapes may be stale
    custom_options: bytes
    follows_blocker: bool  # some input stands in for the result of a node that could not be translated
    stored_inputs: Sequence[FileTensor | None]
    intermediates: Sequence[FileTensor]
    bodies: Mapping[str, Subgraph]
    variables: Variables

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def get(self, name: str, default: Any = 0) -> Any:
        """An operator without an options table has them all at their defaults."""
        return super().get(name, default)

    def check_options(self) -> None:
        """After the translation, which must have read every option that is set and could change the result."""
        for name, value in self.attributes.items():
            if value and name not in self.consulted and name not in _IDLE_OPTIONS:
                raise Unsupported(f"its option {name} is not supported", "convert the model without that option")

    def value(self, tensor: Tensor, role: str) -> np.ndarray:
        if tensor.data is None and self.follows_blocker:
            raise AfterBlocker
        return constant_value(tensor, role)

    def integers(self, tensor: Tensor, role: str) -> tuple[int, ...]:
        require(tensor.dtype in ("int32", "int64"), f"its {role} is {tensor.dtype}, not an integer")
        return tuple(self.value(tensor, role).ravel().tolist())

    def sizes(self, tensor: Tensor, role: str) -> Shape:
        """As `integers`, where they may be open."""
        if tensor.data is not None or self.follows_blocker or tensor.dtype not in ("int32", "int64"):
            return self.integers(tensor, role)
        return tuple(self.graph.sizes_in(tensor, role))

    def integer(self, tensor: Tensor, role: str) -> int:
        require(tensor.size == 1, f"its {role} has {tensor.size} values, not one")
        return self.integers(tensor, role)[0]

    def axis(self, tensor: Tensor, x: Tensor) -> int:
        return checked_axis(self.integer(tensor, "axis"), x.rank)

    def result(self, op: Op, *inputs: Tensor) -> Tensor:
        """The output, computed at its own scale and zero point."""
        y, inferred = self.output, op.infer(*inputs)
        fits = (inferred.quant and y.quant) or (inferred.dtype == y.dtype and not (inferred.quant or y.quant))
        require(fits, f"its output {y.name!r} should be {'quantized' if inferred.quant else inferred.dtype}")
        return self.graph.add(op, *inputs, like=y)

    def activated(self, x: Tensor) -> Tensor:
        activation = self.get("FusedActivationFunction")
        if activation == Activation.NONE:
            return x
        if activation not in _CLAMPS:
            raise Unsupported("its fused activation is not ReLU, ReLU6 or ReLU1", "make it a layer of its own")
        return self.graph.add(_CLAMPS[activation], x, like=x)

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
        return self.graph.labelled(x, y.quant) if y.quant else x


def require_image(*tensors: Tensor) -> None:
    for x in tensors:
        require(x.rank == 4, f"{x.name!r} has the shape {list(x.shape)}, where four dimensions are needed")
