"""What the launcher promises, and that the fibers catch the faults that they are there for."""

import gc
import weakref
from argparse import Namespace

import numpy as np
import pytest
from support.core_operators import build_operators
from support.gpu import build_graphs, run_poisoned
from support.gpu_layers import layers
from support.random_graphs import assert_same_outputs

import opkiln
from opkiln.codegen.importers.core import Clamp, HardSwish, QuantizedAdd
from opkiln.runtime.arguments import bind
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.module import library_of
from opkiln.targets.cuda_driver import Stream

CLAMP, ADD = Clamp(name="clamp", shape=("n",), min=-1.0, max=2.0), QuantizedAdd(name="add", shape=("n",))
TABLE = HardSwish(name="table", dtype="int8", shape=("n",), input_scale=0.1, output_scale=0.05)
X = np.linspace(-3, 3, 4099, dtype=np.float32)


@pytest.fixture(scope="module")
def module(shim):
    return build_operators([CLAMP, ADD, TABLE], "cuda")


def staged(module, stream, function, feeds):
    (signature,) = (each for each in module.functions if each.name == function)
    arguments = bind(signature, feeds)
    return StagedCall(library_of(module), stream, signature, arguments), arguments.outputs


def test_only_the_first_call_in_a_context_waits(shim, module):
    shim.reset_device()
    feeds = TABLE.pinned({"n": 999}).sample_inputs(np.random.default_rng(0))
    with library_of(module).stream() as stream:
        call, (y,) = staged(module, stream, "table", feeds)
        counts = [shim.blocking_calls]
        for _ in range(3):
            call.enqueue()
            counts.append(shim.blocking_calls)
        call.finish()
    assert counts[0] < counts[1] == counts[2] == counts[3]
    np.testing.assert_array_equal(y, TABLE.pinned({"n": 999}).reference(feeds)["y"])


def test_the_first_call_loads_the_kernels_of_every_function_and_size(shim, module):
    shim.reset_device()
    module(X, function="clamp")
    for function, x in (("clamp", X[:3]), ("table", X.astype(np.int8))):
        with library_of(module).stream() as stream:
            call, _ = staged(module, stream, function, {"x": x})
            before = shim.blocking_calls
            call.enqueue()
            assert shim.blocking_calls == before
            call.finish()


def test_the_first_call_after_a_reset_can_be_captured(shim, module):
    module(X, function="clamp")
    shim.reset_device()
    with library_of(module).stream() as stream:
        call, (y,) = staged(module, stream, "clamp", {"x": X})
        call.poison()
        with stream.captured(call.enqueue) as replay:
            call.finish()
            assert np.isnan(y).all()
            replay()
            call.finish()
    np.testing.assert_array_equal(y, X.clip(-1, 2))


def test_garbage_that_holds_device_memory_does_not_void_a_capture(module):
    with library_of(module).stream() as stream:
        call, (y,) = staged(module, stream, "clamp", {"x": X})
        other = Stream(stream.device)
        other.buffer("held", 64)

        def enqueue():
            cycle = Namespace()
            weakref.finalize(cycle, other.close)
            cycle.itself = cycle
            del cycle
            assert [[] for _ in range(2 * gc.get_threshold()[0])]  # enough to start a collection
            call.enqueue()

        with stream.captured(enqueue) as replay:
            replay()
            call.finish()
        gc.collect()
    np.testing.assert_array_equal(y, X.clip(-1, 2))


@pytest.mark.parametrize(("shift", "vectors"), [(0, X.size // 4), (1, 0), (4, X.size // 4)])
def test_aligned_tensors_move_in_128_bits(shim, module, shift, vectors):
    before = shim.wide_accesses
    run_poisoned(module, {"x": X}, "clamp", shift)
    assert shim.wide_accesses - before == 2 * vectors


def test_an_invalid_range_is_reported_and_no_output_is_written(module):
    feeds = ADD.pinned({"n": 50}).sample_inputs(np.random.default_rng(0))
    with library_of(module).stream() as stream:
        call, _ = staged(module, stream, "add", feeds | {"max_y": np.float32(np.nan)})
        call.poison()
        call.enqueue()
        with pytest.raises(opkiln.Error, match="OPKILN_BAD_ARGUMENT"):
            call.finish()
        for number, size in ((6, 200), (7, 4), (8, 4)):
            assert (stream.download(stream.buffer(number, size), size) == 0xFF).all()
    assert_same_outputs(module.run(feeds, function="add"), ADD.pinned({"n": 50}).reference(feeds))


@pytest.mark.parametrize(
    ("layer", "edit", "fault"),
    [
        ("residual_float32", "0,/__syncthreads();/s///", "shared memory"),
        ("deep_int8", "/^ *await_copies<[0-9]>();/d", "before its copy has been waited for"),
        ("deep_int8", "s/await_copies<[0-9]>/await_copies<7>/", "before its copy has been waited for"),
        ("deep_int8", "/await_copies<[0-9]>();/{n;d}", "shared memory"),
        ("deep_int8", r"s/most, shared_bytes/most, 16/", "outside the device's limits"),
        ("softmax_float32", "s/__syncthreads();//", "shared memory"),
        ("softmax_float32", "s/__syncthreads();/if (threadIdx.x == 5) return; &/", "same barrier"),
        ("tail_float32", r"s/threadIdx.x) < 3)/threadIdx.x) < 4)/", "outside every buffer"),
        ("tail_float32", r"s/% bytes == 0/% 4 == 0/", "misaligned"),
        ("tail_float32", r"s/(((int)blockIdx.x) == 0) && //", "race for global"),
    ],
)
def test_a_planted_fault_is_caught(shim, monkeypatch, layer, edit, fault):
    graph, feeds = layers()[layer]
    monkeypatch.setenv("SHIM_EDIT", edit)
    broken = build_graphs({layer: graph})
    with pytest.raises(opkiln.Error, match=f"OPKILN_DEVICE_ERROR.*{fault}"):
        for shift in (0, 1):
            run_poisoned(broken, feeds, shift=shift)
