"""ONNX's operators on bits."""

from functools import partial

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.bits import BitCast, Bitwise, Shift
from opkiln.schedules.dtypes import DType


def _binary(op: Op, layer: OnnxLayer) -> Tensor:
    return layer.add(op, *layer.inputs)


def _inverted(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    return layer.add(Bitwise("xor"), x, layer.cast(constant(-1, "int64"), x.dtype))


def _bit_cast(layer: OnnxLayer) -> Tensor:
    x, dtype = layer.input(), dtype_for(layer.get("to"))
    if x.dtype == "float32" and dtype.bits == 16:  # it has been widened
        if len(layer.graph.narrow_floats) != 1:
            raise Unsupported("its input may be float16 or bfloat16", "export the model with only one of them")
        x = layer.cast(x, *layer.graph.narrow_floats)
    x, bits = layer.cast(x, "uint8") if x.dtype == "bool" else x, DType.uint8 if dtype == "bool" else dtype
    return layer.cast(x if x.dtype == bits else layer.add(BitCast(bits), x), dtype)


TRANSLATORS: dict[str, Translator] = {
    "BitCast": _bit_cast,
    "BitShift": lambda layer: _binary(Shift(layer.choice("direction", ("LEFT", "RIGHT")) == "LEFT"), layer),
    "BitwiseAnd": partial(_binary, Bitwise("and_")),
    "BitwiseNot": _inverted,
    "BitwiseOr": partial(_binary, Bitwise("or_")),
    "BitwiseXor": partial(_binary, Bitwise("xor")),
}
