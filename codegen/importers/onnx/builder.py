"""The graph under construction, with what ONNX's way of stating quantization adds to it.

In ONNX a scale belongs to the node that uses a tensor, and here it belongs to the tensor. So integers keep the scale
that they were made with only while they are moved about, and are plain numbers for any arithmetic.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from opkiln.codegen.graph import Node, Quant, Tensor, constant
from opkiln.codegen.importers.common import GraphBuilder
from opkiln.codegen.importers.dimensions import Dimensions
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Op, View
from opkiln.codegen.ops.control import Control
from opkiln.codegen.ops.movement import Concat
from opkiln.codegen.ops.pooling import Pool
from opkiln.codegen.ops.quantized import Dequantize
from opkiln.codegen.ops.resampling import Resize
from opkiln.schedules.dtypes import DType


def _keeps_quantization(op: Op, inputs: tuple[Tensor, ...]) -> bool:
    if isinstance(op, Dequantize | Cast | Control):
        return True
    moves = len({x.quant for x in inputs}) == 1 if isinstance(op, Concat) else op.moves or isinstance(op, Pool | Resize)
    return moves and all(x.quant is None or x.quant.axis is None for x in inputs)


class OnnxBuilder(GraphBuilder):
    def __init__(self, model: str, dimensions: Dimensions) -> None:
        super().__init__(model, dimensions)
        self.integers: dict[Tensor, Tensor] = {}  # the quantized constant that a float32 constant was folded from
        self.seed: Tensor | None = None  # an input that only a model with random numbers has
        self.narrow_floats: set[DType] = set()  # the types that have been widened to float32
        self._streams = count()

    def new_stream(self) -> tuple[Tensor, int]:
        """The seed, and a number that no other random node has."""
        if self.seed is None:
            self.inputs.append(seed := Tensor(self.new_name("seed"), (), DType.int64))
            self.seed = seed
        return self.seed, next(self._streams)

    def add(self, op: Op, *inputs: Tensor, name: str = "", like: Tensor | None = None) -> Tensor:
        if not _keeps_quantization(op, inputs):
            inputs = tuple(self.labelled(x, None) for x in inputs)
        output = super().add(op, *inputs, name=name, like=like)
        if not output.size:
            return output
        if output.data is not None and isinstance(op, Dequantize):
            self.integers[output] = inputs[0]
        elif isinstance(op, View) and inputs[0] in self.integers:
            self._move_integers(op, self.integers[inputs[0]], output)
        return output

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        """A constant times a positive number, with the same integers behind it."""
        result = constant(np.asarray(x.data) * np.float32(factor), x.dtype, x.name)
        if q := self.integers.get(x):
            scales = tuple((np.array(q.affine.scales, np.float32) * np.float32(factor)).tolist())
            self.integers[result] = replace(q, quant=replace(q.affine, scales=scales))
        return result

    def _move_integers(self, op: View, q: Tensor, output: Tensor) -> None:
        """Follows weights through their rearrangement, for as long as their scales lie along one axis."""
        node, quant = Node(q.name, op, (q,), output), q.affine
        if quant.axis is not None:
            numbers = np.arange(len(quant.scales), dtype=np.int32).reshape(quant.arrays(q.rank)[0].shape)
            channels = op.reference(node, np.broadcast_to(numbers, q.shape))
            varying = [axis for axis in range(channels.ndim) if np.diff(channels, axis=axis).any()]
            if len(varying) != 1:
                return
            kept = np.moveaxis(channels, varying[0], -1)[(0,) * (channels.ndim - 1)]
            quant = Quant(tuple(quant.scales[i] for i in kept), tuple(quant.zero_points[i] for i in kept), varying[0])
        self.integers[output] = constant(op.reference(node, q.data).copy(), name=q.name, quant=quant)

    def named(self, first_node: int, results: Mapping[Tensor, str]) -> dict[Tensor, Tensor]:
        renamed = super().named(first_node, results)
        self.integers.update({new: self.integers[old] for old, new in renamed.items() if old in self.integers})
        return renamed
