"""Floats that an integer type cannot hold."""

import math

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Cast

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def saturated(value, dtype):
    limits = np.iinfo(dtype)
    return limits.max if math.isnan(value) else int(min(max(value, limits.min), limits.max))


def saturating_casts():
    """A graph, its feeds, and the lists that it must give."""
    graph, feeds, expected = Graph(), {}, {}
    for source in ("float16", "float32", "float64"):
        with np.errstate(over="ignore"):
            powers = np.array([2.0**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64, 100)]).astype(source)
        sizes = np.concatenate([powers, np.nextafter(powers, 0), np.array([0, 2.5, np.inf, np.nan], source)])
        feeds[source] = np.concatenate([sizes, -sizes, sizes[-1:]])
        graph.inputs.append(Tensor(source, feeds[source].shape, source))
        for dtype in INTEGERS:
            graph.outputs[f"{source} {dtype}"] = graph.add(Cast(dtype), graph.inputs[-1])
            expected[f"{source} {dtype}"] = [saturated(value, dtype) for value in feeds[source].tolist()]
    return graph, feeds, expected
