"""An encoded array is the float32 array that it stands for, however it is moved."""

import pickle

import numpy as np
import pytest
from support.narrow_weights import KINDS, narrow_weights

from opkiln.schedules import encodings
from opkiln.schedules.encodings import EncodedArray, encoded_levels


def random_move(rng, shape):
    axis = int(rng.integers(len(shape)))
    match rng.integers(4):
        case 0:
            order = rng.permutation(len(shape))
            return lambda array: array.transpose(order)
        case 1:
            start, count = rng.choice([0, 0, 2, 4]) % shape[axis], rng.choice([1, 4, 6, 12])
            indices = np.arange(shape[axis])[start : start + count][:: rng.choice([1, 1, -1])]
            return lambda array: array.take(indices, axis)
        case 2:
            return lambda array: np.concatenate([array, array], axis)
    extents, rest = [], int(np.prod(shape))
    for _ in range(rng.integers(4)):
        extents.append(int(rng.choice([n for n in range(1, 13) if rest % n == 0])))
        rest //= extents[-1]
    extents.insert(rng.integers(len(extents) + 1), -1)
    return lambda array: array.reshape(extents)


def test_moves_keep_the_values(monkeypatch):
    monkeypatch.setattr(encodings, "LEAST_ENCODED", 1)
    rng, kept = np.random.default_rng(0), 0
    for _ in range(1500):
        shape, box = rng.choice([1, 2, 4, 6, 10, 12], 3), rng.choice([1, 1, 2, 4, 12, 12], 3)
        levels, boxes = rng.integers(-8, 8, shape, np.int8), -(-shape // box)
        scales, zero_points = rng.integers(1, 99, boxes), rng.integers(-8, 8, boxes)
        picks = np.ix_(*(np.arange(extent) // side for extent, side in zip(shape, box, strict=True)))
        array, expected = (
            encoded_levels(levels, scales, zero_points, box),
            (levels - zero_points[picks]) * scales[picks],
        )
        for _ in range(3):
            move = random_move(rng, expected.shape)
            array, expected = move(array), move(expected)
            np.testing.assert_array_equal(np.asarray(array), expected.astype(np.float32), strict=True)
        kept += isinstance(array, EncodedArray)
    assert 500 < kept < 1400


@pytest.mark.parametrize(
    ("low", "high", "dtype", "bits"),
    [(-2, 1, "i1", 2), (-8, 7, "i1", 4), (-9, 0, "i1", 8), (0, 8, "i1", 8), (0, 15, "u1", 4), (0, 16, "u1", 8)],
)
def test_levels_take_the_bits_that_they_need(low, high, dtype, bits):
    levels = np.resize(np.array([low, high], dtype), (64, 64))
    array = encoded_levels(levels, np.float32(2), np.float32(1), levels.shape)
    assert array.bits == bits
    np.testing.assert_array_equal(array, (levels.astype(int) - 1) * 2)


@pytest.mark.parametrize("kind", KINDS)
def test_anything_else_sees_plain_floats(kind):
    array = pickle.loads(pickle.dumps(narrow_weights(np.random.default_rng(0), kind, 64, 128).transpose()))
    plain = np.asarray(array)
    assert isinstance(array, EncodedArray)
    for use in (lambda a: a * 2, lambda a: a.sum(0), lambda a: a[3:, 1], lambda a: np.stack([a, plain]), np.abs):
        np.testing.assert_array_equal(use(array), use(plain), strict=True)
