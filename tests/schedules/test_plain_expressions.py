"""Each fast CPU family against its problem's plain expression, as the general schedule compiles it."""

from dataclasses import replace

import numpy as np
import pytest
from support.compiled import run_all_fenced, settings_for
from support.custom_operators import scheduled_product
from support.layers import BYTES, FLOATS, WIDE_WEIGHTS, activations, convolution, layer, matrix_product
from support.narrow_weights import narrow_product, product_in_bytes
from support.sweeps import feeds_for, seeded

from opkiln.building import build_program
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules import families
from opkiln.schedules.cpu.attention import AttentionTiles
from opkiln.schedules.cpu.block_product import BlockTiles
from opkiln.schedules.cpu.encoded_product import EncodedTiles
from opkiln.schedules.cpu.normalization import NormalizedRows
from opkiln.schedules.cpu.segments import SegmentTransforms
from opkiln.schedules.cpu.transposes import TransposedTiles
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.cpu.winograd import TileTransforms
from opkiln.schedules.x86.crossed import CrossedTiles
from opkiln.targets.machines import ARM64_I8MM, X86_SSE2
from opkiln.targets.table import Target

WITHOUT_PLAIN_EXPRESSION = (SegmentTransforms, TileTransforms, AttentionTiles, NormalizedRows)


def layers(rng):
    yield narrow_product(rng, "4 bits with zero points", 5, 160, 27)
    yield product_in_bytes(rng, "4 bits", 2, 160, 27)
    yield convolution(rng, (7, 6), 6, 6, FLOATS, size=3, groups=3)
    for numbers in (FLOATS, BYTES, WIDE_WEIGHTS):
        yield matrix_product(rng, 9, 32, 27, numbers)
        yield convolution(rng, (7, 6), 9, 9, numbers, size=3, stride=2, groups=9)
    for numbers in (FLOATS, BYTES):
        yield matrix_product(rng, 3, 5, 6, numbers, known=False)
        yield convolution(rng, (7, 6), 16, 50, numbers, size=3, dilation=2, groups=2)
        yield layer(Pool("max", (3, 2), Sliding((1, 2), pads=((1, 1), (0, 1)))), activations((2, 4, 5, 19), numbers))
        for shape in [(3, 67), (2, 5, 21)]:
            yield layer(Reduce("sum" if numbers is FLOATS else "max", (1,)), activations(shape, numbers))
            yield layer(Reduce("min", (1,)), activations(shape, numbers))


def sums_of(functions):
    """Each family with the kinds of number that it combines."""
    kernels = [call.kernel for function in functions for call in function.calls]
    return {(k.family, c.accumulator.is_float) for k in kernels if (c := k.workload.problem.combination)}


@pytest.mark.parametrize("machine", [replace(X86_SSE2, one_integer_multiplier=True), ARM64_I8MM], ids=lambda m: m.name)
def test_fast_families_equal_the_general_schedule(machine, monkeypatch):
    """Floats are whole numbers, so no order of summation changes a bit."""
    rng = seeded("plain")
    graphs = [*layers(rng), *(scheduled_product(machine, 4, 9, dtype) for dtype in ("float32", "int32"))]
    fast = [lower(graph, machine) for graph in graphs]
    expected = set(families.families_of(machine)) - {Vectors, TransposedTiles, *WITHOUT_PLAIN_EXPRESSION}
    never = {(CrossedTiles, True), (EncodedTiles, False), (BlockTiles, False)}
    assert sums_of(fast) == {(f, floats) for f in expected for floats in (False, True)} - never

    monkeypatch.setattr(families, "families_of", lambda _: [Vectors])
    plain = [lower(graph, machine) for graph in graphs]
    assert sums_of(plain) == {(Vectors, False), (Vectors, True)}

    functions = [replace(function, name=f"f{number}") for number, function in enumerate([*fast, *plain])]
    target, feeds = Target(machine.name, (machine,)), [feeds_for(rng, graph) for graph in graphs]
    module = build_program(lambda _: functions, settings_for(target))
    outputs = run_all_fenced(module, list(zip((f.name for f in functions), 2 * feeds, strict=True)), target=target)
    for graph, of_fast, of_plain in zip(graphs, outputs[: len(graphs)], outputs[len(graphs) :], strict=True):
        np.testing.assert_array_equal(of_fast["y"], of_plain["y"], str(graph), strict=True)
