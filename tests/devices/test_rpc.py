"""--tracker and --key against a real tracker and two real servers."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.specimens import X, call_of, wait_until, waiting_call, waiting_process
from support.sshd import free_port

from opkiln.cli import main
from opkiln.errors import Error, InvalidArgument
from opkiln.targets import host
from opkiln.targets.machines import X86_64
from opkiln.targets.runners import Crashed, DeviceLost, TimedOut, Timing, open_runner, remote
from opkiln.targets.runners.base import DEFAULT_TIME_LIMIT
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain


@pytest.fixture
def runner(farm, specimens):
    if missing := 2 - farm.count("boards"):
        farm.add_servers("boards", missing)
    with open_runner(specimens[0], tracker=farm.address, key="boards") as opened:
        yield opened


def server_of(process_id):
    """The server's process leads the group of all that it starts."""
    return os.getpgid(process_id)


def test_runs_and_times(runner, specimens):
    x = np.random.default_rng(0).random(300_000, np.float32)
    (result,) = runner.run(specimens[1], [call_of("twice", x)], Timing(2, 0.001, 0.001))
    np.testing.assert_array_equal(result.outputs[0], 2 * x)
    assert len(result.seconds) == 2
    assert (runner.processor_name, runner.concurrency, runner.lost) == (host.host_processor().name, 2, [])


def test_everything_listens_on_loopback_only(runner):
    listening = [
        connection.laddr.ip
        for child in psutil.Process().children()
        if "rpc" in child.cmdline()
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 3


def test_bad_code_costs_no_device_and_is_not_tried_again(runner, specimens):
    with pytest.raises(Crashed, match="wrote to byte 0 of input 0"):
        runner.run(specimens[1], [call_of("writes_input")])
    with pytest.raises(TimedOut):
        runner.run(specimens[1], [call_of("hangs")], time_limit=0.1)
    assert (runner.concurrency, runner.lost) == (2, [])


def test_more_jobs_than_devices_wait_their_turn(runner, specimens):
    with ThreadPoolExecutor(5) as pool:
        results = pool.map(lambda k: runner.run(specimens[1], [call_of("twice", k * X)])[0].outputs[0], range(5))
    np.testing.assert_array_equal(list(results), 2 * np.outer(range(5), X))


def test_a_silent_device_has_its_job_run_elsewhere(runner, specimens, tmp_path, monkeypatch):
    assert runner.processor_name
    monkeypatch.setattr(remote, "GRACE_SECONDS", 5 - DEFAULT_TIME_LIMIT)  # the host gives up after 5 s
    with ThreadPoolExecutor() as pool:
        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "log")])
        frozen = server_of(waiting_process(tmp_path / "log"))
        os.killpg(frozen, signal.SIGSTOP)  # like a loss of power, this closes no connection
        try:
            np.testing.assert_array_equal(job.result()[0].outputs[0], [0, 1, 2])
        finally:
            os.killpg(frozen, signal.SIGKILL)
    wait_until(lambda: runner.concurrency == 1, "the tracker to notice")
    assert "gave no answer" in runner.lost[0]


def test_servers_outlive_a_client_that_is_killed(farm, runner, specimens, tmp_path):
    client = (
        "import pickle, sys; from opkiln.targets.runners import open_runner;"
        "toolchain, harness, call = pickle.load(sys.stdin.buffer);"
        "open_runner(toolchain, tracker=sys.argv[1], key='boards').run(harness, [call])"
    )
    with subprocess.Popen([sys.executable, "-c", client, farm.address], stdin=subprocess.PIPE) as process:
        process.stdin.write(pickle.dumps((*specimens, waiting_call(tmp_path / "log"))))
        process.stdin.close()
        orphan = waiting_process(tmp_path / "log")
        process.kill()
    os.kill(orphan, signal.SIGALRM)  # what its own time limit would do
    with ThreadPoolExecutor() as pool:
        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "second")])
        holder = waiting_process(tmp_path / "second")
        runner.run(specimens[1], [call_of("twice")])  # needs the other device
        os.kill(holder, signal.SIGALRM)
        with pytest.raises(TimedOut):
            job.result()
    assert runner.concurrency == 2


@pytest.mark.needs("arm64-neon", "x86-avx2")
def test_a_device_of_another_architecture(farm, runner):
    foreign = "arm64-neon" if host.host_processor().architecture == X86_64 else "x86-avx2"
    wrong = open_runner(Toolchain.find(resolve_target(foreign)), tracker=farm.address, key="boards")
    with pytest.raises(Error, match=f"cannot load code for the target {foreign}"):
        wrong.processor_name  # noqa: B018
    assert wrong.lost == []


def test_an_unknown_key_lists_the_known_ones(farm, runner, specimens):
    with pytest.raises(DeviceLost, match=r"no device under the key 'bords' \(it has devices under boards\)"):
        open_runner(specimens[0], tracker=farm.address, key="bords")


def test_a_killed_device_has_its_job_run_elsewhere_until_none_is_left(farm, runner, specimens, tmp_path):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "log")])
        os.killpg(server_of(waiting_process(tmp_path / "log")), signal.SIGKILL)
        np.testing.assert_array_equal(job.result()[0].outputs[0], [0, 1, 2])
        assert len((tmp_path / "log").read_text().split()) == 2
        assert len(runner.lost) == 1
        wait_until(lambda: runner.concurrency == 1, "the tracker to notice")

        job = pool.submit(runner.run, specimens[1], [waiting_call(tmp_path / "last")])
        os.killpg(server_of(waiting_process(tmp_path / "last")), signal.SIGKILL)
        with pytest.raises(DeviceLost, match="no device under the key 'boards'"):
            job.result()


def test_no_tracker(specimens):
    with pytest.raises(DeviceLost, match=r"no TVM RPC tracker answers at 127\.0\.0\.1:\d+: Connection refused"):
        open_runner(specimens[0], tracker=f"127.0.0.1:{free_port()}", key="boards")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tracker": "127.0.0.1:9190"}, "go together"),
        ({"key": "boards"}, "go together"),
        ({"tracker": "127.0.0.1", "key": "boards"}, "give HOST:PORT"),
        ({"tracker": "127.0.0.1:70000", "key": "boards"}, "give HOST:PORT"),
        ({"tracker": "127.0.0.1:9190", "key": "boards", "ssh": "board"}, "give one of them"),
    ],
)
def test_bad_flags(specimens, options, message):
    with pytest.raises(InvalidArgument, match=message):
        open_runner(specimens[0], **options)


def test_services_that_cannot_start_say_why(farm, capsys):
    interrupt = signal.getsignal(signal.SIGINT)
    assert main(["rpc", "tracker", "--port", farm.address.rpartition(":")[2]]) == 2
    assert main(["rpc", "server", "--tracker", farm.address, "--key", "two words"]) == 2
    assert main(["rpc", "server", "--tracker", f"127.0.0.1:{free_port()}", "--key", "boards"]) == 2
    signal.signal(signal.SIGINT, interrupt)
    lines = capsys.readouterr().err.splitlines()
    for line, cause in zip(lines, ["the port is in use", "only letters", "no TVM RPC tracker answers"], strict=True):
        assert cause in line
