"""Winograd's convolution and his inner product, which must change no bit of an integer result."""

from dataclasses import replace

import numpy as np
import pytest
from support.lowered import assert_right_on_any_threads, families_of, host_with, lowered
from support.random_graphs import Sketch

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cpu.winograd_bases import basis
from opkiln.targets.table import resolve_target


def tile_sizes(graph):
    problems = (call.kernel.workload.problem for call in lowered(graph).calls if call.kernel.family.name == "winograd")
    return {problem.size for problem in problems}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_basis_computes_a_correlation(size, dtype):
    data, weights, each = np.array([3, -7, 11, 2, 5, -13])[: size + 2], np.array([2, -9, 4]), basis(size, dtype)
    result = each.outputs @ ((each.weights @ weights) * (each.inputs @ data))
    np.testing.assert_allclose(result, each.gain * np.correlate(data, weights), atol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "shape", "outputs", "size"),
    [("float32", (2, 27, 22, 20), 21, 4), ("float32", (1, 3, 61, 40), 40, 2), ("uint8", (1, 30, 29, 17), 19, 4)],
)
def test_images_that_are_no_multiple_of_the_tile(dtype, shape, outputs, size):
    s = Sketch(dtype)
    graph, feeds = s.finish(s.conv(s.input(*shape), outputs, size=3, pad=1))
    assert tile_sizes(graph) == {size}
    assert_right_on_any_threads(graph, feeds, host_with())


def extreme_sums(channels, outputs, image, size=3):
    """The exact sums of the largest products that bytes allow."""
    numbers = np.random.default_rng(0)
    weights = numbers.choice([-128, 127], (outputs, size, size, channels))
    weights[:2] = np.reshape([-128, 127], (2, 1, 1, 1))
    values = numbers.choice([0, 255], (1, image, image, channels)).astype(np.uint8)
    values[:, : image // 2] = 255
    graph = Graph([x := Tensor("x", values.shape, "uint8", Quant.of(1, 0))])
    w, padded = constant(weights, "int8", quant=Quant.of(1, 0)), Sliding(pads=((size // 2,) * 2,) * 2)
    graph.outputs = {"y": graph.add(Conv(padded), x, w, like=Tensor("y", (), "int32"))}
    return graph, {"x": values}


@pytest.mark.parametrize(("channels", "size"), [(112, 4), (120, 2)])
def test_large_tiles_are_used_only_while_every_sum_can_be_recovered(channels, size):
    graph, feeds = extreme_sums(channels, 16, 24)
    assert tile_sizes(graph) == {size}
    assert_right_on_any_threads(graph, feeds, host_with())


def test_transformed_weights_stay_within_the_librarys_allowance():
    s = Sketch()
    x = s.input(1, 32, 32, 96)
    for _ in range(4):
        x = s.conv(x, 96, size=3, pad=1)
    graph, _ = s.finish(x)
    assert tile_sizes(graph)
    assert sum(array.nbytes for array in lowered(graph).constants) <= 2.2 * 4 * (96 * 96 * 9 * 4) + (128 << 10)


@pytest.mark.parametrize(("channels", "outputs", "size"), [(24, 24, 1), (64, 45, 1), (40, 33, 5)])
def test_crossed_products_are_exact(channels, outputs, size):
    sse2 = resolve_target("x86-sse2")
    narrow = replace(sse2, variants=(replace(sse2.variants[0], one_integer_multiplier=True),))
    graph, feeds = extreme_sums(channels, outputs, 11, size)
    for target in (narrow, resolve_target("x86-avx2", "znver2")):
        assert "crossed_product" in families_of(lowered(graph, target.variants[0]))
        assert_right_on_any_threads(graph, feeds, target)
