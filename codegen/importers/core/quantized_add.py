"""TensorFlow's QuantizedAdd: uint8 + uint8 to int32, with the operands' real ranges as run-time inputs.

A set-up gives the codes of the bytes 0 and 1, and every other byte lies on the line through them. An operand of one
element is converted directly instead, which can round differently; if both are, only x is.
"""

from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.core.base import Arrays
from opkiln.codegen.importers.core.broadcast import GENERAL_SHAPES, MATRIX, Addition
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Reshape, Slice
from opkiln.codegen.ops.ranges import END_NAMES, RangeCodes, RangeEnd, RangeLine, checked_ends
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, is_open


def _line(graph: Graph, side: str, q: Tensor, ends: tuple[Tensor, ...], sizes: Shape) -> tuple[Tensor, Tensor]:
    """The two terms whose sum is the code of each byte of q: the one that grows with it, and the code of 0."""
    if is_open(*sizes) and (is_open(q.size) or q.size == 1):
        codes = graph.add(RangeLine(side, elements=sizes), q, *ends)
    elif q.size == 1 and (side == "x" or sizes[0] != 1):
        return graph.add(RangeCodes(side, 1), q, *ends), constant(0, "int32")
    else:
        codes = graph.add(RangeCodes(side, 2), constant([0, 1], "uint8"), *ends)
    zero, one = (graph.add(Reshape(()), graph.add(Slice(0, byte, 1), codes)) for byte in range(2))
    return graph.add(Mul(), graph.add(Cast("int32"), q), graph.add(Sub(), one, zero)), zero


@dataclass(frozen=True, kw_only=True)
class QuantizedAdd(Addition):
    op = "quantized_add"
    dtypes = (DType.uint8,)

    dtype: DType = DType.uint8
    y_shape: Shape | None = None  # `shape` is x's, and by default y's too

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        return self.shape, self.shape if self.y_shape is None else self.y_shape

    @property
    def operands(self) -> list[Tensor]:
        operands = (Tensor(side, shape, DType.uint8) for side, shape in zip("xy", self.shapes, strict=True))
        return [*operands, *(Tensor(name, (), DType.float32) for name in END_NAMES)]

    @property
    def results(self) -> list[Tensor]:
        return [
            Tensor("z", self.result_shape, DType.int32),
            Tensor("min_z", (), DType.float32),
            Tensor("max_z", (), DType.float32),
        ]

    def sample_inputs(self, rng: np.random.Generator) -> Arrays:
        lows = rng.uniform(-10, 1, 2)
        ends = np.stack([lows, lows + rng.uniform(1, 20, 2)], 1).ravel()
        return super().sample_inputs(rng) | {n: np.array(e, np.float32) for n, e in zip(END_NAMES, ends, strict=True)}

    def add_nodes(self, graph: Graph, x: Tensor, y: Tensor, *ends: Tensor) -> list[Tensor]:
        for name, end in zip(END_NAMES, ends, strict=True):
            require(end.data is not None or end in graph.inputs, f"{name} must be a number, a constant or an input")
        if all(end.data is not None for end in ends):
            checked_ends(*(end.data for end in ends))
        lines = (_line(graph, side, q, ends, (x.size, y.size)) for side, q in zip("xy", (x, y), strict=True))
        z = graph.add(Add(), *(graph.add(Add(), *terms) for terms in zip(*lines, strict=True)))
        return [z, graph.add(RangeEnd(-1), *ends), graph.add(RangeEnd(1), *ends)]

    def general_graphs(self) -> list[Graph]:
        graphs = [QuantizedAdd(shape=x, y_shape=y).graph() for x, y in GENERAL_SHAPES]
        return [replace(graph, calling=replace(graph.calling, dims=tuple(map(str, MATRIX)))) for graph in graphs]
