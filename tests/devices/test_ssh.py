"""--ssh against a real sshd."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support.specimens import X, call_of, wait_until, waiting_call, waiting_process

from opkiln.errors import InvalidArgument
from opkiln.targets import host
from opkiln.targets.machines import AARCH64, X86_64
from opkiln.targets.runners import Crashed, DeviceLost, TimedOut, Timing, open_runner


@pytest.fixture
def runner(board, specimens):
    with open_runner(specimens[0], ssh="board") as opened:
        yield opened
    wait_until(lambda: not any(board.temporary.iterdir()), "the device's temporary files to go")
    wait_until(lambda: not psutil.Process(board.process.pid).children(), "the connection to close")


def test_runs_and_times_over_one_login(runner, board, specimens):
    x = np.random.default_rng(0).random(300_000, np.float32)
    (result,) = runner.run(specimens[1], [call_of("twice", x)], Timing(2, 0.001, 0.001))
    np.testing.assert_array_equal(result.outputs[0], 2 * x)
    assert len(result.seconds) == 2
    assert (runner.processor_name, runner.concurrency) == (host.host_processor().name, 1)
    assert len(psutil.Process(board.process.pid).children()) == 1


def test_a_crash_or_a_hang_is_named_and_costs_only_its_job(runner, specimens):
    with pytest.raises(Crashed, match="writes_input_run crashed on board: it wrote to byte 0 of input 0"):
        runner.run(specimens[1], [call_of("writes_input")])
    with pytest.raises(TimedOut, match="on board"):
        runner.run(specimens[1], [call_of("hangs")], time_limit=0.1)
    np.testing.assert_array_equal(runner.run(specimens[1], [call_of("twice")])[0].outputs[0], 2 * X)


def test_a_program_that_the_device_kills(runner, specimens, tmp_path):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "log")])
        psutil.Process(waiting_process(tmp_path / "log")).kill()
        with pytest.raises(Crashed, match="signal 9 on board; the machine may be out of memory"):
            job.result()


def test_a_connection_lost_during_a_job(runner, board, specimens, tmp_path):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "log")])
        orphan = psutil.Process(waiting_process(tmp_path / "log"))
        for process in psutil.Process(board.process.pid).children(recursive=True):
            if process.name().startswith("sshd"):
                process.kill()
        with pytest.raises(DeviceLost, match="connection to board failed or was lost"):
            job.result()
    orphan.send_signal(14)  # what its own time limit would do


def test_an_unreachable_device(board, specimens):
    with open_runner(specimens[0], ssh="switched-off") as runner, pytest.raises(DeviceLost, match="refused"):
        runner.run(specimens[1], [call_of("twice")])


def test_code_for_another_architecture_is_not_sent(runner, specimens):
    foreign = AARCH64 if specimens[1].architecture == X86_64 else X86_64
    with pytest.raises(InvalidArgument, match=f"is {foreign} code, but the processor on board is"):
        runner.run(replace(specimens[1], architecture=foreign), [call_of("twice")])


@pytest.mark.parametrize("text", ["", "-v", "board -p 22", "board\n"])
def test_a_host_is_never_an_option(specimens, text):
    with pytest.raises(InvalidArgument, match="is not a host"):
        open_runner(specimens[0], ssh=text)
