"""ONNX's `TfIdfVectorizer`, for words that are numbers."""

from functools import partial, reduce
from itertools import pairwise

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.picking import scattered
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import And, Compare
from opkiln.codegen.ops.movement import Broadcast
from opkiln.schedules.sizes import most


def _occurrences(layer: OnnxLayer, rows: Tensor, grams: np.ndarray, gap: int) -> Tensor:
    """As [grams, rows]. The words of a gram lie `gap` apart."""
    count = layer.graph.dimensions.maximum(rows.shape[1] - (grams.shape[1] - 1) * gap, 0)
    words = (layer.slice(rows, 1, place * gap, count) for place in range(grams.shape[1]))
    matches = map(partial(layer.add, Compare("eq")), words, grams.T[..., None, None])
    found = layer.cast(reduce(partial(layer.add, And()), matches), "float32")
    return layer.without_axes(layer.combine(found, (2,), "sum"), [2])


def term_frequencies(layer: OnnxLayer) -> Tensor:
    x, pool, places = layer.input(), np.array(layer.get("pool_int64s"), np.int64), layer.get("ngram_indexes")
    mode, weights = layer.choice("mode", ("TF", "IDF", "TFIDF")), layer.get("weights")
    shortest, longest, skips = map(layer.get, ("min_gram_length", "max_gram_length", "max_skip_count"))
    require(x.rank in (1, 2) and min(places) >= 0 <= skips, f"it cannot count in {x.shape}")
    rows, parts = layer.cast(x if x.rank == 2 else layer.with_axis(x, 0), "int64"), []
    for length, (start, end) in enumerate(pairwise([*layer.get("ngram_counts"), len(pool)]), 1):
        grams, gaps = pool[start:end].reshape(-1, length), range(1, 2 + min(skips, most(x.shape[-1])) * (length > 1))
        counts = [_occurrences(layer, rows, grams, gap) for gap in gaps if shortest <= length <= longest]
        none = layer.add(Broadcast((len(grams), rows.shape[0])), constant(0, "float32"))
        parts.append(reduce(partial(layer.add, Add()), counts, none))
    zeros = layer.add(Broadcast((max(places) + 1, rows.shape[0])), constant(0, "float32"))
    y = layer.transpose(scattered(layer, zeros, constant(places, "int32"), layer.concat(parts, 0), "sum"), (1, 0))
    y = layer.add(Clamp(0, 1), y) if mode == "IDF" else y
    y = layer.add(Mul(), y, np.array(weights)) if weights and mode != "TF" else y
    return layer.reshape(y, (*x.shape[:-1], y.shape[1]))
