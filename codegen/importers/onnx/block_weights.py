"""ONNX Runtime's operators on weights of a few bits, with a scale for each block. The weights become float32."""

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported, check_folded_size
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.onnx import indexing, products
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import require, with_extent

_BITS = (2, 4, 8)


def _stored(x: Tensor) -> np.ndarray:
    if x.data is None:
        raise Unsupported(f"its input {x.name!r} is computed at run time", "export it as a constant")
    return x.data


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, with each byte's lowest bits first."""
    require(packed.dtype == np.uint8, f"its packed values are {packed.dtype}, not uint8")
    fields = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], -1)


def _real(levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, size: int, axis: int) -> np.ndarray:
    """For blocks of this size along the axis. The last may be short."""
    check_folded_size(4 * levels.size)
    values, blocks = levels.astype(np.float32), np.arange(levels.shape[axis]) // size
    values -= np.broadcast_to(zero_points, scales.shape).take(blocks, axis)
    values *= scales.take(blocks, axis)
    return values


def _block_size(layer: OnnxLayer, default: int = 0) -> int:
    size = layer.get("block_size", default)
    require(size > 0, f"its block_size is {size}")
    return size


def _matmul(layer: OnnxLayer) -> Tensor:
    layer.choice("weight_prepacked", (0,), 0)
    bits, size, depth, columns = layer.choice("bits", _BITS, 4), _block_size(layer), layer.get("K"), layer.get("N")
    packed, count = _stored(layer.input(1)), -(-depth // size)
    require(8 * packed.size == columns * count * size * bits, f"its weights {packed.shape} do not fit its K and N")
    scales, zero_points = _stored(layer.input(2)).reshape(columns, count), np.array(2 ** (bits - 1), np.float32)
    if given := layer.optional(3):
        rows = _stored(given).reshape(columns, -1)
        zero_points = rows if given.dtype.is_float else _unpacked(rows, bits)[:, :count]
    values = _real(_unpacked(packed.reshape(columns, -1), bits)[:, :depth], scales, zero_points, size, 1)
    weights = layer.graph.widened_weights(np.ascontiguousarray(values.T), layer.input(1).name)
    y = products.matmul(layer.on(layer.input(), weights))
    return layer.add(Add(), y, bias) if (bias := layer.optional(5)) else y


def _gather(layer: OnnxLayer) -> Tensor:
    """Bytes are packed. Tables of a 4-bit type arrive as int8, with one value in each element."""
    table, given, bits = layer.input(), layer.optional(3), layer.choice("bits", _BITS, 4)
    axis, size = checked_axis(layer.get("quantize_axis", 1), table.rank), _block_size(layer, 128)
    levels, scales = _stored(table), _stored(layer.input(2))
    zero_points = _stored(given) if given else np.zeros((), np.float32)
    if table.dtype == "uint8":
        require(axis == table.rank - 1, "its bytes are packed along the last axis, which is not its quantize_axis")
        levels = _unpacked(levels, bits)
        zero_points = _unpacked(zero_points, bits)[..., : scales.shape[-1]] if given else zero_points + 2 ** (bits - 1)
    wanted = with_extent(levels.shape, axis, -(-levels.shape[axis] // size))
    require(scales.shape == wanted, f"its scales have the shape {scales.shape}, not {wanted}")
    values = _real(levels, scales, zero_points, size, axis)
    inner = layer.on(layer.graph.widened_weights(values, table.name), layer.input(1), axis=layer.get("gather_axis", 0))
    return inner.translated(indexing.TRANSLATORS["Gather"])[0]


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.GatherBlockQuantized": _gather,
    "com.microsoft.MatMulNBits": _matmul,
}
