"""TensorFlow's quantized add, and the affine add of models."""

import numpy as np
import pytest
from support.core_operators import BYTE_TYPES, assert_near_reference, poisoned, random_array, random_quantization

import opkiln
from opkiln import ops
from opkiln.codegen.importers.core import QuantizedAdd, ScaledAdd
from opkiln.codegen.ops.ranges import END_NAMES

ONE_WAY = [((70,), (70,)), ((3, 41), (1,)), ((3, 41), ()), ((4, 37), (37,)), ((2, 5, 2), (5, 2)), ((3, 9), (1, 1, 9))]
SHAPES = [*ONE_WAY, *(pair[::-1] for pair in ONE_WAY[1:]), ((1,), (1,)), ((), ()), ((0, 5), (5,)), ((1,), (0,))]


def random_ends(rng):
    """Ranges of any magnitude: from zero, symmetric (a tie in the snap), and anywhere."""
    magnitude, ends = 10.0 ** rng.choice([0, 1, rng.uniform(-25, 25)]), []
    for _ in "xy":
        low, high = np.sort(rng.uniform(-1, 1, 2)) * magnitude
        ends += [(0, abs(high)), (-abs(high), abs(high)), (low, high)][rng.integers(3)]
    return [float(np.float32(end)) for end in ends]


@pytest.mark.parametrize(("x_shape", "y_shape"), SHAPES)
def test_tensorflows_add_has_the_references_bits(rng, x_shape, y_shape):
    operator = QuantizedAdd(shape=x_shape, y_shape=y_shape)
    for _ in range(40):
        x, y, ends = random_array(rng, x_shape, "uint8"), random_array(rng, y_shape, "uint8"), random_ends(rng)
        out = np.full(np.broadcast_shapes(x_shape, y_shape), 0xA5A5A5A5, np.uint32).view(np.int32)
        found = dict(zip(("z", "min_z", "max_z"), ops.quantized_add(x, y, *ends, out=out), strict=True))
        assert found["z"] is out
        assert_near_reference(operator, {"x": x, "y": y, **dict(zip(END_NAMES, ends, strict=True))}, found)


def test_the_sum_stands_for_the_real_sum(rng):
    x, y = (random_array(rng, 500, "uint8") for _ in "xy")
    z, min_z, max_z = ops.quantized_add(x, y, 0, 10, 0, 3)
    assert (min_z, max_z) == (-163840, 163840)
    assert np.abs(z - (x * (10 / 255) + y * (3 / 255)) * 2**31 / max_z).max() <= 256


def test_a_single_element_is_converted_directly():
    x, y = np.zeros(2, np.uint8), np.uint8([255])
    direct, repeated = (ops.quantized_add(x, other, 0, 10, 0, 3)[0] for other in (y, y.repeat(2)))
    assert direct[0] == round(3 / 10 * 2**17) != repeated[0]


def test_ends_may_be_arrays_of_one_number():
    x = np.uint8([1, 2])
    found = ops.quantized_add(x, x, np.float32(0), np.array(1.0), np.float32([-1]), 2)
    np.testing.assert_array_equal(found[0], ops.quantized_add(x, x, 0, 1, -1, 2)[0])


@pytest.mark.parametrize("side", [0, 2])
@pytest.mark.parametrize(
    "ends",
    [(1, 1), (2, 1), (np.nan, 1), (0, np.nan), (-2e30, 0), (0, 2e30), (0, np.inf), (0, 1e-31), (0, "1"), (None, 1)],
)
def test_invalid_ranges_leave_the_output_alone(side, ends):
    x, out, given = np.zeros(3, np.uint8), np.full(3, 77, np.int32), [0, 1, 0, 1]
    given[side : side + 2] = ends
    with pytest.raises(opkiln.Error, match=f"m.._{'xy'[side // 2]} .*must be"):
        ops.quantized_add(x, x, *given, out=out)
    assert (out == 77).all()


@pytest.mark.parametrize(
    "shapes", [((3, 4), (3, 1)), ((3, 4), (3,)), ((2, 1, 4), (3, 4)), ((4,), (5,)), ((3, 1), (1, 4))]
)
def test_other_broadcasts_are_refused(shapes):
    x, y = (np.zeros(shape, np.uint8) for shape in shapes)
    with pytest.raises(opkiln.Error, match="cannot add the shapes"):
        ops.quantized_add(x, y, 0, 1, 0, 1)
    with pytest.raises(opkiln.Error, match="cannot add the shapes"):
        ops.add(x, y, a_scale=1, b_scale=1, output_scale=1)


@pytest.mark.parametrize("dtype", BYTE_TYPES)
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_the_affine_add_is_near_the_real_sum(rng, dtype, a_shape, b_shape):
    limits = np.iinfo(dtype)
    for low, high in [(-np.inf, np.inf), (0, np.inf), (-40, 90)] * 3:
        q = random_quantization(rng, dtype, "a", "b", "output") | {"output_min": low, "output_max": high}
        feeds = {"a": random_array(rng, a_shape, dtype), "b": random_array(rng, b_shape, dtype)}
        y = ops.add(**feeds, **q, out=poisoned(np.broadcast_shapes(a_shape, b_shape), dtype))
        assert_near_reference(ScaledAdd(dtype=dtype, shape=a_shape, b_shape=b_shape, **q), feeds, {"y": y})
        real = sum((feeds[side].astype(int) - q[f"{side}_zero_point"]) * q[f"{side}_scale"] for side in "ab")
        levels = np.clip(real, low, high) / q["output_scale"] + q["output_zero_point"]
        assert (np.abs(y - np.clip(levels, limits.min, limits.max)) <= 0.6).all(), q


def test_the_adds_refuse_other_types_and_scales():
    u8, s8 = np.zeros(2, np.uint8), np.zeros(2, np.int8)
    with pytest.raises(opkiln.Error, match="dtype must be uint8, not 'int8'"):
        ops.quantized_add(s8, s8, 0, 1, 0, 1)
    with pytest.raises(opkiln.Error, match="a is uint8 and b is int8"):
        ops.add(u8, s8, a_scale=1, b_scale=1, output_scale=1)
    with pytest.raises(opkiln.Error, match=r"b_scale / output_scale must be below 2\^8"):
        ops.add(u8, u8, a_scale=1, b_scale=256, output_scale=1)
