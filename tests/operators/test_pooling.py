import numpy as np
import pytest
from support.core_operators import BYTE_TYPES, TYPES, assert_near_reference, poisoned, random_array, random_quantization

import opkiln
from opkiln import ops
from opkiln.codegen.importers.core import GlobalAveragePool


def check(x, y, keywords):
    """Against the reference, and for bytes also against the unrounded real mean."""
    assert_near_reference(GlobalAveragePool(dtype=x.dtype.name, shape=x.shape, **keywords), {"x": x}, {"y": y})
    if x.dtype == np.float32:
        return
    mean = (x.mean(tuple(range(1, x.ndim - 1))) - keywords["input_zero_point"]) * keywords["input_scale"]
    bounded = mean.clip(keywords.get("output_min", -np.inf), keywords.get("output_max", np.inf))
    limits = np.iinfo(x.dtype)
    levels = (bounded / keywords["output_scale"] + keywords["output_zero_point"]).clip(limits.min, limits.max)
    assert np.abs(y.reshape(levels.shape) - levels).max() <= 0.8, f"{x.shape} {keywords}"


@pytest.mark.parametrize("dtype", TYPES)
def test_random_images_scales_and_bounds(rng, dtype):
    for trial in range(100):
        x = random_array(rng, rng.integers(1, 10, 4), dtype)
        keywords = random_quantization(rng, dtype, "input", "output")
        if trial % 2:
            bounds = np.sort(rng.uniform(-1, 1, 2)) * (2 if dtype == "float32" else 200)
            keywords |= {"output_min": bounds[0], "output_max": bounds[1]}
        out = poisoned((x.shape[0], 1, 1, x.shape[3]), dtype)
        check(x, ops.global_average_pool(x, **keywords, out=out), keywords)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("input_factor", "output_factor"), [(1, 1), (5, 1), (1, 5), (5, 5)])
def test_buffers_with_every_channel_count(rng, dtype, batch, input_factor, output_factor):
    for channels in range(1, 101):
        width, keywords = int(rng.integers(1, 30)), random_quantization(rng, dtype, "input", "output")
        strides = {"input_stride": input_factor * channels, "output_stride": output_factor * channels}
        x = random_array(rng, (batch, width, strides["input_stride"]), dtype)
        out = poisoned((batch, strides["output_stride"]), dtype)
        x_buffer, y_buffer = (array.ravel()[: array.size - array.shape[-1] + channels] for array in (x, out))
        ops.global_average_pool(x_buffer, channels=channels, width=width, **strides, **keywords, out=y_buffer)
        check(x[..., :channels], out[:, :channels], keywords)
        np.testing.assert_array_equal(out[:, channels:], poisoned(out.shape, dtype)[:, channels:])


def test_floats_are_summed_in_pixel_order(rng):
    x = random_array(rng, (2, 1000, 150), "float32", -1e3, 1e3)
    y = ops.global_average_pool(x)
    np.testing.assert_array_equal(y, x.cumsum(1, np.float32)[:, -1] / np.float32(1000))
    check(x, y, {})


def test_the_mean_of_ones_is_one():
    for width in range(1, 128):
        assert (ops.global_average_pool(np.ones((1, width, 3), np.float32)) == 1).all(), width


def test_small_positive_images_are_within_a_millionth(rng):
    x = random_array(rng, (3, 5, 5, 70), "float32", 0, 1)
    np.testing.assert_allclose(ops.global_average_pool(x), x.mean((1, 2), np.float64, keepdims=True), rtol=1e-6)


def test_a_nan_spoils_only_its_own_output(rng):
    x = random_array(rng, (2, 3, 3, 90), "float32")
    x[1, 2, 0, 70] = np.nan
    assert np.argwhere(np.isnan(ops.global_average_pool(x, -1, 1))).tolist() == [[1, 0, 0, 70]]


@pytest.mark.parametrize("dtype", BYTE_TYPES)
@pytest.mark.parametrize(("width", "channels"), [(256, 300), (257, 300), (258, 300), (2**23 - 1, 1)])
def test_extreme_bytes_overflow_no_sum(dtype, width, channels):
    limits = np.iinfo(dtype)
    for value, zero_point in [(limits.min, limits.max), (limits.max, limits.min)]:
        keywords = {
            "input_scale": 1,
            "output_scale": 1,
            "input_zero_point": zero_point,
            "output_zero_point": zero_point,
        }
        assert (ops.global_average_pool(np.full((1, width, channels), value, dtype), **keywords) == value).all()


def test_a_batch_of_zero_does_nothing():
    assert ops.global_average_pool(np.empty((0, 2, 2, 5), np.float32)).shape == (0, 1, 1, 5)


SCALES = {"input_scale": 1, "output_scale": 1}


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((1, 0, 3), SCALES, "width .* at least 1"),
        ((1, 2, 0), SCALES, "channels must be at least 1"),
        ((1, 2**23, 1), SCALES, "width .* at most 8388607"),
        ((2, 3), SCALES, "batch, width, C"),
        ((12,), {**SCALES, "channels": 3}, "needs channels and width"),
        ((12,), {**SCALES, "channels": 3, "width": 3}, "no multiple of width"),
        ((12,), {**SCALES, "channels": 3, "width": 0}, "width must be at least 1"),
        ((1, 2, 3), {**SCALES, "width": 5}, "the shape makes it 2"),
        ((1, 2, 3), {**SCALES, "input_stride": 2}, "below channels"),
        ((1, 2, 3), {**SCALES, "output_stride": 2}, "below channels"),
        ((1, 2, 3), {**SCALES, "output_min": np.nan}, "not NaN"),
        ((1, 2, 3), {**SCALES, "output_max": np.nan}, "not NaN"),
        ((1, 2, 3), {**SCALES, "output_min": 1, "output_max": 0}, "must not be above"),
        *(((1, 2, 3), {**SCALES, "output_scale": s}, "output_scale must be") for s in (0, -1, 1e-39, np.inf, np.nan)),
        ((1, 2, 3), {**SCALES, "input_zero_point": 128}, "from -128 to 127"),
        ((1, 2, 3), {**SCALES, "output_zero_point": 0.5}, "must be an integer"),
        ((1, 2, 3), {**SCALES, "input_scale": 256}, r"must be in \[2\^-8, 2\^8\)"),
        ((1, 2, 3), {**SCALES, "input_scale": 0.0039}, r"must be in \[2\^-8, 2\^8\)"),
    ],
)
def test_invalid_keywords_leave_the_output_alone(shape, keywords, message):
    out = poisoned((1, 3), "int8")
    with pytest.raises(opkiln.Error, match=message):
        ops.global_average_pool(np.zeros(shape, np.int8), out=out, **keywords)
    np.testing.assert_array_equal(out, poisoned((1, 3), "int8"))


def test_the_ends_of_the_scale_ratio_are_accepted():
    x = np.full((1, 1, 1), 127, np.int8)
    assert ops.global_average_pool(x, input_scale=2**-8, output_scale=1).item() == 0
    assert ops.global_average_pool(x, input_scale=255.9, output_scale=1).item() == 127
