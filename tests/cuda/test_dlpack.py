"""Tensors that are on the device already."""

import sys

import numpy as np
import pytest
from support import device_tensors
from support.core_operators import build_operators
from support.device_tensors import Tensor, from_numpy

import opkiln
from opkiln.codegen.importers.core import Clamp, QuantizedAdd

ADD = QuantizedAdd(name="add", shape=("n",))
OPERATORS = [
    Clamp(name="relu", shape=("rows", 6), min=0.0),
    Clamp(name="strided", shape=("rows", 6), min=0.0, input_stride=8, output_stride=12),
    ADD,
]
X = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def module(shim):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensor, "__module__", "device_tensors")  # outputs come from the tensor's top-level package
        patch.setitem(sys.modules, "device_tensors", device_tensors)
        yield build_operators(OPERATORS, "cuda")


def test_outputs_are_of_the_inputs_kind(module):
    y = module(x := from_numpy(X), function="relu")
    np.testing.assert_array_equal(y.array, X.clip(0))
    assert x.streams == y.streams and x.streams[0] > 2  # the owner is told which stream will use the tensors


def test_views_are_used_where_they_lie_and_nothing_is_allocated(shim, module):
    x, memory = from_numpy(X)[1:], from_numpy(np.full((5, 6), 9, np.float32))
    out = {"y": memory[1:4]}
    module.run({"x": x}, out, function="relu")
    before = shim.blocking_calls
    assert module.run({"x": x}, out, function="relu")["y"] is out["y"]
    assert shim.blocking_calls == before + 1  # the wait at the end
    np.testing.assert_array_equal(memory.array, [[9] * 6, *X[1:].clip(0), [9] * 6])


def test_strided_rows(module):
    wide = np.arange(-16, 16, dtype=np.float32).reshape(4, 8)
    y = module(from_numpy(wide)[:, :6], function="strided")
    assert y.array.strides == (48, 4)
    np.testing.assert_array_equal(y.array, wide[:, :6].clip(0))


def test_arrays_and_numbers_mix_with_tensors(module):
    feeds = ADD.pinned({"n": 9}).sample_inputs(np.random.default_rng(0))
    expected, max_z = ADD.pinned({"n": 9}).reference(feeds), np.zeros((), np.float32)
    mixed = feeds | {"x": from_numpy(feeds["x"]), "min_x": float(feeds["min_x"])}
    found = module.run(mixed, {"max_z": max_z}, function="add")
    np.testing.assert_array_equal(found["z"].array, expected["z"])
    assert (found["min_z"].array, max_z) == (expected["min_z"], expected["max_z"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: (x[::2], None), "make it contiguous"),
        (lambda x: (x[::-1], None), "make it contiguous"),
        (lambda x: (x[:, :5], None), r"has the shape \[4, 5\]"),
        (lambda x: (from_numpy(X.astype(np.int32)), None), "has the type int32"),
        (lambda x: (from_numpy(X.astype(np.complex64)), None), "no module takes"),
        (lambda x: (x[:3], x[1:]), "overlaps input 'x'"),
        (lambda x: (x, Tensor(X.copy(), device=1)), r"GPUs \[0, 1\]"),
        (lambda x: (Tensor(X, device=3), None), "there is no GPU 3"),
    ],
)
def test_tensors_that_cannot_be_used_are_refused(module, make, message):
    x, y = make(from_numpy(X))
    with pytest.raises(opkiln.Error, match=message):
        module.run({"x": x}, None if y is None else {"y": y}, function="relu")
