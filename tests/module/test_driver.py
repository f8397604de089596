"""The C function, called as a C program would call it."""

import ctypes
import json

import numpy as np
import pytest
from support.compiled import run_all_fenced
from support.functions import LARGE, build_functions, every_kind_of_step, ramp

import opkiln
from opkiln.codegen.status import Status
from opkiln.runtime.module import files_of, manifest_of
from opkiln.runtime.native import Context
from opkiln.runtime.state import aligned_bytes

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int32)


@pytest.fixture(scope="module")
def library(steps_folder):
    library = ctypes.CDLL(str(steps_folder / "libnet.so"))
    for name in ("small", "large", "bands", "rows", "setup"):
        getattr(library, f"net_{name}_workspace_bytes").restype = ctypes.c_size_t
    return library


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def unset(*shape):
    return np.full(shape, np.nan, np.float32)


def context_of(threads, parallel_for, struct_size=None):
    callback = PARALLEL_FOR(parallel_for)
    size = ctypes.sizeof(Context) if struct_size is None else struct_size
    context = Context(size, threads, ctypes.cast(callback, ctypes.c_void_p))
    context.callback = callback  # keeps it alive
    return ctypes.byref(context)


def run_large(library, context):
    x, y = np.ones(LARGE, np.float32), unset(LARGE)
    workspace = aligned_bytes(library.net_large_workspace_bytes(64))
    assert library.net_large_run(address(x), address(y), address(workspace), context) == 0
    np.testing.assert_array_equal(y, 1 + 2 * ramp(LARGE))


@pytest.mark.parametrize("target", ["host", "arm64-neon", "armv7-neon"])
def test_every_kind_of_step_is_right_between_guard_pages_on_any_number_of_threads(target, steps_module):
    module = steps_module if target == "host" else build_functions(every_kind_of_step, target)
    rows = np.random.default_rng(0).normal(size=(29, 16)).astype(np.float32)
    s = np.float32(1 + 2**-12)  # s * s - 1 is 2^-11 if the product is rounded, and more if it is fused
    cases = [
        ("small", {"x": ramp(64)}, 3 * ramp(64)),
        ("large", {"x": ramp(LARGE)}, 3 * ramp(LARGE)),
        ("bands", {"x": rows}, 2 * rows[:-1] + 2 * rows[1:]),
        *(("rows", {"x": rows[:count]}, 2 * rows[:count]) for count in (0, 1, 29)),
        ("setup", {"x": np.zeros(16, np.float32), "s": s}, np.full(16, 2.0**-11)),
    ]
    for threads in (1, 3):
        results = run_all_fenced(module, [(function, feeds) for function, feeds, _ in cases], threads=threads)
        for (function, _, expected), outputs in zip(cases, results, strict=True):
            np.testing.assert_array_equal(outputs["y"], expected, f"{function} on {threads} threads")


def test_a_refused_call_names_its_cause_and_writes_nothing(library):
    x, y, workspace = np.ones(64, np.float32), unset(64), aligned_bytes(512)
    a, b, w, negative = address(x), address(y), address(workspace), np.full((), -1, np.float32)
    assert library.net_small_run(None, b, w, None) == Status.NULL_POINTER
    assert library.net_small_run(a, None, w, None) == Status.NULL_POINTER
    assert library.net_small_run(a, b, None, None) == Status.NULL_POINTER
    assert library.net_small_run(a, b, address(workspace[32:]), None) == Status.MISALIGNED_WORKSPACE
    assert library.net_rows_run(None, b, ctypes.c_int64(1), None, None) == Status.NULL_POINTER
    assert library.net_rows_run(a, b, ctypes.c_int64(-1), None, None) == Status.BAD_DIMENSION
    assert library.net_rows_run(a, b, ctypes.c_int64(1001), None, None) == Status.BAD_DIMENSION
    assert library.net_setup_run(a, address(negative), b, w, None) == Status.BAD_ARGUMENT
    assert np.isnan(y).all()


def test_empty_tensors_and_an_empty_workspace_may_be_null(library):
    assert library.net_rows_run(None, None, ctypes.c_int64(0), None, None) == Status.OK


def test_a_tensor_whose_size_is_worked_out_may_be_null_when_empty(tmp_path):
    (tmp_path / "ops.toml").write_text('format = 1\n[ops.a]\nop = "split"\nshape = ["n"]\naxis = 0\nnum_splits = 2\n')
    opkiln.build(tmp_path / "ops.toml").save(tmp_path)
    run = ctypes.CDLL(str(tmp_path / "libops.so")).ops_a_run
    assert run(None, None, None, ctypes.c_int64(0), None, None) != Status.NULL_POINTER
    assert run(address(x := ramp(2)), address(x), None, ctypes.c_int64(2), None, None) == Status.NULL_POINTER


def test_the_workspace_grows_by_one_scratch_for_each_thread(library, steps_folder):
    (bands,) = [f for f in json.loads((steps_folder / "net.json").read_text())["functions"] if f["name"] == "bands"]
    assert (bands["workspace_bytes"], bands["workspace_bytes_per_thread"]) == (384, 320)
    assert [library.net_bands_workspace_bytes(threads) for threads in (-1, 0, 1, 2, 5)] == [384, 384, 384, 704, 1664]


@pytest.mark.parametrize(("threads", "chunks"), [(2, 2), (3, 3), (64, 4)])
def test_a_step_is_cut_into_even_chunks_that_share_no_output(library, threads, chunks):
    x, y = np.ones(LARGE, np.float32), unset(LARGE)
    workspace, written = aligned_bytes(library.net_large_workspace_bytes(threads)), []

    def parallel_for(pool, task, argument, count):
        for index in reversed(range(count)):
            y[...] = np.nan
            task(argument, index, index % threads)
            written.append(np.flatnonzero(~np.isnan(y)))

    assert library.net_large_run(address(x), address(y), address(workspace), context_of(threads, parallel_for)) == 0
    assert len(written) == 2 * chunks
    last_step = written[chunks:][::-1]
    np.testing.assert_array_equal(np.concatenate(last_step), np.arange(LARGE))
    assert np.ptp([len(part) for part in last_step]) < 256


def test_each_chunk_keeps_to_its_own_scratch_however_large_the_pool(library):
    x, y, workspace = np.ones((29, 16), np.float32), unset(28, 16), aligned_bytes(library.net_bands_workspace_bytes(8))
    touched = []

    def parallel_for(pool, task, argument, count):
        for index in range(count):
            workspace[...] = 0xFF
            task(argument, index, 7 - index)
            touched.append({(place - 64) // 320 for place in np.flatnonzero(workspace != 0xFF)})

    assert library.net_bands_run(address(x), address(y), address(workspace), context_of(3, parallel_for)) == 0
    assert touched == [{0}, {1}, {2}]
    assert (y == 4).all()


@pytest.mark.parametrize(("threads", "struct_size"), [(1, None), (0, None), (-3, None), (4, 8), (4, 0)])
def test_a_context_with_one_thread_or_without_the_members_is_not_called(library, threads, struct_size):
    calls = []
    run_large(library, context_of(threads, lambda *arguments: calls.append(arguments), struct_size))
    assert not calls


def test_a_context_without_parallel_for_means_the_calling_thread(library):
    run_large(library, ctypes.byref(Context(ctypes.sizeof(Context), 4)))


def test_a_small_step_is_not_handed_out(library):
    x, y, workspace, calls = ramp(64), unset(64), aligned_bytes(256), []
    context = context_of(4, lambda *arguments: calls.append(arguments))
    assert library.net_small_run(address(x), address(y), address(workspace), context) == 0
    assert not calls
    np.testing.assert_array_equal(y, 3 * x)


def test_a_profiling_build_counts_time_only_for_the_calls_that_ran():
    module = build_functions(every_kind_of_step, profile=True)
    timers, library = manifest_of(module).timers, next(path for path in files_of(module) if path.name == "libnet.so")
    nanoseconds = (ctypes.c_int64 * len(timers)).in_dll(ctypes.CDLL(str(library)), "net_nanoseconds")
    module(np.ones((29, 16), np.float32), function="bands")
    counted = [timer.layers for timer, time in zip(timers, nanoseconds, strict=True) if time > 0]
    assert counted == [("double",), ("add rows",)]
