"""`opkiln tune` with real compilers and processes: faulty candidates, kills, and other devices."""

import os
import signal
import time
from collections import Counter
from dataclasses import replace

import pytest
from support.networks import convolutions
from support.rpc_farm import Farm
from support.specimens import wait_until
from support.sshd import running_sshd
from support.tuning import (
    CPU_FAMILIES,
    choice,
    keep_few_candidates,
    lines_of,
    saved,
    sites_in,
    start_tune,
    tamper,
    tuning_file,
)

from opkiln.cli import main
from opkiln.codegen.workers import compile_each
from opkiln.schedules.cpu import native
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.targets.host import host_processor
from opkiln.targets.runners.rpc import RpcRunner
from opkiln.tuning import subjects
from opkiln.tuning_file.records import kernel_key

AMPLE = "3000"  # seconds; these searches end when their few candidates have been tried


def tune(source, path, *flags):
    return main(["tune", str(source), "-o", str(path), "--seconds", AMPLE, *flags])


def results_of(path, site):
    own = (line for line in lines_of(path) if line["kernel"] == kernel_key(site.kernel) and line["result"] != "chosen")
    return {type(site.kernel.knobs)(**line["knobs"]): line["result"] for line in own}


def code(site, rank):
    return replace(site.kernel, knobs=site.untried[rank])


def test_faulty_candidates_are_recorded_and_a_right_one_wins(model, sites, tmp_path, monkeypatch, capsys):
    def refuse():
        raise ValueError("no such schedule")

    site, path = sites["mix"], tmp_path / "t.jsonl"
    faults = [
        ("crashed", "*(volatile int *)0 = 1;"),
        ("hung", "for (;;) y[0] = 0;"),
        ("wrong", "y[5] += 0.01f;"),
        ("crashed", "y[-1] = 0;"),
        ("uncompilable", refuse),
        ("uncompilable", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    ]
    keep_few_candidates(monkeypatch, [ProductTiles], len(faults) + 1)
    keep_few_candidates(monkeypatch, set(CPU_FAMILIES) - {ProductTiles}, 0)
    # The default is made many times slower, so that the right candidate wins on any machine.
    slow = {site.kernel: "for (volatile int i = 0; i < 300000; i++);"}
    tamper(monkeypatch, tmp_path, slow | {code(site, rank): after for rank, (_, after) in enumerate(faults)})
    assert tune(model, path) == 0
    right = site.untried[len(faults)]
    assert results_of(path, site) == {site.untried[i]: result for i, (result, _) in enumerate(faults)} | {
        right: "timed"
    }
    (chosen,) = [
        line for line in lines_of(path) if (line["kernel"], line["result"]) == (kernel_key(site.kernel), "chosen")
    ]
    assert chosen["knobs"] == vars(right)
    printed = capsys.readouterr()
    assert "final race" in printed.out and "no such schedule" in printed.err


def test_a_fault_that_shows_only_in_the_whole_is_found_by_halving(model, sites, few_candidates, tmp_path, monkeypatch):
    monkeypatch.setattr(subjects.Subject, "inner_jobs", lambda self: [])
    mix, spatial, path = sites["mix"], sites["spatial"], tmp_path / "t.jsonl"
    tamper(monkeypatch, tmp_path, {code(mix, 0): "y[5] += 1;", code(spatial, 1): "__builtin_trap();"})
    assert tune(model, path) == 0
    assert results_of(path, mix) == {mix.untried[0]: "wrong", mix.untried[1]: "timed"}
    assert results_of(path, spatial) == {spatial.untried[0]: "timed", spatial.untried[1]: "crashed"}


def test_wrong_defaults_are_not_tuned(model, sites, tmp_path, monkeypatch, capsys):
    tamper(monkeypatch, tmp_path, {sites["mix"].kernel: "y[5] += 1;"})
    assert tune(model, tmp_path / "t.jsonl") == 1
    assert "even untuned" in capsys.readouterr().err and not lines_of(tmp_path / "t.jsonl")


def test_a_compiler_that_hangs_is_ended(sites, tmp_path, monkeypatch):
    kernel = code(sites["mix"], 0)
    tamper(monkeypatch, tmp_path, {kernel: lambda: time.sleep(3000)})
    ((_, error),) = compile_each(native.compile_kernel, [(kernel, "k")], 1, patience=0.2)
    assert str(error) == "the compiler took over 0.2 s"


def test_the_run_ends_when_its_time_is_up_whatever_it_waits_for(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(subjects.Subject, "functions", lambda *_: time.sleep(3000))
    assert main(["tune", str(model), "-o", str(tmp_path / "t.jsonl"), "--seconds", "0.5"]) == 0
    assert "give more with --seconds" in capsys.readouterr().out
    assert (tmp_path / "t.jsonl").read_bytes() == b""
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_kill_and_ctrl_c_lose_nothing_and_a_rerun_tries_nothing_twice(model, tmp_path):
    path, kept = tmp_path / "new folder" / "t.jsonl", []
    for stop, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        options = {"start_new_session": True, "env": os.environ | {"TMPDIR": str(tmp_path)}}
        with start_tune(model, "-o", path, "--seconds", AMPLE, **options) as process:
            while len(lines_of(path)) <= len(kept):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            seen = lines_of(path)
            os.killpg(process.pid, stop)
            _, errors = process.communicate()
        assert process.returncode == status and "Traceback" not in errors, errors
        assert seen[: len(kept)] == kept
        kept = lines_of(path)
        assert kept[: len(seen)] == seen
        with path.open("ab") as file:
            file.write(b'{"format":1,"ker')
    assert "the same command goes on" in errors and "torn" in errors
    assert {line["result"] for line in kept} == {"timed"}
    assert max(Counter((line["kernel"], str(line["knobs"])) for line in kept).values()) == 1


def test_a_rerun_takes_back_a_choice_that_has_become_wrong(model, sites, few_candidates, tmp_path, monkeypatch, capsys):
    done = [
        choice(site, rank, result="timed", ratio=2) for site in sites_in(model) for rank in range(len(site.untried))
    ]
    path = tuning_file(tmp_path / "t.jsonl", *done, choice(sites["mix"]), choice(sites["spatial"], default="older"))
    tamper(monkeypatch, tmp_path, {code(sites["mix"], 0): "y[0] = 99;"})
    assert tune(model, path) == 0
    added = [(line["result"], line["knobs"]) for line in lines_of(path)[len(done) + 2 :]]
    assert added == [("wrong", vars(sites["mix"].untried[0])), ("chosen", vars(sites["mix"].kernel.knobs))]
    printed = capsys.readouterr()
    assert f"{len(done)} of them in earlier runs" in printed.out and "1 stale" in printed.err


def test_bands_are_tuned_inside_the_model(tmp_path, monkeypatch):
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 0)
    source, path = saved(convolutions(96), tmp_path / "large.onnx"), tmp_path / "t.jsonl"
    (chain,) = [site for site in sites_in(source) if site.is_chain]
    assert tune(source, path) == 0
    assert results_of(path, chain) == dict.fromkeys(chain.untried, "timed") != {}


def test_every_candidate_of_an_operator_list_is_right(tmp_path):
    (source := tmp_path / "ops.toml").write_text(
        'format = 1\n[ops.swish]\nop = "hardswish"\ndtype = "float32"\nshape = ["rows", 333]\n'
        '[ops.means]\nop = "global_average_pool"\ndtype = "float32"\nshape = [2, 49, 100]\n'
    )
    path = tmp_path / "t.jsonl"
    assert tune(source, path) == 0
    trials = Counter((line["family"], line["result"]) for line in lines_of(path) if line["result"] != "chosen")
    assert trials == {("vectors", "timed"): 7, ("column_reduction", "timed"): 5}
    line = lines_of(path)[0]
    path.write_text(path.read_text().split("\n")[0].replace('"timed"', '"chosen"'))
    assert main(["build", str(source), "-o", str(tmp_path / "o"), "--tuning", str(path), "--dump", str(tmp_path)]) == 0
    knobs = ", ".join(f"{name}={value}" for name, value in line["knobs"].items())
    assert any(line["family"] in (text := file.read_text()) and knobs in text for file in tmp_path.glob("*.tir"))


@pytest.mark.needs("ssh", "sshd")
def test_over_ssh(model, few_candidates, tmp_path, tmp_path_factory, monkeypatch):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as board:
        monkeypatch.setenv("PATH", str(board.bin), prepend=os.pathsep)
        assert tune(model, tmp_path / "t.jsonl", "--ssh", "board") == 0
        wait_until(lambda: not any(board.temporary.iterdir()), "the device's folders to be removed")
    lines = lines_of(tmp_path / "t.jsonl")
    assert {line["result"] for line in lines} - {"chosen"} == {"timed"}
    assert {line["processor"] for line in lines} == {host_processor().name}


def test_a_device_that_dies_has_its_trials_run_elsewhere(model, tmp_path, monkeypatch, capsys):
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 2)
    path, session, used = tmp_path / "t.jsonl", RpcRunner._session, []
    with Farm(tmp_path) as farm:
        servers = {int(server.args[-1]): server for server in farm.add_servers("pair", 2)}

        def kill_the_first_to_hold_trials(self, lease, script, payload, patience):
            """Trials, unlike the jobs that come before them, have a short time limit."""
            used.append(lease.address.port)
            if patience < 90 and payload and len(set(used)) == 2 and farm.count("pair") == 2:
                farm.kill(servers[lease.address.port])
                wait_until(lambda: farm.count("pair") == 1, "the tracker to notice")
            return session(self, lease, script, payload, patience)

        monkeypatch.setattr(RpcRunner, "_session", kill_the_first_to_hold_trials)
        assert tune(model, path, "--tracker", farm.address, "--key", "pair") == 0
        assert farm.count("pair") == 1
    assert "its trials were run again" in capsys.readouterr().err
    for site in sites_in(model):
        assert results_of(path, site) == dict.fromkeys(site.untried, "timed")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        pytest.param(["--target", "armv7-neon"], "measure the emulator", marks=pytest.mark.needs("armv7-neon")),
        (["--target", "cuda", "--tracker", "127.0.0.1:1", "--key", "k"], "not with --tracker"),
        (["--key", "pi"], "go together"),
        (["--report", "t.jsonl"], "named twice"),
        (["--report", "."], "a folder"),
    ],
)
def test_refusals_leave_no_file(model, tmp_path, monkeypatch, capsys, flags, reason):
    monkeypatch.chdir(tmp_path)
    assert tune(model, "t.jsonl", *flags) == 2
    assert reason in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "2m"])
def test_seconds_must_be_a_positive_number(model, tmp_path, capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", str(model), "-o", str(tmp_path / "t.jsonl"), f"--seconds={seconds}"])
    assert "not a number of seconds" in capsys.readouterr().err
