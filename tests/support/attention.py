"""Graphs of one attention, with heads side by side in each token."""

import numpy as np

from opkiln.codegen.graph import Calling, Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.logic import Compare, Where
from opkiln.codegen.ops.movement import Transpose
from opkiln.schedules.sizes import dimensions_in


def _masks(batch, queries, keys):
    """The sides and the steps of each kind."""
    places = [Tensor("key_places", (keys,), "int64"), Tensor("query_places", (queries, 1), "int64")]
    lowest, flags = constant(-np.inf, "float32"), Tensor("flags", (queries, 1), "bool")
    return {
        None: ([], ()),
        "padding": (
            [constant(0.25, "float32"), Tensor("mask", (batch, 1, 1, keys), "float32")],
            ((Mul(), (0, 1)), (Add(), (3, 2))),
        ),
        "bias": ([Tensor("mask", (batch, 1, queries, keys), "float32")], ((Add(), (0, 1)),)),
        "chosen": ([Tensor("mask", (queries, keys), "bool"), lowest], ((Where(), (1, 0, 2)),)),
        "flagged": ([lowest, flags], ((Where(), (2, 1, 0)),)),
        "causal": (
            [*places, constant(0, "float32"), lowest],
            ((Compare("le"), (1, 2)), (Where(), (5, 3, 4)), (Add(), (0, 6))),
        ),
    }


def attention(queries, keys, depth, width, mask=None, batch=1, heads=2, copies=1, zeroes_nan=False, turned=False):
    """`turned` keys have their tokens side by side."""
    groups, swap = heads // copies, Transpose((0, 2, 1, 3))
    q, v = Tensor("q", (batch, queries, heads, depth), "float32"), Tensor("v", (batch, keys, groups, width), "float32")
    k = Tensor("k", (batch, groups, depth, keys) if turned else (batch, keys, groups, depth), "float32")
    sides, steps = _masks(batch, queries, keys)[mask]
    graph = Graph([q, k, v, *(side for side in sides if side.data is None)])
    graph.calling = Calling(dims=tuple(each.name for each in dimensions_in(batch, queries, keys)))
    operands = graph.add(swap, q), graph.add(Transpose((0, 1, 3, 2)) if turned else swap, k), graph.add(swap, v)
    op = Attention(steps, copies, zeroes_nan, mask == "flagged")
    graph.outputs["y"] = graph.add(swap, graph.add(op, *operands, *sides))
    return graph


def attention_feeds(rng, graph, **sizes):
    feeds = {x.name: rng.normal(size=x.shape) for x in graph.pinned(sizes).inputs}
    feeds = {x.name: (feeds[x.name] > 0 if x.dtype == "bool" else feeds[x.name]).astype(x.dtype) for x in graph.inputs}
    if "key_places" in feeds:
        keys, queries = len(feeds["key_places"]), len(feeds["query_places"])
        feeds |= {"key_places": np.arange(keys), "query_places": np.arange(keys - queries, keys)[:, None]}
    return feeds
