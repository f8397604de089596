"""Many float32 models were trained or published in 16 bits, so their weights can be halved with no loss."""

import math
from functools import cache

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes.rewriting import apply, with_data
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import encoded_floats, narrowest
from opkiln.schedules.sizes import least

_MOST_ROWS = 16  # with more, a product waits for its multiplications rather than for its weights
_LEAST_WEIGHTS = 1 << 16
_SAMPLE = 64  # refuses nearly all other weights at once


def _in_half(weights: Tensor) -> Tensor | None:
    values = weights.data
    if not isinstance(values, np.ndarray):
        return None
    for dtype in (DType.bfloat16, DType.float16):
        if all(narrowest(part, dtype) == dtype for part in (values.flat[:_SAMPLE], values)):
            return with_data(weights, encoded_floats(values.astype(dtype)))
    return None


def halve_exact_weights(graph: Graph) -> Graph:
    """It comes before any scale is folded into weights, which would fill their low bits."""
    in_half = cache(_in_half)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(node.op, MatMul):
            return None
        x, w, *bias = node.inputs
        if w.dtype != DType.float32 or w.data is None or w.rank != 2 or w.size < _LEAST_WEIGHTS:
            return None
        halved = in_half(w) if least(math.prod(x.shape[:-1])) <= _MOST_ROWS else None
        return halved and new.add(node.op, x, halved, *bias)

    return apply(graph, rule)
