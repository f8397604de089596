"""What lowering does for narrow weights: products in bytes, and tables that are decoded as their rows are picked."""

import math
from collections.abc import Iterator

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.rationing import Form
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import Op, Type
from opkiln.codegen.ops.bits import Bitwise, Shift
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.movement import Gather, Reshape
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray, Scaling, narrowest
from opkiln.schedules.sizes import typical
from opkiln.targets.machines import Cpu

_LARGEST_WIDENED_BYTES = 32 << 10
_WITHOUT_DECODING = 0.94  # of such a layer's time


class BlockMatMul(Op):
    """(levels, a matrix of narrow weights, steps, offsets), the last two as `problems.BlockProduct` has them."""

    def infer(self, levels: Tensor, w: Tensor, steps: Tensor, offsets: Tensor) -> Type:
        return Type((*levels.shape[:-1], w.shape[1]), "float32")

    def reference(self, node: Node, levels: np.ndarray, w: np.ndarray, steps: np.ndarray, _: np.ndarray) -> np.ndarray:
        blocks = levels.reshape(len(steps), -1) * steps.astype(np.float64)
        return blocks.reshape(levels.shape) @ w


def multiply_blocks(graph: Graph, machine: Cpu) -> Graph:
    """Where the model rounds a product's input in the blocks of its weights, the levels are multiplied as they are."""
    dot, rounded = instructions_of(machine).block_dot, dict[tuple[Tensor, int], list[Tensor]]()

    def operands(new: Rewrite, op: RoundInBlocks, x: Tensor, middle: int) -> list[Tensor]:
        levels, steps = op.levels_and_steps(new, x)
        offsets = new.add(Mul(), new.add(Reduce("sum", (1,)), levels), constant(-middle, "int32"))
        return [new.add(Reshape(x.shape), levels), steps, offsets]

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        rounding = new.producer(node.inputs[0]) if isinstance(node.op, MatMul) else None
        if not (dot and rounding and isinstance(op := rounding.op, RoundInBlocks)):
            return None
        x, w, *bias = node.inputs
        if not (isinstance(w.data, EncodedArray) and w.rank == 2):
            return None
        encoding = w.data.reshape(1, *w.shape).encoding(w.shape[0])
        if not encoding or encoding.block != op.size or op.size % 16 or encoding.bits > dot.most_bits:
            return None
        if (key := (x, encoding.middle)) not in rounded:
            rounded[key] = operands(new, op, rounding.inputs[0], encoding.middle)
        levels, *factors = rounded[key]
        y = new.add(BlockMatMul(), levels, w, *factors, name="" if bias else node.output.name)
        return new.add(Add(), y, *bias, like=node.output) if bias else y

    return graph.rewritten(rule)


def widened_forms(node: Node) -> Iterator[Form]:
    """A small convolution's weights stay in a cache whatever their type, so decoding them is all loss."""
    w = node.inputs[1]
    if isinstance(node.op, Conv) and isinstance(w.data, EncodedArray) and w.nbytes <= _LARGEST_WIDENED_BYTES:

        def rewrite(graph: Rewrite, node: Node) -> Tensor:
            return graph.add(node.op, node.inputs[0], constant(np.asarray(w.data), name=w.name), like=node.output)

        yield Form(_WITHOUT_DECODING * typical(node.op.multiply_adds(node)), w.data.stored_bytes, w.nbytes, rewrite)


def decode_picked_rows(graph: Graph) -> Graph:
    """A table stays narrow, and only the rows that a gather picks become float32."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if node.op != Gather(0) or not isinstance((table := node.inputs[0]).data, EncodedArray):
            return None
        rows, indices = table.data.reshape(table.shape[0], -1), node.inputs[1]
        if not isinstance(rows, EncodedArray):
            return None
        if not rows.scaling:
            halves = new.add(node.op, constant(table.data.stored(), name=table.name), indices)
            return new.add(Cast("float32"), halves, like=node.output)
        if (scaling := _by_rows(rows.scaling, *rows.shape)) is None:
            return None
        picked = _real_rows(new, rows, scaling, new.add(Reshape((indices.size,)), indices))
        return new.add(Reshape(node.output.shape), picked, like=node.output)

    return graph.rewritten(rule)


def _by_rows(scaling: Scaling, rows: int, length: int) -> Scaling | None:
    """With whole blocks, which each row has to itself or all rows share. None if that leaves little to save."""
    height, size = rows if scaling.box[0] >= rows else 1, math.gcd(scaling.box[1], length)
    if height * size < 8:
        return None
    picks = np.ix_(np.arange(0, rows, height) // scaling.box[0], np.arange(0, length, size) // scaling.box[1])
    return Scaling(scaling.scales[picks], scaling.zero_points[picks], (height, size))


def _real_rows(graph: Graph, table: EncodedArray, scaling: Scaling, indices: Tensor) -> Tensor:
    """As [indices, blocks, size]. A byte holds a level of each of a row's halves, or quarters."""
    (rows, length), size = table.shape, scaling.box[1]
    bits = table.bits if length * table.bits % 8 == 0 else 8
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    packed = np.bitwise_or.reduce(table.stored().reshape(rows, len(shifts), -1) << shifts, 1, keepdims=True)
    levels = graph.add(Gather(0), constant(packed), indices)
    if bits < 8:
        moved = graph.add(Shift(left=False), levels, constant(shifts))
        levels = graph.add(Bitwise("and_"), moved, constant(2**bits - 1, "uint8"))

    def of_blocks(values: np.ndarray, dtype: DType) -> Tensor:
        if len(values) == 1 or (values == values[:1]).all():
            return constant(values[0, :, None])
        narrow = constant(values[..., None], narrowest(values, dtype))
        return graph.add(Cast("float32"), graph.add(Gather(0), narrow, indices))

    zero_points, scales = of_blocks(scaling.zero_points, DType.uint8), of_blocks(scaling.scales, DType.float16)
    real = graph.add(Cast("float32"), graph.add(Reshape((indices.size, length // size, size)), levels))
    return graph.add(Mul(), graph.add(Sub(), real, zero_points), scales)
