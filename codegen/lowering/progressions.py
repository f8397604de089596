"""Long constants that count, as from a `Range` or for the rows of a gather, are computed in place of being stored."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Elementwise, Indexed, Type
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.positions import LONGEST_TABLE
from opkiln.schedules.addressing import offset
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.expressions import Names, dtype_of
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape, dense_strides

_SHORTEST_MEAN_RUN = 64  # shorter ones save too little to pay for a search


class Progression(Indexed, key="Progression(shape, step)"):
    """(starts, values) -> runs of numbers `step` apart. Each has its first value at its row-major start."""

    shape: Shape
    step: int

    def infer(self, starts: Tensor, values: Tensor) -> Type:
        return Type(self.shape, values.dtype)

    def reference(self, node: Node, starts: np.ndarray, values: np.ndarray) -> np.ndarray:
        positions = np.arange(node.output.size).reshape(self.shape)
        runs = np.searchsorted(starts, positions, "right") - 1
        return values[runs] + (positions - starts[runs]) * self.step

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (starts, values), last, names = operands, shapes[0][0] - 1, Names()
        position, run = offset(index, dense_strides(self.shape)), tirx.const(0, "int32")
        for level in reversed(range(last.bit_length())):
            later = names.add(tirx.min(run + 2**level, last))
            run = names.add(tirx.Select(starts(later) <= position, later, run))
        dtype = dtype_of(values(run))
        return names.around(values(run) + (position - starts(run)).astype(dtype) * tirx.const(self.step, dtype))


def _computed(graph: Graph, table: Tensor, most_runs: int) -> Tensor:
    """The table itself, unless it is made of so few runs."""
    data = np.asarray(table.data).ravel()
    if (data[:64] != np.rint(data[:64])).any():  # spares weights the passes below
        return table
    if not (size := max(-float(data.min()), float(data.max()))) < 2**62:
        return table
    values = data.astype("int32" if size < 2**30 else "int64")
    gaps = np.diff(values)
    step = int(np.partition(gaps, gaps.size // 2)[gaps.size // 2])
    starts = np.flatnonzero(np.append(True, gaps != step))
    if not step or starts.size > most_runs or values.astype(data.dtype).tobytes() != data.tobytes():
        return table
    graph.layer = table.name
    counted = graph.add(Progression(table.shape, step), constant(starts, "int32"), constant(values[starts]))
    return graph.add(Cast(table.dtype), counted, like=table)


def compute_progressions(graph: Graph) -> Graph:
    """The new nodes come first, so that they take no other kernel's epilogue."""
    readers, first, computed = graph.consumers(), Graph(), {}
    for table in dict.fromkeys([*readers, *graph.outputs.values()]):
        if (
            table.data is None
            or table.size <= LONGEST_TABLE
            or table.dtype.bytes < 4
            or isinstance(table.data, EncodedArray)
        ):
            continue
        ops = [node.op for node in readers[table]]
        if all(isinstance(op, Elementwise) or op.moves for op in ops):
            picks_rows = ops and all(isinstance(n.op, Gather) and n.inputs[1] is table for n in readers[table])
            computed[table] = _computed(first, table, table.size // _SHORTEST_MEAN_RUN if picks_rows else 1)
    rest = graph.with_inputs(computed)
    return Graph(graph.inputs, rest.outputs, first.nodes + rest.nodes)
