from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import opkiln
from opkiln.cli import main
from opkiln.codegen.importers.core import Clamp, read_list

RELU6 = """\
format = 1

[ops.relu6]  # für Zeilen
op = "clamp"
dtype = "float32"
shape = ["batch", 64]
input_stride = 80
min = 0.0
max = 6
"""
POOL = '[ops.pool]\nop = "global_average_pool"\nshape = ["batch", "width", 3]\ninput_stride = 5\n'


@pytest.fixture
def read(tmp_path):
    def read(content, shapes=None):
        (path := tmp_path / "my öps.TOML").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_list(path, shapes)

    return read


@pytest.mark.parametrize("text", [RELU6, "\ufeff" + RELU6.replace("\n", "\r\n"), RELU6.rstrip()])
def test_a_table_is_an_operators_keywords(read, text):
    assert read(text) == [Clamp(name="relu6", shape=("batch", 64), input_stride=80, min=0, max=6)]


def test_a_list_becomes_one_library(tmp_path):
    halves = '[ops."two halves"]\nop = "split"\nshape = ["n"]\naxis = 0\nnum_splits = 2\n'
    (tmp_path / "ops.toml").write_text(RELU6 + POOL + halves, encoding="utf-8")
    assert main(["build", str(tmp_path / "ops.toml"), "-o", str(tmp_path / "out"), "--export", "tvm-ffi"]) == 0
    module = opkiln.load(tmp_path / "out")
    assert [(f.symbol, f.dims, f.inputs[0].strides) for f in module.functions] == [
        ("ops_relu6_run", ("batch",), (80, 1)),
        ("ops_pool_run", ("batch", "width"), ("width*5", 5, 1)),
        ("ops_two_halves_run", ("n",), None),
    ]
    x = np.arange(24, dtype=np.float32)
    np.testing.assert_array_equal(module(x.reshape(2, 4, 3), function="pool"), x.reshape(2, 4, 3).mean(1))
    np.testing.assert_array_equal(module(x, function="two halves"), x.reshape(2, 12))
    with pytest.raises(opkiln.Error, match="BAD_DIMENSION"):
        module(x[1:], function="two halves")
    halve = tvm_ffi.load_module(str(tmp_path / "out" / "libops_tvm_ffi.so")).ops_two_halves_run
    halve(x, *(parts := np.empty((2, 12), np.float32)))
    np.testing.assert_array_equal(parts.ravel(), x)
    with pytest.raises(ValueError, match="n/2"):
        halve(x, *np.empty((2, 11), np.float32))


def test_shapes_pin_dimensions(read):
    def shapes(pins):
        return [operator.inputs[0].shape for operator in read(RELU6 + POOL, pins)]

    assert shapes({"batch": (2,)}) == [(2, 64), (2, "width", 3)]
    assert shapes({"pool.x": (1, 49, 3)}) == [("batch", 64), (1, 49, 3)]
    assert read(RELU6, {"x": (7, 64)})[0].shape == (7, 64)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"bacth": (2,)}, "did you mean 'batch'"),
        ({"batch": (2, 3)}, "takes one number"),
        ({"relu6.x": (2, 65)}, "does not fit relu6.x"),
        ({"relu6.x": (2,)}, "does not fit relu6.x"),
        ({"width": (0,)}, "--shape width=0: width .* at least 1"),
    ],
)
def test_wrong_pins(read, pins, message):
    with pytest.raises(opkiln.Error, match=message):
        read(RELU6 + POOL, pins)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "", "states no format"),
        ("format = 1", "format = 2", "format = 2; this opkiln reads 1"),
        ("format = 1", "format = true", "this opkiln reads 1"),
        ("format = 1", "format = ", "not valid TOML.*line 1"),
        ("[ops.relu6]", "[op.relu6]", "did you mean 'ops'"),
        ("[ops.relu6]", "[ops]", "must be a table"),
        ("[ops.relu6]", "[[ops]]", "lists no operators"),
        ("[ops.relu6]", '[ops."*/"]', "needs an ASCII letter"),
        ("max = 6", "[ops.Relu6-]", "'relu6' and 'Relu6-' would have one name"),
        ('op = "clamp"', "", "'op' is missing"),
        ('"clamp"', '"Clmp"', "did you mean 'clamp'"),
        ('"clamp"', '["clamp"]', "unknown op"),
        ('"clamp"', '"split"', "unknown key 'input_stride'; use one of dtype, shape, axis, num_splits"),
        ("input_stride", "input-stride", r"\[ops.relu6\]: .*did you mean 'input_stride'"),
        ('"float32"', '"float"', "dtype must be float32 or int8 or uint8"),
        ('shape = ["batch", 64]', "", "needs 'shape'"),
        ('["batch", 64]', '"1x64"', "must be a list"),
        ('"batch"', '"8"', "a number without quotes"),
        ('"batch"', "-1", "give a run-time dimension a name"),
        ('"batch"', "1.5", "must be an integer"),
        ('"batch"', "100000, 100000", "must have fewer than 2.31"),
        ('"batch"', "1, " * 7 + "1", "the limit is 8"),
        ("80", "63", "below channels"),
        ("80", '"80"', "input_stride must be an integer"),
        ("input_stride = 80", "channels = 80", "the shape makes it 64"),
        ("0.0", "nan", "not NaN"),
        ("0.0", "false", "min must be a number"),
    ],
)
def test_mistakes_are_named(read, old, new, message):
    with pytest.raises(opkiln.Error, match=message):
        read(RELU6.replace(old, new))


def test_a_range_end_is_no_key(read):
    with pytest.raises(opkiln.Error, match="min_x is an input of the built function"):
        read('format = 1\n[ops.sum]\nop = "quantized_add"\nshape = [4]\nmin_x = 0.0')


def test_every_bad_table_is_reported_at_once(read):
    with pytest.raises(opkiln.Error, match=r"(?s)\[ops.relu6\].*\[ops.pool\]"):
        read((RELU6 + POOL).replace("input_stride", "stride"))


def test_files_that_are_no_list(read, tmp_path):
    with pytest.raises(opkiln.Error, match="save it as UTF-8"):
        read(RELU6.encode("utf-16"))
    with pytest.raises(opkiln.Error, match="cannot read"):
        read_list(tmp_path / "missing.toml")


def test_the_benchmark_list_is_valid():
    operators = read_list(Path(__file__).parents[2] / "benchmarks" / "ops.toml")
    assert {operator.op for operator in operators} == {"add", "clamp", "global_average_pool", "hardswish", "split"}
