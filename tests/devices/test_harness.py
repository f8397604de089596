"""The harness runs right code, and catches each kind of wrong code, natively and under QEMU and Wine."""

import numpy as np
import pytest
from support.specimens import X, call_of, link_specimens
from support.windows import MINGW, NEEDS_WINE

from opkiln.errors import Error, InvalidArgument
from opkiln.targets import host
from opkiln.targets.runners import (
    Crashed,
    Entry,
    Invocation,
    NativeRunner,
    QemuRunner,
    TimedOut,
    Timing,
    open_runner,
    run_guarded,
)


@pytest.fixture(scope="module", params=["x86-sse2", "arm64-neon", "armv7-neon", pytest.param(MINGW, marks=NEEDS_WINE)])
def runner_and_harness(request, tmp_path_factory):
    if request.param == MINGW:
        request.getfixturevalue("wine")
        toolchain, harness = link_specimens(tmp_path_factory.mktemp("with space é"), "x86-sse2", MINGW)
        return open_runner(toolchain), harness
    toolchain, harness = link_specimens(tmp_path_factory.mktemp("with space é"), request.param)
    runner = open_runner(toolchain)
    assert isinstance(runner, NativeRunner) == (harness.architecture == host.host_processor().architecture)
    return runner, harness


@pytest.fixture
def native(specimens):
    return specimens[1]


@pytest.mark.parametrize("size", [0, 1, 1023, 1024, 5000])
def test_right_code_passes_every_guard(runner_and_harness, size):
    x = np.arange(size, dtype=np.float32)
    (result,) = run_guarded(*runner_and_harness, [call_of("twice", x)])
    assert result.status == 0
    np.testing.assert_array_equal(result.outputs[0], 2 * x)


def test_strides_are_kept(runner_and_harness):
    x, y = np.arange(18, dtype=np.float32)[::3], np.empty(12, np.float32)[::2]
    (result,) = run_guarded(*runner_and_harness, [Invocation("every_other_run", [x], [y], [6])])
    np.testing.assert_array_equal(result.outputs[0], x)
    with pytest.raises(Crashed, match="between the rows"):
        run_guarded(*runner_and_harness, [Invocation("twice_run", [X], [y], [6])])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("reads_after", "touched byte 24 of input 0, which has 24 bytes"),
        ("reads_before", "touched byte -4 of input 0"),
        ("writes_after", "touched byte 24 of output 0"),
        ("writes_input", "wrote to byte 0 of input 0"),
        ("overruns_workspace", "touched byte 64 of the workspace"),
        ("needs_alignment", "ended by (signal|the exception)"),
        ("skips_last", "left part of output 0 unwritten"),
        ("trusts_workspace", "memory that it had not set"),
        ("refuses_late", "although it returned the status 2"),
    ],
)
def test_wrong_code_is_caught_and_named(runner_and_harness, name, message):
    with pytest.raises(Crashed, match=f"{name}_run .*{message}") as caught:
        run_guarded(*runner_and_harness, [call_of("twice"), call_of(name)])
    assert caught.value.call == 1


def test_a_write_beside_an_aligned_buffer_is_caught_by_its_poison(runner_and_harness):
    runner, harness = runner_and_harness
    with pytest.raises(Crashed, match="wrote to byte 24 of output 0"):
        runner.run(harness, [call_of("writes_after")])


def test_a_status_is_handed_back(runner_and_harness):
    assert [result.status for result in run_guarded(*runner_and_harness, [call_of("refuses"), call_of("twice")])] == [
        2,
        0,
    ]


def test_unsupported_code_is_never_entered(runner_and_harness):
    runner, harness = runner_and_harness
    with pytest.raises(InvalidArgument, match="lacks instructions"):
        runner.run(harness, [call_of("too_new")])


def test_a_hang_ends_at_the_time_limit(runner_and_harness):
    runner, harness = runner_and_harness
    with pytest.raises(TimedOut, match=r"within 0\.2 s"):
        runner.run(harness, [call_of("hangs")], time_limit=0.2)


def test_each_call_gets_a_time_for_each_round(native):
    results = NativeRunner().run(native, [call_of("twice"), call_of("refuses")], Timing(3, 0.001, 0.001))
    assert [len(result.seconds) for result in results] == [3, 3]
    assert all(seconds > 0 for result in results for seconds in result.seconds)
    np.testing.assert_array_equal(results[0].outputs[0], 2 * X)


def test_timing_under_qemu_is_refused_with_the_reason(native):
    with pytest.raises(InvalidArgument, match=r"measure the emulator.*--ssh"):
        QemuRunner().run(native, [call_of("twice")], Timing())


@pytest.mark.needs("qemu")
def test_an_unknown_qemu_model_is_named(native):
    with pytest.raises(Error, match="no-such-core"):
        QemuRunner("no-such-core").run(native, [call_of("twice")])


def test_missing_qemu_names_its_package(native, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Error, match="apt install qemu-user"):
        QemuRunner().run(native, [call_of("twice")])


def test_a_manifest_cannot_put_code_into_the_harness():
    with pytest.raises(InvalidArgument, match="not a C name"):
        Entry("net_run(); int other", "net_workspace_bytes", "net_supported", 0, 0)
