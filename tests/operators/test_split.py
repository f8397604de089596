import numpy as np
import pytest
from support.core_operators import TYPES, poisoned, random_array
from support.tflite_files import TfliteFile, run_litert

import opkiln
from opkiln import ops


def split_cases(rng):
    for rank in range(1, 5):
        for axis in range(-rank, rank):
            for parts in (2, 3, 4):
                shape = rng.integers(2, 11, rank).tolist()
                shape[axis] = parts * int(rng.integers(1, 6))
                yield shape, axis, parts


@pytest.mark.parametrize("dtype", TYPES)
def test_every_output_is_the_default_interpreters(rng, dtype):
    for shape, axis, parts in split_cases(rng):
        file = TfliteFile()
        x = file.input(shape, dtype, None if dtype == "float32" else (0.1, 3))
        file.add("SPLIT", [file.constant(axis), x], "SplitOptions", outputs=parts, NumSplits=parts)
        data = random_array(rng, shape, dtype, -25, 25)
        expected = list(run_litert(file.bytes(), {"x0": data}).values())
        found = ops.split(data, axis, parts, out=[poisoned(part.shape, dtype) for part in expected])
        for part, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(part, wanted, f"{shape=} {axis=} {parts=}", strict=True)


def test_parts_are_dense_copies_that_keep_nan_payloads(rng):
    for shape, axis, parts in [*split_cases(rng), ([5, 7], 0, 1), ([2, 300], -1, 100)]:
        bits = rng.integers(0x7F800001, 0x80000000, shape, np.uint32)
        for part, wanted in zip(
            ops.split(bits.view(np.float32), axis, parts), np.split(bits, parts, axis), strict=True
        ):
            assert part.flags.c_contiguous and not np.shares_memory(part, bits)
            np.testing.assert_array_equal(part.view(np.uint32), wanted, f"{shape=} {axis=} {parts=}")


@pytest.mark.parametrize(
    ("shape", "axis", "parts", "message"),
    [
        ((4, 6), 2, 2, "axis must be from -2 to 1"),
        ((4, 6), -3, 2, "axis must be from -2 to 1"),
        ((4, 6), 1.0, 2, "axis must be an integer"),
        ((4, 6), 1, 0, "num_splits must be at least 1"),
        ((4, 6), 1, -2, "num_splits must be at least 1"),
        ((4, 6), 1, 4, "multiple of 4, not 6"),
        ((0, 6), 1, 2, "each dimension must be at least 1"),
        ((), 0, 1, "no axis"),
    ],
)
def test_invalid_keywords(shape, axis, parts, message):
    with pytest.raises(opkiln.Error, match=message):
        ops.split(np.zeros(shape, np.int8), axis, parts)


def test_a_wrong_part_of_out_stops_every_write():
    x, good = np.zeros(6, np.uint8), poisoned(3, "uint8")
    for out, message in [
        ([good], "list of 2"),
        ([good, poisoned(4, "uint8")], "must have"),
        ([good, good], "overlap"),
        ([good, "part"], "numpy array"),
    ]:
        with pytest.raises(opkiln.Error, match=message):
            ops.split(x, 0, 2, out=out)
    assert (good == 0xA5).all()
