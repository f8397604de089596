"""A deep float product is a sum of shallower ones, whose rows and panels of weights share the second cache.

Rows and caches have no say in it, so that a model's branches and a library's variants go on sharing their weights.
"""

from functools import partial, reduce

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.tied_tables import PickColumns
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.movement import Slice
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.sizes import ceil_div

_DEEPEST_WHOLE = 2048
_PART = 1024  # a depth of 3,072 runs 10 to 15% faster in three parts on an Ice Lake, and no faster in four
_MOST_PARTS = 16
_FEWEST_COLUMNS = 256  # fewer make so few panels that the rows are seldom read again
_GRAIN = 16  # parts start on a cache line


def cut_deep_products(graph: Graph) -> Graph:
    tied = {node.inputs[0] for node in graph.nodes if isinstance(node.op, PickColumns)}

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(node.op, MatMul):
            return None
        x, w = node.inputs
        # The kernels of narrow weights cut the depth themselves.
        if w.data is None or isinstance(w.data, EncodedArray) or w.dtype != "float32" or w.rank != 2 or w in tied:
            return None
        depth, columns = w.shape
        if not _DEEPEST_WHOLE < depth <= _MOST_PARTS * _PART or columns < _FEWEST_COLUMNS:
            return None
        length = ceil_div(depth, ceil_div(depth, _PART) * _GRAIN) * _GRAIN
        parts = []
        for start in range(0, depth, length):
            weights = constant(w.data[start : start + length], name=f"{w.name}/{start}")
            parts.append(new.add(node.op, new.add(Slice(x.rank - 1, start, weights.shape[0]), x), weights))
        return new.add(Add(), reduce(partial(new.add, Add()), parts[:-1]), parts[-1], like=node.output)

    return graph.rewritten(rule)
