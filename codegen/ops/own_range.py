"""Dynamic quantization: finding a tensor's range, and quantizing by a scale and zero point that only a call knows."""

import math
from abc import abstractmethod

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.base import Elementwise, Op, Type, require
from opkiln.codegen.ops.bits import BitCast, Bitwise
from opkiln.codegen.ops.custom.indices import Line
from opkiln.codegen.ops.custom.primitives import Contract
from opkiln.codegen.ops.logic import Maximum
from opkiln.codegen.ops.movement import Reshape, Transpose
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.quantized import clamped, narrowed, round_to_int
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import typical

_LONG_ROW = 256  # elements, beside which folding a row's lanes costs little
BEYOND_BYTES = 256.0  # steps from any zero point


class Reach(Op):
    """How far float32 values reach above 0 and below it, as two numbers of at least 0. A NaN is on its sign's side."""

    is_exact = True

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32", f"cannot find the range of {x.dtype}")
        return Type((2,), x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.array([np.abs(x[np.signbit(x) == below]).max(initial=0) for below in (False, True)])

    def expand(self, graph: Graph, node: Node) -> Tensor:
        """Positive floats are ordered as their bits are, and an integer maximum needs no test for NaN.

        One kernel takes both ends of each row while it is in the first cache, and threads share out the rows.
        """
        (x,) = node.inputs
        while isinstance(graph, Rewrite) and (moved := graph.producer(x, Transpose)):
            (x,) = moved.inputs
        outer = max((axis for axis in range(x.rank) if typical(math.prod(x.shape[axis:])) >= _LONG_ROW), default=0)

        def along(axis: int) -> Line:
            return Line(0, tuple(int(each == axis) for each in range(x.rank + 1)))

        reads = tuple(along(axis + (axis >= outer)) for axis in range(x.rank)), (along(outer),)
        steps = (BitCast("int32"), (0,)), (Bitwise("xor"), (2, 1))
        rows = Contract("max", (*x.shape[:outer], 2), x.shape[outer:], reads, steps, DType.int32)
        bits = graph.add(rows, x, constant([0, -(2**31)], "int32"))
        if outer:
            bits = graph.add(Reduce("max", tuple(range(outer))), bits)
        ends = graph.add(BitCast("float32"), graph.add(Maximum(), bits, constant(0, "int32")))
        return graph.add(Reshape((2,)), ends, like=node.output)


class ByteQuantizer(Elementwise):
    """(x, scale, int16 zero point) -> bytes, by a true division. A quotient that is NaN gives the zero point."""

    dtype: str
    jumps = rounds_to_nearest = True

    def reference(self, node: Node, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(np.nan_to_num(x / scale)).astype(np.float64) + zero_point, *DType(self.dtype).limits)

    @abstractmethod
    def quotient(self, x: Expr, scale: Expr, names: Names) -> Expr:
        """Clamped to `BEYOND_BYTES`."""

    def expression(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        quotient = (names := Names()).add(self.quotient(x, scale, names))
        steps = round_to_int(tirx.Select(tirx.isnan(quotient), tirx.const(0, "float32"), quotient))
        limits = (tirx.const(limit, "int16") for limit in DType(self.dtype).limits)
        return names.around(clamped(names.add(narrowed(steps)) + zero_point, *limits).astype(self.dtype))


class QuantizeBy(ByteQuantizer, key="QuantizeBy(dtype)"):
    def quotient(self, x: Expr, scale: Expr, names: Names) -> Expr:
        return clamped(names.add(x / scale), *(tirx.const(end, "float32") for end in (-BEYOND_BYTES, BEYOND_BYTES)))
