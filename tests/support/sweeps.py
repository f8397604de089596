"""For each CPU family, layers whose sizes lie below, on and past its tile, and on multiples of it."""

from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
from support.attention import attention
from support.custom_operators import scheduled_product
from support.layers import (
    BYTES,
    FLOATS,
    WIDE_WEIGHTS,
    activations,
    convolution,
    kernel_of,
    layer,
    matrix_product,
    values,
)
from support.narrow_weights import KINDS, narrow_convolution, narrow_product, product_in_bytes

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.lowering.segments import FromSegments, ToSegments
from opkiln.codegen.lowering.winograd import FromTiles, ToTiles
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul
from opkiln.codegen.ops.functions import LeakyRelu
from opkiln.codegen.ops.movement import Slice, Transpose
from opkiln.codegen.ops.normalization import Normalize
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool, Reduce
from opkiln.codegen.ops.quantized import Dequantize, Lookup, Quantize
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cpu.attention import AttentionTiles
from opkiln.schedules.cpu.block_product import BlockTiles
from opkiln.schedules.cpu.encoded_product import EncodedTiles
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.normalization import NormalizedRows
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.reduction import ColumnReduction, RowReduction
from opkiln.schedules.cpu.segments import SegmentTransforms
from opkiln.schedules.cpu.transposes import TransposedTiles
from opkiln.schedules.cpu.user_tiles import UserTiles
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.cpu.window import WindowTiles
from opkiln.schedules.cpu.winograd import TileTransforms
from opkiln.schedules.segments import Segments
from opkiln.schedules.x86.amx import MatrixTiles
from opkiln.schedules.x86.crossed import CrossedTiles


@dataclass(frozen=True)
class Case:
    graph: Graph
    tile: dict = field(default_factory=dict)  # knobs to force; without any, a candidate is drawn
    facts: dict = field(default_factory=dict)  # of the machine, if the family needs them
    tolerance: float = 0  # where whole numbers do not make the arithmetic exact


def around(tile):
    return [max(tile - 1, 1), tile, tile + 1, 2 * tile, 3 * tile + 2]


def _rotated(sizes, steps):
    return sizes[steps:] + sizes[:steps]


def _matrix_products(rng, machine, family, numbers, depths, least_rows=1, least_columns=1):
    """Each size of each axis once, all on the tile that a large product gets."""
    large = kernel_of(matrix_product(rng, 840, 192, 768, numbers), machine, family)
    rows, vectors = large.knobs.rows, large.knobs.vectors
    depths = depths(instructions_of(machine).dot(large.workload.problem).depth)
    for m, k, n in zip(around(rows), _rotated(depths, 1), _rotated(around(vectors * machine.lanes), 3), strict=True):
        m, n = max(m, least_rows), n + least_columns // machine.lanes // vectors * vectors * machine.lanes
        n = max(n, least_columns)
        tile = {"rows": min(rows, m), "vectors": min(vectors, -(-n // machine.lanes))}
        yield Case(matrix_product(rng, m, k, n, numbers), tile)


def products(rng, machine):
    lanes = machine.lanes
    for numbers in (FLOATS, BYTES, WIDE_WEIGHTS):
        yield from _matrix_products(rng, machine, ProductTiles, numbers, around)
    yield Case(matrix_product(rng, 1, 70, 9 * lanes + 1, BYTES))
    yield Case(matrix_product(rng, 5, 7, 2 * lanes + 1, FLOATS, known=False))
    yield Case(matrix_product(rng, 3, 5, lanes - 1, BYTES, known=False))
    yield Case(convolution(rng, (9, 11), 3, lanes + 1, BYTES, size=3, stride=2))
    yield Case(convolution(rng, (5, 7), 12, 6 * lanes, FLOATS, size=3, dilation=2, groups=2))
    # Windows that share their words with the next pixel, and rows so short that several are narrowed together.
    for channels, outputs, stride, rows in [(8, lanes, 1, 7), (4, 2 * lanes, 2, 3)]:
        graph = convolution(rng, (3, 17), channels, outputs, BYTES, size=3, stride=stride)
        graph.inputs.append(other := activations((y := graph.outputs["y"]).shape, BYTES, "other"))
        graph.outputs["y"] = graph.add(Add(), y, other, like=y)
        yield Case(graph, {"rows": rows, "vectors": outputs // lanes, "by_line": True})


def crossed_products(rng, machine):
    if CrossedTiles in instructions_of(machine).families and not machine.byte_dot:
        facts = {"one_integer_multiplier": True}
        cases = _matrix_products(
            rng, replace(machine, **facts), CrossedTiles, BYTES, lambda _: [24, 32, 40, 64, 72], 4, 24
        )
        yield from (replace(case, facts=facts) for case in cases)
        yield Case(convolution(rng, (7, 9), 8, 3 * machine.lanes + 17, WIDE_WEIGHTS, size=3, stride=2), facts=facts)


def encoded_products(rng, machine):
    """Few rows and many, in more than one block, and depths of one piece, of several, and with a short last one."""
    sizes = zip((2, 29, 1, 141, 4, 9, 13), (71, 1031, 96, 80, 128, 301, 1072), (70, 13, 97, 65, 33, 16, 4), strict=True)
    cases = list(zip(KINDS, sizes, strict=True))
    if machine.byte_dot:  # it decodes as a poorer machine does
        cases = [cases[rng.integers(len(cases))]]
    yield from (Case(narrow_product(rng, kind, *each)) for kind, each in cases)
    yield Case(narrow_convolution(rng, "8 bits by column", (9, 29), 48, 42, groups=2))


def block_products(rng, machine):
    if dot := instructions_of(machine).block_dot:
        sizes = zip(KINDS[2:], (1, 15, 4), (96, 80, 128), (97, 65, 33), strict=False)
        yield from (Case(product_in_bytes(rng, *each)) for each in sizes)
        yield from [Case(product_in_bytes(rng, "8 bits", 7, 128, 40))] if dot.most_bits == 8 else []


def tile_products(rng, machine):
    """Each side of 16 and 32 rows, steps of every length, and a line's last tile."""
    numbers = BYTES if machine.precision == "f32" else FLOATS
    if machine.has_tiles:
        for rows, depth, columns, vectors in [(33, 160, 65, 4), (16, 192, 100, 2), (70, 144, 48, 3), (63, 200, 33, 2)]:
            tile = {"vectors": vectors, "rows": min(rows, 16 if vectors > 2 else 19 + rows % 14)}
            yield Case(matrix_product(rng, rows, depth, columns, numbers), tile)
        yield Case(convolution(rng, (9, 41), 16, 40, numbers, size=3, stride=2))
        yield Case(convolution(rng, (5, 9), 64, 64, numbers, size=3, dilation=2, groups=2))


def rounded_products(rng, machine):
    """Whole numbers this small are exact in float16 and bfloat16, and so are their short sums."""
    for rows, depth, columns in [(1, 8, 16), (7, 40, 21), (13, 96, 67), (26, 48, 36)]:
        yield Case(matrix_product(rng, rows, depth, columns, FLOATS))
    yield Case(convolution(rng, (5, 9), 8, 17, FLOATS, size=3, stride=2))
    yield Case(convolution(rng, (5, 7), 16, 40, FLOATS, size=3, dilation=2, groups=2))


def windows(rng, machine):
    pixels = kernel_of(convolution(rng, (4, 56), 64, 64, FLOATS, 3, groups=64), machine, WindowTiles).knobs.pixels
    shapes = [{"size": 3}, {"size": 3, "stride": 2}, {"size": 5}, {"size": 3, "dilation": 2}, {"size": 2}]
    sizes = zip(around(pixels), _rotated(around(machine.lanes), 2), shapes, cycle([BYTES, FLOATS, WIDE_WEIGHTS]))
    for width, channels, shape, numbers in sizes:
        yield Case(convolution(rng, (5, width), channels, channels, numbers, groups=channels, **shape))
    for group, shape in zip(sorted({2, machine.lanes // 2} - {0}), ({"size": 3}, {"stride": 2}), strict=False):
        channels = machine.lanes + group
        yield Case(convolution(rng, (4, pixels + 3), channels, channels, FLOATS, groups=channels // group, **shape))
    padded = Sliding((2, 2), pads=((1, 1), (1, 1)))
    yield Case(layer(Pool("max", (3, 3), padded), activations((2, 5, 9, machine.vector_bytes + 1), BYTES)))
    yield Case(layer(AveragePool((3, 3), padded), activations((1, 6, 7, 2 * machine.lanes - 1), WIDE_WEIGHTS)))


def winograd_transforms(rng, machine):
    for size, dtype, image, channels in [
        (2, "float32", (2, 5), machine.lanes - 1),
        (4, "float32", (9, 4), machine.lanes + 1),
        (2, "int16", (5, 4), 4 * machine.lanes),
    ]:
        padded = Tensor("x", (1, image[0] + 2, image[1] + 2, channels), dtype)
        forward = layer(ToTiles(size, image), padded)
        points = Tensor("x", forward.outputs["y"].shape, "int32" if dtype == "int16" else dtype)
        yield from (Case(forward), Case(layer(FromTiles(size, image), points)))


def attentions(rng, machine):
    """Both forms of tile, with remainders. Open sizes and other masks have tests of their own."""
    lanes = machine.lanes
    yield Case(attention(4 * lanes + 1, 70, lanes + 1, 2 * lanes + 3, "chosen", zeroes_nan=True), tolerance=1e-4)
    yield Case(attention(1, 67, 2 * lanes, lanes + 1, "padding", heads=4, copies=2), tolerance=1e-4)


def segment_transforms(rng, machine):
    segments, channels = Segments(6, 4, 3, 1, 2, 29, (3, 1)), machine.lanes + 1
    signal = Tensor("signal", (2, 1, segments.length, channels), "float32")
    forward = layer(ToSegments(segments, LeakyRelu(0.5)), signal)
    products = Tensor("x", forward.outputs["y"].shape, "float32")
    weights = constant(values(rng, (3, channels, channels), "float32"))
    yield from (Case(forward), Case(layer(FromSegments(segments, None), products, signal, weights)))


def normalizations(rng, machine):
    for rows, length, centered in [(2, 16, True), (19, 7 * machine.lanes + 3, True), (9, 32 * machine.lanes, False)]:
        yield Case(layer(Normalize((1,), 0.5, centered), activations((rows, length), FLOATS)), tolerance=2e-6)


def row_reductions(rng, machine):
    ops = [(Reduce("sum", (1,)), FLOATS), (Reduce("max", (1,)), BYTES), (Mean((1,)), WIDE_WEIGHTS)]
    for length, (op, numbers) in zip([machine.lanes, *around(4 * machine.lanes)[:4]], cycle(ops)):
        yield Case(layer(op, activations((3, length), numbers)))


def column_reductions(rng, machine):
    ops = [(Reduce("sum", (1,)), FLOATS), (Mean((1,)), BYTES), (Reduce("min", (1,)), WIDE_WEIGHTS)]
    counts = [5, 256, 3, 2, 257]  # up to 256 bytes are summed in 16 bits
    for columns, count, (op, numbers) in zip(around(8 * machine.lanes), counts, cycle(ops)):
        yield Case(layer(op, activations((2, count, columns), numbers)))


def vectors(rng, machine):
    floats, stored = around(4 * machine.lanes), around(machine.vector_bytes)
    table = constant(values(rng, 256, "int8"), quant=BYTES.quant(1))
    for length in (1, floats[0], floats[2]):
        yield Case(layer(Clamp(-3, 5), activations((length,), FLOATS)))
    for length in stored[::2]:
        yield Case(layer(Lookup(), activations((length,), BYTES), table))
    for length, numbers in zip(stored[1::2], (BYTES, WIDE_WEIGHTS), strict=True):
        terms = activations((3, length), numbers), activations((length,), numbers, "other")
        yield Case(layer(Add(), *terms, like=Tensor("y", (), numbers.dtype, numbers.quant(0.9))))
    yield Case(layer(Quantize("int8", BYTES.quant(2)), activations((stored[4],), FLOATS)))  # odd numbers are ties
    yield Case(layer(Dequantize(), activations((stored[2],), WIDE_WEIGHTS)))
    yield Case(layer(Slice(0, 1, floats[1], 3), activations((3 * floats[1] - 1,), FLOATS)))
    yield Case(layer(Transpose((1, 0)), activations((67, 5), BYTES)))


def transposes(rng, machine):
    for shape, dtype in [
        ((131, 7), "float32"),
        ((5, 130), "int64"),
        ((37, 16), "int8"),
        ((8, 70), "int16"),
        ((67, 2061), "float32"),
    ]:
        yield Case(layer(Transpose((1, 0)), Tensor("x", shape, dtype)))
    graph = Graph([Tensor(name, (17, 3, 6), "float32") for name in "ab"] + [Tensor("c", (6, 1, 17), "float32")])
    a, b = (graph.add(Transpose((2, 1, 0)), x) for x in graph.inputs[:2])
    graph.outputs["y"] = graph.add(Add(), graph.add(Mul(), graph.inputs[2], a), b)
    yield Case(graph)


def user_tiles(rng, machine):
    for (rows, columns), dtype in zip([(2, 7), (3, 8), (11, 26)], ("int32", "float32", "float32"), strict=True):
        yield Case(scheduled_product(machine, rows, columns, dtype))


SWEEPS = {
    BlockTiles: block_products,
    EncodedTiles: encoded_products,
    CrossedTiles: crossed_products,
    MatrixTiles: tile_products,
    ProductTiles: products,
    WindowTiles: windows,
    TileTransforms: winograd_transforms,
    AttentionTiles: attentions,
    SegmentTransforms: segment_transforms,
    NormalizedRows: normalizations,
    RowReduction: row_reductions,
    ColumnReduction: column_reductions,
    TransposedTiles: transposes,
    UserTiles: user_tiles,
    Vectors: vectors,
}


def feeds_for(rng, graph):
    return {x.name: values(rng, x.shape, x.dtype) for x in graph.inputs}


def knobs_of(case, kernel, rng):
    if case.tile:
        return replace(kernel.knobs, **case.tile)
    candidates = list(kernel.family().candidate_knobs(kernel.workload, kernel.machine))
    return candidates[rng.integers(len(candidates))]


def seeded(*words):
    return np.random.default_rng(list("/".join(words).encode()))
