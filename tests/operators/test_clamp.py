import numpy as np
import pytest
from support.core_operators import SPECIALS, TYPES, poisoned, random_array

import opkiln
from opkiln import ops

BOUNDS = {"float32": (5, 250), "uint8": (5, 250), "int8": (-123, 122)}


def check_buffers(rng, dtype, batch, channels, low, high, input_stride=None, output_stride=None):
    strides = input_stride or channels, output_stride or channels
    x_places, y_places = (np.add.outer(np.arange(batch) * stride, np.arange(channels)) for stride in strides)
    x = random_array(rng, x_places.max() + 1, dtype, 0, 255)
    if dtype == "float32":
        x[rng.integers(0, x.size, 4)] = rng.choice([*SPECIALS, -7], 4)
    fenced = poisoned(y_places.max() + 1 + 2 * 65, dtype)
    expected = fenced.copy()
    expected[65 + y_places] = np.clip(x[x_places], x.dtype.type(low), x.dtype.type(high))
    ops.clamp(
        x, low, high, channels=channels, input_stride=input_stride, output_stride=output_stride, out=fenced[65:-65]
    )
    np.testing.assert_array_equal(fenced, expected, f"{batch=} {channels=} {low=} {high=} {strides=}")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("batch", "input_stride", "output_stride"),
    [(1, None, None), (3, None, None), (3, 129, None), (3, None, 117), (3, 129, 117), (1, 129, 117)],
)
def test_every_channel_count(rng, dtype, batch, input_stride, output_stride):
    for channels in range(1, 100):
        for _ in range(3):
            check_buffers(rng, dtype, batch, channels, *BOUNDS[dtype], input_stride, output_stride)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_bound(rng, dtype):
    least = -128 if dtype == "int8" else 0
    for bound in range(least, least + 256):
        check_buffers(rng, dtype, 3, 1 + bound % 99, bound, least + 255)
        check_buffers(rng, dtype, 3, 1 + bound % 99, least, bound)


@pytest.mark.parametrize("dtype", TYPES)
def test_relu_and_the_whole_range(rng, dtype):
    x = random_array(rng, (5, 77), dtype)
    np.testing.assert_array_equal(ops.clamp(x, 0, np.inf), np.maximum(x, 0), strict=True)
    np.testing.assert_array_equal(ops.clamp(x, max=3), np.minimum(x, 3), strict=True)
    np.testing.assert_array_equal(ops.clamp(x), x, strict=True)


def test_nan_stays_in_every_lane():
    for length in (1, 5, 8, 67):
        assert np.isnan(ops.clamp(np.full(length, np.nan, np.float32), -1, 1)).all()


def test_a_batch_of_zero_does_nothing():
    out = poisoned(9, "uint8")
    ops.clamp(np.empty(0, np.uint8), 1, 2, channels=4, input_stride=6, out=out)
    assert (out == 0xA5).all()
    assert ops.clamp(np.empty((0, 4), np.float32), output_stride=9).shape == (0, 4)


def test_the_result_has_the_rows_at_the_output_stride():
    y = ops.clamp(np.arange(8, dtype=np.int8), 1, 6, channels=2, input_stride=3, output_stride=5)
    assert (y.tolist(), y.strides) == ([[1, 1], [3, 4], [6, 6]], (5, 1))


def test_padded_rows_of_a_matrix(rng):
    x, out = random_array(rng, (4, 10), "int8"), poisoned((4, 12), "int8")
    assert ops.clamp(x, -5, 5, channels=7, input_stride=10, output_stride=12, out=out) is out
    np.testing.assert_array_equal(out, np.hstack([x[:, :7].clip(-5, 5), poisoned((4, 5), "int8")]))


@pytest.mark.parametrize(
    ("dtype", "keywords", "message"),
    [
        ("float32", {"min": np.nan}, "min must be a number, not NaN"),
        ("float32", {"max": np.nan}, "max must be a number, not NaN"),
        ("float32", {"min": 2, "max": 1}, r"min \(2\) must not be above max"),
        ("float32", {"min": "0"}, "min must be a number"),
        ("float32", {"min": [0, 1]}, "min must be a number"),
        ("uint8", {"min": -1}, "from 0 to 255"),
        ("int8", {"max": 128}, "from -128 to 127"),
        ("int8", {"max": 1.5}, "whole number"),
        ("int8", {"min": np.inf}, "whole number"),
        ("uint8", {"channels": 0}, "channels must be at least 1"),
        ("uint8", {"channels": 4.0}, "channels must be an integer"),
        ("uint8", {"channels": 4, "input_stride": 3}, "input_stride .* below channels"),
        ("uint8", {"channels": 4, "output_stride": 3}, "output_stride .* below channels"),
        ("uint8", {"channels": 4, "input_stride": 5}, "ends inside a row"),
        ("uint8", {"channels": 4, "output_stride": 5}, "at least 14 elements"),
        ("uint8", {"channels": 4, "output_stride": 2**31}, "must be at most"),
        ("uint8", {"input_stride": 20}, "flat buffer and channels"),
    ],
)
def test_invalid_keywords_leave_the_output_alone(dtype, keywords, message):
    out = poisoned(12, dtype)
    with pytest.raises(opkiln.Error, match=message):
        ops.clamp(np.zeros(12, dtype), out=out, **keywords)
    np.testing.assert_array_equal(out, poisoned(12, dtype))
