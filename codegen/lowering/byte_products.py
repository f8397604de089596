"""Brings products of centered bytes and constant weights to a machine's byte dot instruction.

It multiplies the stored bytes, so the zero point z comes off the sums: (q - z) . w = q . w - z * sum(w). Weights that
fit int8 only once an offset c is taken off, as uint8 ones do, add c * sum(q).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import cast

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.forms import OtherSign, Stored
from opkiln.codegen.lowering.products import dot_input_types, fits_int8, padded, without_pads
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul
from opkiln.codegen.ops.base import Op, with_extent
from opkiln.codegen.ops.movement import Broadcast, Concat, Reshape, Transpose
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.quantized import Center, Uncenter
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import typical
from opkiln.targets.machines import Cpu, Gpu, Machine

_FEWEST_COLUMNS_TO_OFFSET = 32  # with fewer, summing each row costs as much as the bytes save
# Multiply-adds that take an H100 without tensor cores about as long as launching the sums of rows. It is an estimate.
_LEAST_GPU_WORK_TO_OFFSET = 2**25


def multiply_bytes(graph: Graph, machine: Machine) -> Graph:
    """Where memory is scarce, weights stay bytes even if that is slower."""
    return graph.rewritten(_ByteProducts(machine).rewrite)


class _ByteProducts:
    def __init__(self, machine: Machine) -> None:
        self.dtypes, self.always = dot_input_types(machine), isinstance(machine, Cpu) and machine.scarce_memory
        self._has_tensor_cores = isinstance(machine, Gpu) and machine.has_tensor_cores
        self._made: dict[tuple[Op, Tensor], Tensor] = {}

    def rewrite(self, graph: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(op := node.op, Conv | MatMul):
            return None
        (x, w), views = node.inputs, list[Op]()
        while view := graph.producer(x, Transpose | Reshape):
            (x,), views = view.inputs, [view.op, *views]
        center = graph.producer(x, Center)
        if not center or w.data is None or (isinstance(op, Conv) and op.is_depthwise(w)):
            return None
        q, zero_point = center.inputs
        if zero_point.size == 1:
            if zero_point.data is not None and (fits_int8(w.data) or not self._prefers_offsets(node)):
                return self._with_known_zero_point(graph, node, op, q, views, zero_point.data.item())
            zero_point = graph.add(Reshape(()), zero_point)
        elif views or isinstance(op, Conv) or zero_point.shape[-1] != 1:
            return None
        return self._with_any_zero_point(graph, node, op, q, views, zero_point)

    def _prefers_offsets(self, node: Node) -> bool:
        """To 16-bit weights, where the zero point is known."""
        op, w = cast(Conv | MatMul, node.op), node.inputs[1]
        work = typical(node.output.size * math.prod(w.shape[axis] for axis in op.summed_axes(w)))
        return self.always or (self._has_tensor_cores and work >= _LEAST_GPU_WORK_TO_OFFSET)

    def _type_for(self, q: Tensor) -> DType:
        return q.dtype if q.dtype in self.dtypes else self.dtypes[0]

    def _with_known_zero_point(
        self, graph: Rewrite, node: Node, op: Conv | MatMul, q: Tensor, views: Sequence[Op], zero_point: int
    ) -> Tensor | None:
        (x, w), dtype = node.inputs, self._type_for(q)
        if not fits_int8(np.asarray(w.data)):
            return None
        zero_point += dtype.limits[0] - q.dtype.limits[0]
        if q.dtype == dtype:
            q = reduce(lambda seen, step: graph.add(step, seen), (Stored(), *views), q)
        else:
            q = graph.add(Uncenter(dtype), x, constant(zero_point, "int16"))
        if isinstance(op, Conv):
            q, op = padded(graph, q, op, zero_point), without_pads(op)
        total = graph.add(op, q, constant(w.data, "int8", w.name), name=node.output.name)
        corrections = constant((-zero_point * _by_column(np.sum, op, w)).astype(np.int32))
        return graph.add(Add(), total, corrections) if zero_point else total

    def _with_any_zero_point(
        self, graph: Rewrite, node: Node, op: Conv | MatMul, q: Tensor, views: Sequence[Op], zero_point: Tensor
    ) -> Tensor | None:
        w, dtype = node.inputs[1], self._type_for(q)
        lowest, highest = _by_column(np.max, op, w) - 127, _by_column(np.min, op, w) + 128
        offsets = np.clip(0, lowest, highest)
        pays = self.always or offsets.size >= _FEWEST_COLUMNS_TO_OFFSET
        can_offset = pays and (isinstance(op, MatMul) or op.groups == 1)
        if (lowest > highest).any() or (offsets.any() and not can_offset):
            return None
        if shift := dtype.limits[0] - q.dtype.limits[0]:
            zero_point = graph.add(Add(), zero_point, constant(shift, "int16"))
        for step in (OtherSign(dtype) if shift else Stored(), *views):
            q = self._once(graph, step, q)
        if isinstance(op, Conv):
            q, op = _bordered(graph, q, op, zero_point), without_pads(op)
        narrow = w.data - (offsets if isinstance(op, MatMul) else offsets[:, None, None, None]).astype(w.dtype)
        terms = [(graph.add(Cast("int32"), zero_point), -_by_column(np.sum, op, w))]
        if offsets.any():
            terms.append((self._sums_by_row(graph, op, q, w), offsets))
        corrections = [graph.add(Mul(), value, constant(factors.astype(np.int32))) for value, factors in terms]
        total = graph.add(op, q, constant(narrow, "int8", w.name), name=node.output.name)
        return reduce(partial(graph.add, Add()), corrections, total)

    def _sums_by_row(self, graph: Rewrite, op: Conv | MatMul, q: Tensor, w: Tensor) -> Tensor:
        sums = self._once(graph, Reduce("sum", (q.rank - 1,)), q)
        if isinstance(op, MatMul) or (w.shape[1:3], op.sliding.strides) == ((1, 1), (1, 1)):
            return sums
        return graph.add(Pool("sum", (w.shape[1], w.shape[2]), op.sliding), sums)

    def _once(self, graph: Rewrite, op: Op, x: Tensor) -> Tensor:
        """For all products that read the same bytes, as attention's three projections do."""
        if (op, x) not in self._made:
            self._made[op, x] = graph.add(op, x)
        return self._made[op, x]


def _by_column(combine: Callable[..., np.ndarray], op: Conv | MatMul, w: Tensor) -> np.ndarray:
    """Shaped to broadcast against the product."""
    return combine(w.data, op.summed_axes(w), keepdims=isinstance(op, MatMul)).astype(np.int64)


def _bordered(graph: Rewrite, q: Tensor, op: Conv, zero_point: Tensor) -> Tensor:
    """`padded` with a value that only a call knows. The parts of a concatenation are written in place too."""
    value = graph.add(Cast(q.dtype, fits=True), zero_point)
    for axis in (2, 1):
        if any(pads := op.sliding.pads[axis - 1]):
            before, after = ([graph.add(Broadcast(with_extent(q.shape, axis, n)), value)] if n else [] for n in pads)
            q = graph.add(Concat(axis), *before, q, *after)
    return q
