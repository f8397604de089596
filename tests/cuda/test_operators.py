"""The core operators at run-time sizes and at every alignment, bit for bit with the host."""

import numpy as np
import pytest
from support.core_operators import SPECIALS, assert_near_reference, assert_same_bits, build_operators
from support.gpu import run_poisoned

import opkiln
from opkiln.codegen.importers.core import Clamp, GlobalAveragePool, HardSwish, QuantizedAdd, ScaledAdd, Split

ROWS, IMAGES = ("rows", "columns"), ("rows", "width", "columns")
QUANTIZED = {"input_scale": 0.7, "input_zero_point": 100, "output_scale": 0.3, "output_zero_point": 90}
SCALES = {"a_scale": 0.5, "a_zero_point": 3, "b_scale": 0.3, "b_zero_point": -9}
OPERATORS = [
    QuantizedAdd(name="add_equal", shape=ROWS),
    QuantizedAdd(name="add_row", shape=ROWS, y_shape=("columns",)),
    QuantizedAdd(name="add_one", shape=(), y_shape=ROWS),
    ScaledAdd(name="add_int8", dtype="int8", shape=ROWS, **SCALES, output_scale=0.6, output_zero_point=1),
    HardSwish(name="hardswish", shape=ROWS),
    HardSwish(name="hardswish_uint8", dtype="uint8", shape=ROWS, **QUANTIZED),
    Clamp(name="relu", shape=ROWS, min=0.0),
    Clamp(name="clamp_strided", dtype="int8", shape=ROWS, min=-5, max=90, input_stride=4112, output_stride=4128),
    Split(name="split", shape=("rows", "columns", 3), axis=-1, num_splits=3),
    Split(name="split_bytes", dtype="uint8", shape=("rows", 2, "columns"), axis=1, num_splits=2),
    GlobalAveragePool(name="pool", shape=IMAGES, output_min=-1.0),
    GlobalAveragePool(name="pool_uint8", dtype="uint8", shape=IMAGES, **QUANTIZED),
]
SIZES = [(1, 1, 1), (1, 9, 15), (1, 8, 4111), (3, 49, 48), (5, 33, 6), (2, 7, 1028), (70, 2, 7)]


@pytest.fixture(scope="module")
def module(device):
    return build_operators(OPERATORS, "cuda")


@pytest.fixture(scope="module")
def host():
    return build_operators(OPERATORS)


def named(name):
    return next(operator for operator in OPERATORS if operator.name == name)


def check(module, host, operator, sizes, shifts):
    pinned = operator.pinned(dict(zip(IMAGES, sizes, strict=True)))
    feeds = pinned.sample_inputs(np.random.default_rng(sizes))
    if operator.dtype == "float32" and feeds["x"].size > 100:
        feeds["x"].flat[-len(SPECIALS) :] = SPECIALS
    for shift in shifts:
        found = run_poisoned(module, feeds, operator.name, shift)
        assert_near_reference(pinned, feeds, found)
        if operator.name not in ("hardswish", "pool"):  # the host may fuse hardswish, and a sum's NaN has any bits
            assert_same_bits(found, host.run(feeds, function=operator.name), f"{pinned}, shifted by {shift}")
        elif operator.name == "pool":
            np.testing.assert_array_equal(found["y"], host.run(feeds, function="pool")["y"])


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_sizes_and_alignments(module, host, operator):
    for sizes in SIZES:
        check(module, host, operator, sizes, shifts=(0, 1, 2, 4))


@pytest.mark.parametrize(("name", "columns"), [("pool", 2800), ("pool_uint8", 11200), ("pool_uint8", 5608)])
def test_pooling_with_results_enough_for_wide_vectors(module, host, name, columns):
    check(module, host, named(name), (100, 2, columns), shifts=(0,))


def test_an_empty_batch_does_nothing(module):
    assert module(np.empty((0, 8), np.float32), function="relu").shape == (0, 8)


def test_gaps_between_the_callers_rows_are_kept(module):
    memory, x = np.full((3, 4128), 77, np.int8), np.full((3, 32), -100, np.int8)
    module.run({"x": x}, {"y": memory[:, :32]}, function="clamp_strided")
    assert (memory[:, :32] == -5).all() and (memory[:, 32:] == 77).all()


def test_sizes_are_checked_before_anything_is_enqueued(module):
    with pytest.raises(opkiln.Error, match="OPKILN_BAD_DIMENSION"):
        module(np.empty((2, 0, 4), np.float32), function="pool")
