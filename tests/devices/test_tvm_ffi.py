"""--export tvm-ffi, called through TVM and through TVM-FFI alone."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.functions import add_ramp_twice, build_functions, ramp

from opkiln.cli import main

OPERATORS = """
format = 1
[ops.rows]
op = "clamp"
dtype = "float32"
shape = ["batch", 4]
input_stride = 6
min = 0.0
max = 6.0
[ops.add]
op = "quantized_add"
shape = [5]
"""
AWKWARD_NAME = 'x "%s\\ ??/ é\n*/'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    module = build_functions(lambda machine: [add_ramp_twice(machine, ports=(AWKWARD_NAME, "y"))], tvm_ffi=True)
    module.save(folder)
    (folder / "ops.toml").write_text(OPERATORS)
    assert main(["build", str(folder / "ops.toml"), "-o", str(folder), "--export", "tvm-ffi"]) == 0
    return folder


@pytest.fixture(scope="module")
def net(folder):
    return tvm_ffi.load_module(str(folder / "libnet_tvm_ffi.so"))


@pytest.fixture(scope="module")
def ops(folder):
    return tvm_ffi.load_module(str(folder / "libops_tvm_ffi.so"))


def test_tvm_loads_it_and_passes_its_own_tensors(folder):
    module = tvm.runtime.load_module(str(folder / "libnet_tvm_ffi.so"))
    x, y = tvm.runtime.tensor(ramp(64)), tvm.runtime.empty((64,), "float32")
    module(x, y)
    np.testing.assert_array_equal(y.numpy(), 3 * ramp(64))
    assert module.time_evaluator("net_run", tvm.cpu(), number=2)(x, y).mean > 0


def test_threads_may_call_at_once(net):
    def call(k):
        y = np.empty(64, np.float32)
        net.net_run(k * ramp(64), y)
        return y

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, range(200))), np.outer(range(2, 202), ramp(64)))


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_run_time_dimensions_come_from_the_tensors(ops, batch):
    x, y = (ramp(batch * 6).reshape(batch, 6) - 2)[:, :4], np.empty((batch, 4), np.float32)
    ops.ops_rows_run(x, y)
    np.testing.assert_array_equal(y, np.clip(x, 0, 6))


def test_each_mismatch_is_named_and_nothing_is_written(net):
    x, y = ramp(64), np.zeros(64, np.float32)
    for arguments, kind, message in [
        ((x,), TypeError, "got 1 arguments for net_run"),
        ((1.5, y), TypeError, r"input 'x \"%s.*\?\?/.* must be a DLPack tensor"),
        ((x.astype(np.float64), y), TypeError, r"float32\[64\]\) was given another element type"),
        ((x.view(np.int32), y), TypeError, "another element type"),
        ((x.reshape(8, 8), y), ValueError, "was given 2 axes"),
        ((x, y[:63]), ValueError, "output 'y' .* was given the size 63 on axis 0"),
        ((ramp(128)[::2], y), ValueError, "must be contiguous, but has the stride 2 on axis 0"),
        ((x[::-1], y), ValueError, "has the stride -1"),
        ((y, y), ValueError, "output 'y' .* overlaps input"),
    ]:
        with pytest.raises(kind, match=message):
            net.net_run(*arguments)
    assert not y.any()


def test_strides_and_dimensions_must_agree(ops):
    x = ramp(18).reshape(3, 6)[:, :4]
    with pytest.raises(ValueError, match="has the stride 4 on axis 0"):
        ops.ops_rows_run(x.copy(), x.copy())
    with pytest.raises(ValueError, match="was given the size 2 on axis 0"):
        ops.ops_rows_run(x, x[:2].copy())


def test_a_status_becomes_an_error(ops):
    x, ranges = np.zeros(5, np.uint8), [np.array(value, np.float32) for value in (0, np.nan, 0, 1)]
    outputs = [np.empty(5, np.int32), np.empty((), np.float32), np.empty((), np.float32)]
    with pytest.raises(RuntimeError, match="ops_add_run returned OPKILN_BAD_ARGUMENT"):
        ops.ops_add_run(x, x, *ranges, *outputs)


def test_the_module_itself_stays_free_of_tvm(folder):
    def symbols(name):
        return subprocess.run(["nm", "-D", folder / name], capture_output=True, text=True, check=True).stdout

    assert "tvm" not in symbols("libnet.so").lower()
    exported = [line.split()[-1] for line in symbols("libnet_tvm_ffi.so").splitlines() if " T " in line]
    assert exported == ["__tvm_ffi_main", "__tvm_ffi_net_run"]
