"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.onnx import indexing, products
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.movement import Pad
from opkiln.schedules.encodings import are_bare_levels, encoded_fields, encoded_levels, unpacked
from opkiln.schedules.sizes import ceil_div

_BITS = (2, 4, 8)
_IN_BYTES = 4  # the accuracy_level at which activations are rounded to int8


def _stored(x: Tensor) -> np.ndarray:
    if x.data is None:
        raise Unsupported(f"its input {x.name!r} is computed at run time", "export it as a constant")
    return x.data


def _packed(x: Tensor) -> np.ndarray:
    require(x.dtype == "uint8", f"its packed values are {x.dtype}, not uint8")
    return _stored(x)


def _block_size(layer: OnnxLayer, default: int = 0) -> int:
    size = layer.get("block_size", default)
    require(size > 0, f"its block_size is {size}")
    return size


def _matmul(layer: OnnxLayer) -> Tensor:
    layer.choice("weight_prepacked", (0,), 0)
    bits, size, depth, columns = layer.choice("bits", _BITS, 4), _block_size(layer), layer.get("K"), layer.get("N")
    packed, count = _stored(layer.input(1)), ceil_div(depth, size)
    require(8 * packed.size == columns * count * size * bits, f"its weights {packed.shape} do not fit its K and N")
    scales, zero_points = _stored(layer.input(2)).reshape(columns, count), np.array(2 ** (bits - 1))
    if given := layer.optional(3):
        rows = (_stored(given) if given.dtype.is_float else _packed(given)).reshape(columns, -1)
        zero_points = rows if given.dtype.is_float else unpacked(rows, bits)[:, :count]
    values = encoded_fields(_packed(layer.input(1)).reshape(columns, -1), bits, scales, zero_points, size)
    x, weights = layer.input(), layer.graph.quantized_weights(values.transpose(), layer.input(1).name)
    require(x.rank, "its input is a scalar")
    layer.equate(x.shape[-1], depth, f"its input {x.shape} does not fit its K")
    x = layer.graph.restated(x, (*x.shape[:-1], depth))
    if spare := count * size - depth:  # the file holds whole blocks, and kernels take those
        x = layer.add(Pad((*[(0, 0)] * (x.rank - 1), (0, spare))), x)
    if layer.get("accuracy_level") == _IN_BYTES:
        x = layer.add(RoundInBlocks(size), x)
    y = products.matmul(layer.on(x, weights))
    return layer.add(Add(), y, bias) if (bias := layer.optional(5)) else y


def _gather(layer: OnnxLayer) -> Tensor:
    """Bytes are packed. Tables of a 4-bit type arrive with one value in each element."""
    table, given, bits = layer.input(), layer.optional(3), layer.choice("bits", _BITS, 4)
    axis, size = checked_axis(layer.get("quantize_axis", 1), table.rank), _block_size(layer, 128)
    is_packed, scales = table.dtype == "uint8", _stored(layer.input(2))
    require(table.dtype.is_byte or are_bare_levels(table.data), f"its table is {table.dtype}")
    shape = with_extent(table.shape, axis, table.shape[axis] * 8 // bits) if is_packed else table.shape
    wanted = with_extent(shape, axis, ceil_div(shape[axis], size))
    require(scales.shape == wanted, f"its scales have the shape {scales.shape}, not {wanted}")
    if is_packed:
        require(axis == table.rank - 1, "its bytes are packed along the last axis, which is not its quantize_axis")
        zero_points = unpacked(_packed(given), bits)[..., : wanted[-1]] if given else np.array(2 ** (bits - 1))
        values = encoded_fields(_stored(table), bits, scales, zero_points, size)
    else:
        box = with_extent((1,) * table.rank, axis, size)
        values = encoded_levels(_stored(table), scales, _stored(given) if given else np.array(0), box)
    weights = layer.graph.quantized_weights(values, table.name)
    inner = layer.on(weights, layer.input(1), axis=layer.get("gather_axis", 0))
    return inner.translated(indexing.TRANSLATORS["Gather"])[0]


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.GatherBlockQuantized": _gather,
    "com.microsoft.MatMulNBits": _matmul,
}
