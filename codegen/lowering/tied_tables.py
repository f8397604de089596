"""A table whose rows are a product's columns, as a language model's embedding is its output layer's, is stored once.

Picking a column touches a cache line for each element, which is nothing beside a product that reads them all.
"""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.base import Elementwise, Indexed, Type
from opkiln.codegen.ops.movement import Gather, from_start
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.encodings import LEAST_ENCODED
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape

_ROWS_COMPARED_AT_ONCE = 1 << 14


class _FromStart(Elementwise, key="FromStart(extent)"):
    """An index as `Gather` reads it."""

    extent: int
    dtype = "int32"

    def reference(self, node: Node, index: np.ndarray) -> np.ndarray:
        return np.clip(np.where(index < 0, index + self.extent, index), 0, self.extent - 1)

    def expression(self, index: Expr) -> Expr:
        return from_start(index, self.extent)


class PickColumns(Indexed, key="PickColumns"):
    """(matrix, int32 columns) -> each column as a row. Its launch reads them from the product's panels."""

    def infer(self, w: Tensor, columns: Tensor) -> Type:
        return Type((*columns.shape, w.shape[0]), w.dtype)

    def reference(self, node: Node, w: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return w.T.take(columns, 0, mode="clip")

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        w, columns = operands
        return w(index[-1], tirx.min(tirx.max(columns(*index[:-1]), 0), shapes[0][1] - 1))


def _are_tied(table: Tensor, w: Tensor) -> bool:
    assert table.data is not None and w.data is not None
    if w.shape != table.shape[::-1]:
        return False
    rows = np.arange(table.shape[0])
    return all(
        np.asarray(table.data.take(part, 0)).tobytes() == np.asarray(w.data.take(part, 1)).T.tobytes()
        for part in np.split(rows, rows[1::_ROWS_COMPARED_AT_ONCE])
    )


def tie_tables(graph: Graph) -> Graph:
    def is_matrix(x: Tensor) -> bool:
        return x.data is not None and x.rank == 2 and x.dtype == "float32" and x.size >= LEAST_ENCODED

    matrices = [node.inputs[1] for node in graph.nodes if isinstance(node.op, MatMul) and is_matrix(node.inputs[1])]

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if node.op != Gather(0) or not is_matrix(table := node.inputs[0]):
            return None
        if (w := next((w for w in matrices if _are_tied(table, w)), None)) is None:
            return None
        columns = new.add(_FromStart(table.shape[0]), node.inputs[1])
        return new.add(PickColumns(), w, columns, like=node.output)

    return graph.rewritten(rule)
