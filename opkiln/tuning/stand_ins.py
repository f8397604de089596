"""Weights that repeat a few of a model's own, so that a bundle compresses well however they are packed."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from opkiln.checking.differences import sizes_of
from opkiln.checking.functions import Sample
from opkiln.checking.tolerances import root_mean_square
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.products import Product
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray

MOST_REAL_BYTES = 4 << 20  # of a function's constants
_PERIOD = 251  # a prime, so that a kernel which reads the wrong row or column finds other values there
_LEAST_SIZE = 4096
_LEAST_KINDS = 4  # of values; a mask has fewer, and kernels may be chosen by its pattern

Gains = Mapping[int, float]  # powers of two, by the id of a constant's data, which graphs of any size share


def with_stand_ins(sample: Sample) -> Sample:
    constants = {x for node in nested_nodes(sample.graph) for x in node.inputs if x.data is not None}
    if sum(x.nbytes for x in constants) <= MOST_REAL_BYTES:
        return sample
    gains, function = _gains(sample), copy.copy(sample.function)
    function.graph = _repeating(function.graph, gains)
    return replace(sample, function=function, graph=_repeating(sample.graph, gains))


def _is_weights(x: Tensor) -> bool:
    return x.data is not None and (x.dtype.is_float or x.dtype.bytes <= 2) and x.size >= _LEAST_SIZE


def _gains(sample: Sample) -> Gains:
    """Untrained weights let values grow from layer to layer. These hold each product to the size that it had."""
    sizes: dict[Tensor, float] = {}
    gains: dict[int, float] = {}
    products = (node for node in sample.graph.nodes if isinstance(node.op, Product) and node.output.dtype.is_float)
    weights = {node.output: id(node.inputs[1].data) for node in products if _is_weights(node.inputs[1])}

    def noted(node: Node, y: np.ndarray) -> np.ndarray:
        sizes[node.output] = root_mean_square(sizes_of(y)) if node.output in weights else 0.0
        return y

    def held(node: Node, y: np.ndarray) -> np.ndarray:
        if not sizes.get(node.output):
            return y
        halvings = round(math.log2(max(root_mean_square(sizes_of(y)) / sizes[node.output], 1)))
        return np.asarray(y * gains.setdefault(weights[node.output], 2.0**-halvings), y.dtype)

    sample.graph.evaluate(sample.feeds, noted)
    _repeating(sample.graph, {}).evaluate(sample.feeds, held)
    return gains


def _repeating(graph: Graph, gains: Gains) -> Graph:
    @cache
    def changed(x: Tensor) -> Tensor:
        return replace(x, data=_repeated(x.data, gains.get(id(x.data), 1))) if _is_weights(x) else x

    nodes = [replace(node, inputs=tuple(map(changed, node.inputs))) for node in graph.nodes]
    return replace(graph, nodes=nodes).with_bodies(partial(_repeating, gains=gains))


def _repeated(data: Any, gain: float = 1) -> Any:
    if isinstance(data, EncodedArray):
        scaling = data.scaling and replace(
            data.scaling, scales=_repeated(data.scaling.scales, gain), zero_points=_repeated(data.scaling.zero_points)
        )
        stored = _repeated(data.stored(), 1 if scaling else gain)
        return EncodedArray(partial(np.asarray, stored), data.shape, data.kind, data.bits, scaling)
    rng = np.random.default_rng(data.size)
    period = data.flat[rng.integers(data.size, size=_PERIOD)]
    if data.size < _LEAST_SIZE or np.unique(period).size < _LEAST_KINDS:
        return data
    if DType.of_array(period).is_float:
        period = (period * gain).astype(period.dtype)
        if period.min() < 0 < period.max():
            period[1::2] = -period[:-1:2]  # any mean would grow with a product's depth
    return np.resize(rng.permutation(period), data.shape)
