"""ONNX Runtime's matrix products that also transpose, scale or quantize their operands."""

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx import products, quantized, recurrent
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Mul
from opkiln.codegen.ops.base import require


def _arranged(layer: OnnxLayer, x: Tensor, side: str) -> Tensor:
    if layer.get(f"transBatch{side}"):
        require(x.rank > 2, f"{x.shape} has no batch axes to transpose")
        x = layer.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
    return layer.flipped(x, f"trans{side}")


def _fused_matmul(layer: OnnxLayer) -> Tensor:
    y = products.matmul(layer.on(_arranged(layer, layer.input(0), "A"), _arranged(layer, layer.input(1), "B")))
    return y if (alpha := layer.get("alpha", 1)) == 1 else layer.add(Mul(), y, alpha)


def _integers_to_float(layer: OnnxLayer) -> Tensor:
    scales, zero_points = (layer.input(2), layer.input(3)), (layer.optional(4), layer.optional(5))
    if any(x.rank > 1 and x.shape[-2] != 1 for x in scales) or (zero_points[0] and zero_points[0].size != 1):
        raise Unsupported("it has a scale or zero point for each row", "quantize by tensor or by column")
    (sums,) = layer.on(layer.input(0), layer.input(1), *zero_points).translated(quantized.TRANSLATORS["MatMulInteger"])
    factor = layer.add(Mul(), *(layer.reshape(x, ()) if x.size == 1 else x for x in scales))
    return layer.affine(layer.cast(sums, "float32"), factor, layer.optional(6))


def _by_own_range(layer: OnnxLayer, x: Tensor) -> list[Tensor]:
    """Bytes, with their scale and zero point."""
    return list(layer.on(x).translated(quantized.TRANSLATORS["DynamicQuantizeLinear"]))


def _dynamic_matmul(layer: OnnxLayer) -> Tensor:
    q, scale, zero_point = _by_own_range(layer, layer.input(0))
    operands = q, layer.input(1), scale, layer.input(2), zero_point, layer.optional(3), layer.optional(4)
    return _integers_to_float(layer.on(*operands))


def _real(layer: OnnxLayer, *operands: Tensor) -> Tensor:
    return layer.on(*operands).translated(quantized.TRANSLATORS["DequantizeLinear"])[0]


def _dynamic_lstm(layer: OnnxLayer) -> list[Tensor]:
    """In floats, on the values that the bytes stand for.

    Its lengths stay unread, and so are refused: nothing defines what a finished sequence adds to the range of a step.
    """

    def rounded(x: Tensor) -> Tensor:
        return _real(layer, *_by_own_range(layer, x))

    def weights(index: int, first: int) -> Tensor:
        q = layer.input(index)
        scale, zero_point = (layer.reshape(layer.input(i), (q.shape[0], 1, -1)) for i in (first, first + 1))
        return layer.transpose(_real(layer, q, scale, zero_point), (0, 2, 1))

    operands = rounded(layer.input()), weights(1, 8), weights(2, 10), layer.optional(3), None
    inner = layer.on(*operands, *map(layer.optional, (5, 6, 7)), direction=layer.get("direction", "forward"))
    return recurrent.lstm_reading(rounded, inner)


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.DynamicQuantizeLSTM": _dynamic_lstm,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.MatMulIntegerToFloat": _integers_to_float,
}
