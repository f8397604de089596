"""ONNX Runtime's attention operators, spelled as exporters spell attention, so that the same passes serve both.

Between the steps, queries, keys and values are [batch, heads, tokens, features].
"""

import math

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.fused_normalization import looked_up
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Add, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.checks import unless
from opkiln.codegen.ops.functions import Tanh
from opkiln.codegen.ops.logic import And, Compare, Div, Maximum, Minimum, Or, Where
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.rotation import rotated_halves
from opkiln.schedules.sizes import Size

_SWAP_HEADS = (0, 2, 1, 3)
# The values at which these attributes change nothing.
_PLAIN_GROUP_QUERY: dict[str, tuple[int | str, ...]] = {
    "causal": (1,),
    "k_quant_type": ("NONE",),
    "kv_cache_bit_width": (0,),
    "qk_output": (0,),
    "sliding_window_cache": (0,),
    "smooth_softmax": (-1, 0),
    "v_quant_type": ("NONE",),
}


def _count(layer: OnnxLayer, name: str) -> int:
    require(layer.get(name, 0) > 0, f"its {name} is missing or not above 0")
    return layer.get(name)


def _in_heads(layer: OnnxLayer, x: Tensor, heads: int) -> Tensor:
    require(x.rank == 3, f"{x.shape} is not [batch, tokens, features]")
    return layer.transpose(layer.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)


def _joined(layer: OnnxLayer, x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return layer.reshape(layer.transpose(x, _SWAP_HEADS), (batch, tokens, heads * features))


def _after(layer: OnnxLayer, past: Tensor | None, new: Tensor) -> Tensor:
    return layer.concat([past, new], 2) if past else new


def _scores(layer: OnnxLayer, query: Tensor, key: Tensor) -> Tensor:
    scale = layer.get("scale") or 1 / math.sqrt(query.shape[3])
    return layer.add(Mul(), layer.add(MatMul(), query, layer.transpose(key, (0, 1, 3, 2))), scale)


def _plus(layer: OnnxLayer, x: Tensor, term: Tensor | None) -> Tensor:
    return layer.add(Add(), x, term) if term else x


def _mixed(layer: OnnxLayer, scores: Tensor, value: Tensor) -> Tensor:
    return _joined(layer, layer.add(MatMul(), layer.add(Softmax(3), scores), value))


def _is_not_ahead(layer: OnnxLayer, scores: Tensor, past: Size) -> Tensor:
    """Whether each key comes no later than each query."""
    queries, keys = (layer.counting(extent, "int32") for extent in scores.shape[2:])
    return layer.add(Compare("le"), keys, layer.with_axis(layer.add(Add(), queries, past), 1))


def _kept(layer: OnnxLayer, mask: Tensor, scores: Tensor) -> Tensor | None:
    """Which keys count, from flags for each key or pair, or from each row's end and perhaps its start."""
    batch, _, queries, keys = scores.shape
    problem = f"its mask {mask.shape} does not fit its scores {scores.shape}"
    if mask.rank == 1:
        has_starts = mask.size == 2 * batch
        layer.equate(mask.size, 2 * batch if has_starts else batch, problem)
        places, ends = layer.counting(keys, mask.dtype), layer.reshape(mask, (1 + has_starts, batch, 1, 1, 1))
        end, *start = layer.unstack(ends, 0)
        kept = layer.add(Compare("lt"), places, end)
        return layer.add(And(), kept, layer.add(Compare("ge"), places, *start)) if start else kept
    if mask.rank > 3:
        raise Unsupported(f"its mask has {mask.rank} axes", "export it with 1 to 3")
    if mask.rank == 2 and mask.shape[1] == 1:  # one flag for all keys favours none of them
        return None
    shape = (batch, keys) if mask.rank == 2 else (batch, queries, keys)
    for found, wanted in zip(mask.shape, shape, strict=True):
        layer.equate(found, wanted, problem)
    flags = layer.reshape(layer.graph.restated(mask, shape), (batch, 1, 1 if mask.rank == 2 else queries, keys))
    return layer.add(Compare("gt"), flags, 0)


def _masked(layer: OnnxLayer, scores: Tensor, mask: Tensor | None, past: Size) -> Tensor:
    """Penalties are finite and are added, so a row that keeps no key still has weights."""
    penalty, filter_value = constant(0, "float32"), layer.get("mask_filter_value", -10000.0)
    if kept := mask and _kept(layer, mask, scores):
        penalty = layer.add(Where(), kept, penalty, filter_value)
    if is_causal := layer.choice("unidirectional", (0, 1), 0):
        layer.equate(scores.shape[3], past + scores.shape[2], "it is unidirectional without one new key for each query")
        seen = _is_not_ahead(layer, scores, past)
        penalty = layer.add(Where(), seen, penalty, float(np.finfo(np.float32).min))
    return layer.add(Add(), scores, penalty) if kept or is_causal else scores


def _attention(layer: OnnxLayer) -> list[Tensor]:
    """With the products that make the queries, keys and values."""
    layer.choice("do_rotary", (0,), 0)
    layer.choice("past_present_share_buffer", (0,), 0)
    x, weights, bias, past = layer.input(), layer.input(1), layer.optional(2), layer.optional(4)
    widths = layer.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    biases = layer.split(bias, 0, widths) if bias else [None] * 3
    query, key, value = (
        _in_heads(layer, _plus(layer, layer.add(MatMul(), x, w), b), _count(layer, "num_heads"))
        for w, b in zip(layer.split(weights, 1, widths), biases, strict=True)
    )
    if past:
        key, value = (_after(layer, *pair) for pair in zip(layer.unstack(past, 0), (key, value), strict=True))
    scores = _plus(layer, _scores(layer, query, key), layer.optional(5))
    y = _mixed(layer, _masked(layer, scores, layer.optional(3), past.shape[3] if past else 0), value)
    if key.shape != value.shape:
        return [y]
    return [y, layer.concat([layer.with_axis(key, 0), layer.with_axis(value, 0)], 0)]


def _multi_head(layer: OnnxLayer) -> list[Tensor]:
    heads, bias, past = _count(layer, "num_heads"), layer.optional(3), layer.optional(6)
    if not (layer.optional(1) and layer.optional(2)):
        raise Unsupported("its keys or values are packed into another input", "export it with three separate inputs")
    query, key, value = map(layer.input, range(3))
    width = query.shape[2]
    biases = layer.split(bias, 0, [width, width, bias.size - 2 * width]) if bias else [None] * 3
    query = _in_heads(layer, _plus(layer, query, biases[0]), heads)
    if key.rank == 4:  # they come from a cache, and have had their bias
        require(not past, "it has a past beside keys that are in heads already")
    else:
        key = _after(layer, past, _in_heads(layer, _plus(layer, key, biases[1]), heads))
        value = _after(layer, layer.optional(7), _in_heads(layer, _plus(layer, value, biases[2]), heads))
    scores = _plus(layer, _scores(layer, query, key), layer.optional(5))
    y = _mixed(layer, _masked(layer, scores, layer.optional(4), past.shape[2] if past else 0), value)
    return [y] if layer.input(1).rank == 4 else [y, key, value]


def _rotated(layer: OnnxLayer, x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Turns a pair of features by each angle, and leaves any further features."""
    *outer, features = x.shape
    pairs = cos.shape[-1]
    require(2 * pairs <= features, f"it has {pairs} angles for {features} features")
    if is_interleaved:
        a, b = (layer.slice(x, 3, start, pairs, 2) for start in (0, 1))
        first = layer.add(Sub(), layer.add(Mul(), a, cos), layer.add(Mul(), b, sin))
        second = layer.add(Add(), layer.add(Mul(), b, cos), layer.add(Mul(), a, sin))
        turned = layer.reshape(layer.concat([layer.with_axis(y, 4) for y in (first, second)], 4), (*outer, 2 * pairs))
    else:
        turned = rotated_halves(layer.graph, layer.slice(x, 3, 0, 2 * pairs), cos, sin)
    return layer.concat([turned, layer.slice(x, 3, 2 * pairs, features - 2 * pairs)], 3)


def _rotary_embedding(layer: OnnxLayer) -> Tensor:
    layer.choice("scale", (1.0,), 1.0)
    layer.choice("is_packed_batching", (0,), 0)
    x, positions, *tables = map(layer.input, range(4))
    turned, heads = layer.get("rotary_embedding_dim") or 2 * tables[0].shape[1], layer.get("num_heads")
    if layer.get("rotary_embedding_dim"):
        heads = _count(layer, "num_heads")
    in_heads = x if x.rank == 4 else _in_heads(layer, x, heads or x.shape[2] // turned)
    is_whole = in_heads.shape[3] == turned
    require(is_whole or layer.get("rotary_embedding_dim"), f"its heads have not the {turned} features of its tables")
    if positions.rank < 2:  # the first token's
        positions = layer.add(Add(), layer.counting(in_heads.shape[2], "int64"), layer.reshape(positions, (1, 1)))
    layer.equate(positions.shape[1], in_heads.shape[2], f"its positions {positions.shape} do not fit {x.shape}")
    cos, sin = (layer.with_axis(looked_up(layer, layer.stretch(t, 1, 0, turned // 2), positions), 1) for t in tables)
    y = _rotated(layer, in_heads, cos, sin, bool(layer.get("interleaved")))
    return y if x.rank == 4 else _joined(layer, y)


def _for_each_head(layer: OnnxLayer, x: Tensor, heads: int) -> Tensor:
    batch, groups, tokens, features = x.shape
    if groups == heads:
        return x
    copies = layer.add(Broadcast((batch, groups, heads // groups, tokens, features)), layer.with_axis(x, 2))
    return layer.reshape(copies, (batch, heads, tokens, features))


def _lengths(layer: OnnxLayer, new: list[Tensor], total: Size, is_ragged: bool) -> tuple[Tensor, list[Tensor]]:
    """Each row's number of tokens, and the new ones in a call that is refused if those numbers do not fit the cache."""
    last, stated = layer.input(5), layer.reshape(layer.input(6), (1,))
    layer.equate(last.size, new[0].shape[0], "its seqlens_k has not one length for each row")
    lengths = layer.add(Add(), layer.reshape(last, (last.size,)), 1)
    shortest = layer.add(Compare("lt"), lengths, 1 if is_ragged else total)
    faults = layer.add(Or(), shortest, layer.add(Compare("gt"), lengths, total))
    if is_size(size := elements_of(stated).item()):
        layer.equate(size, total, f"its total_sequence_length is {size}, and its past and new tokens are {total}")
    else:
        faults = layer.concat([faults, layer.add(Compare("ne"), stated, total)], 0)
    is_wrong = layer.combine(faults, (0,), "max")
    return layer.reshape(lengths, (last.size, 1, 1, 1)), [unless(layer.graph, x, is_wrong) for x in new]


def _packed(layer: OnnxLayer, cache: Tensor, past: Size, starts: Tensor) -> Tensor:
    """Each row's new tokens move from the end of the cache to its own start, and zeros follow them."""
    batch, heads, total, _ = cache.shape
    places = layer.with_axis(layer.counting(total, "int32"), 1)
    moved = layer.add(Add(), layer.add(Sub(), places, starts), past)
    sources = layer.add(Where(), layer.add(Compare("lt"), places, starts), places, moved)
    firsts = layer.reshape(layer.add(Mul(), layer.counting(batch * heads, "int32"), total), (batch, heads, 1, 1))
    rows = layer.rows_at(cache, 3, layer.reshape(layer.add(Add(), firsts, sources), (batch, heads, total)))
    return layer.add(Where(), layer.add(Compare("lt"), sources, total), rows, 0.0)


def _group_query(layer: OnnxLayer) -> list[Tensor]:
    for name, usual in _PLAIN_GROUP_QUERY.items():
        layer.choice(name, usual, usual[0])
    heads, groups, past = _count(layer, "num_heads"), _count(layer, "kv_num_heads"), layer.optional(3)
    require(heads % groups == 0, f"its {heads} heads do not make {groups} groups")
    x, counts, start = layer.input(), (heads, groups, groups), past.shape[2] if past else 0
    if layer.optional(1):
        parts = [x, layer.input(1), layer.input(2)]
    else:
        parts = layer.split(x, 2, [x.shape[2] // sum(counts) * count for count in counts])
    layer.equate(parts[1].shape[1], x.shape[1], "it has not one new key for each query")
    # A state is appended in place, which rows of different lengths would rule out.
    is_ragged = x.shape[0] != 1 and not layer.graph.dimensions.request.states
    lengths, parts = _lengths(layer, parts, start + x.shape[1], is_ragged)
    starts = layer.add(Maximum(), layer.add(Sub(), lengths, x.shape[1]), 0) if is_ragged else None
    numbers = layer.add(
        Add(), layer.with_axis(layer.counting(x.shape[1], "int32"), 1), starts or start
    )  # of the queries
    query, key, value = (_in_heads(layer, *each) for each in zip(parts, counts, strict=True))
    tables, is_interleaved = (layer.optional(7), layer.optional(8)), bool(layer.get("rotary_interleaved"))
    if layer.choice("do_rotary", (0, 1), 0):
        require(all(tables), "it has do_rotary without a cos_cache and a sin_cache")
        if is_ragged:
            cos, sin = (looked_up(layer, layer.input(index), layer.without_axes(numbers, [3])) for index in (7, 8))
        else:
            cos, sin = (layer.stretch(layer.input(index), 0, start, x.shape[1]) for index in (7, 8))
        query, key = (_rotated(layer, each, cos, sin, is_interleaved) for each in (query, key))
    key, value = _after(layer, past, key), _after(layer, layer.optional(4), value)
    if starts:
        key, value = (_packed(layer, cache, start, starts) for cache in (key, value))
    scores = _scores(layer, query, _for_each_head(layer, key, heads))
    if (cap := layer.get("softcap", 0)) > 0:
        scores = layer.add(Mul(), layer.add(Tanh(), layer.add(Div(), scores, cap)), cap)
    keys = layer.counting(scores.shape[3], "int32")
    last = layer.add(Minimum(), numbers, layer.add(Sub(), lengths, 1)) if is_ragged else numbers
    seen = layer.add(Compare("le"), keys, last)
    if (window := layer.get("local_window_size", -1)) != -1:
        require(window > 0, f"its local_window_size is {window}")
        seen = layer.add(And(), seen, layer.add(Compare("gt"), keys, layer.add(Sub(), last, window)))
    scores = layer.add(Where(), seen, _plus(layer, scores, layer.optional(10)), -math.inf)
    return [_mixed(layer, scores, _for_each_head(layer, value, heads)), key, value]


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
