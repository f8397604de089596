"""Weights that repeat a few of a model's own, so that a bundle compresses well however they are packed."""

import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from opkiln.checking.functions import Sample
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.control import nested_nodes
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray

MOST_REAL_BYTES = 4 << 20  # of a function's constants
_PERIOD = 251  # a prime, so that a kernel which reads the wrong row or column finds other values there
_LEAST_SIZE = 4096
_LEAST_KINDS = 4  # of values; a mask has fewer, and kernels may be chosen by its pattern


def with_stand_ins(sample: Sample) -> Sample:
    constants = {x for node in nested_nodes(sample.graph) for x in node.inputs if x.data is not None}
    if sum(x.nbytes for x in constants) <= MOST_REAL_BYTES:
        return sample
    function = copy.copy(sample.function)
    function.graph = _repeating(function.graph)
    return replace(sample, function=function, graph=_repeating(sample.graph))


def _repeating(graph: Graph) -> Graph:
    @cache
    def changed(x: Tensor) -> Tensor:
        is_weights = x.data is not None and (x.dtype.is_float or x.dtype.bytes <= 2) and x.size >= _LEAST_SIZE
        return replace(x, data=_repeated(x.data)) if is_weights else x

    nodes = [replace(node, inputs=tuple(map(changed, node.inputs))) for node in graph.nodes]
    return replace(graph, nodes=nodes).with_bodies(_repeating)


def _repeated(data: Any) -> Any:
    if isinstance(data, EncodedArray):
        scaling = data.scaling and replace(
            data.scaling, scales=_repeated(data.scaling.scales), zero_points=_repeated(data.scaling.zero_points)
        )
        return EncodedArray(partial(np.asarray, _repeated(data.stored())), data.shape, data.kind, data.bits, scaling)
    rng = np.random.default_rng(data.size)
    period = data.flat[rng.integers(data.size, size=_PERIOD)]
    if data.size < _LEAST_SIZE or np.unique(period).size < _LEAST_KINDS:
        return data
    if DType.of_array(period).is_float and period.min() < 0 < period.max():
        period[1::2] = -period[:-1:2]  # any mean would grow with a product's depth
    return np.resize(rng.permutation(period), data.shape)
