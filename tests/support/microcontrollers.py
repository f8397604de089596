"""Sweeps for the Cortex-M rows, whose own families take the bytes that the shared ones have elsewhere."""

from dataclasses import replace
from itertools import cycle

from support import sweeps
from support.layers import BYTES, FLOATS, WIDE_WEIGHTS, Numbers, activations, convolution, layer, matrix_product
from support.sweeps import Case

from opkiln.codegen.graph import Tensor
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cortex_m.product import DspProducts, HeliumProducts
from opkiln.schedules.cortex_m.window import SlidingWindow, SmallWindowTiles
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.reduction import ColumnReduction, RowReduction
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.families import families_of

UNSIGNED = Numbers("uint8", 0, "int8")


def changed(graph, op=None, weights=None):
    """The one layer with another operator, or with a function applied to its weights."""
    (node,) = graph.nodes
    x, w, *bias = node.inputs
    w = Tensor(w.name, w.shape, w.dtype, w.quant, weights(w.data)) if weights else w
    return layer(op or node.op, x, w, *bias, like=node.output)


def symmetric(graph):
    """With no weight of -128, as converters make them. Only those can be paired."""
    return changed(graph, weights=lambda data: data.clip(-127))


def byte_products(rng, machine):
    """Depths on both sides of a step, of a pass, and of what is unrolled."""
    sizes = [(1, 3, 1), (2, 8, 3), (3, 17, 4), (5, 28, 5), (1, 70, 17), (4, 177, 8), (1, 192, 9)]
    for (rows, depth, columns), numbers in zip(sizes, cycle([BYTES, UNSIGNED])):
        graph = matrix_product(rng, rows, depth, columns, numbers)
        yield Case(graph if depth in (8, 17, 192) else symmetric(graph))
    yield Case(matrix_product(rng, 3, 21, 6, WIDE_WEIGHTS))
    yield Case(symmetric(convolution(rng, (5, 7), 1, 6, BYTES, size=3, stride=2)))
    yield Case(symmetric(convolution(rng, (4, 5), 12, 6, UNSIGNED, size=3, dilation=2, groups=2, batch=2)))
    yield Case(symmetric(convolution(rng, (3, 70), 60, 4, BYTES, size=3)))  # lines over 4,095 bytes apart
    yield Case(convolution(rng, (4, 3), 5, 3, WIDE_WEIGHTS, size=3))


def sliding_windows(rng, machine):
    cases = [((3, 1), 1, 1, 1), ((4, 6), 1, 1, 1), ((5, 11), 1, 0, 0), ((4, 16), 2, 0, 1), ((5, 15), 2, 1, 1)]
    for (image, stride, before, after), numbers in zip(cases, cycle([BYTES, UNSIGNED, WIDE_WEIGHTS])):
        graph = convolution(rng, image, 3, 3, numbers, size=3, groups=3, batch=2)
        sliding = Sliding((stride, stride), pads=((before, after),) * 2)
        yield Case(changed(graph, replace(graph.nodes[0].op, sliding=sliding)))


def small_windows(rng, machine):
    shapes = [(7, 5, {"size": 5}, BYTES), (4, 9, {"size": 3, "dilation": 2}, WIDE_WEIGHTS), (8, 4, {"size": 3}, FLOATS)]
    for width, channels, shape, numbers in shapes:
        yield Case(convolution(rng, (5, width), channels, channels, numbers, groups=channels, **shape))
    padded = Sliding((2, 2), pads=((1, 1), (1, 1)))
    yield Case(layer(Pool("max", (3, 3), padded), activations((2, 5, 9, 17), BYTES)))
    yield Case(layer(AveragePool((3, 3), padded), activations((1, 6, 7, 3), WIDE_WEIGHTS)))


def other_products(rng, machine):
    yield Case(matrix_product(rng, 11, 7, 13, FLOATS))
    yield Case(matrix_product(rng, 3, 5, 6, BYTES, known=False))
    yield Case(convolution(rng, (5, 7), 3, 5, FLOATS, size=3, stride=2))


_SWEEPS = {
    DspProducts: byte_products,
    HeliumProducts: byte_products,
    SlidingWindow: sliding_windows,
    SmallWindowTiles: small_windows,
    ProductTiles: other_products,
    RowReduction: lambda rng, machine: sweeps.row_reductions(rng, replace(machine, vector_bytes=16)),
    ColumnReduction: sweeps.column_reductions,
    Vectors: sweeps.vectors,
}


def microcontroller_sweeps(machine):
    return {family: sweep for family, sweep in _SWEEPS.items() if family in families_of(machine)}
