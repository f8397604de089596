"""ONNX's operators on bits."""

from functools import partial

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.bits import BitCast, Bitwise, Shift


def _binary(op: Op, layer: OnnxLayer) -> Tensor:
    return layer.add(op, *layer.inputs)


def _inverted(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    return layer.add(Bitwise("xor"), x, layer.cast(constant(-1, "int64"), x.dtype))


def _bit_cast(layer: OnnxLayer) -> Tensor:
    x, dtype = layer.input(), dtype_for(layer.get("to"))
    was_widened = x.dtype == "float32" and dtype.bits == 16
    x = layer.cast(x, "float16" if was_widened else x.dtype.stored)
    return layer.cast(x if x.dtype == dtype.stored else layer.add(BitCast(dtype.stored), x), dtype)


TRANSLATORS: dict[str, Translator] = {
    "BitCast": _bit_cast,
    "BitShift": lambda layer: _binary(Shift(layer.choice("direction", ("LEFT", "RIGHT")) == "LEFT"), layer),
    "BitwiseAnd": partial(_binary, Bitwise("and_")),
    "BitwiseNot": _inverted,
    "BitwiseOr": partial(_binary, Bitwise("or_")),
    "BitwiseXor": partial(_binary, Bitwise("xor")),
}
