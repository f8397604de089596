"""`opkiln build`, `run` and `targets`. Most tests call `main`, as a new process would import TVM again."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.functions import ramp
from support.networks import convolutions, sum_and_product

from opkiln.cli import main

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A + 10
NAMES = {"a": "file", "b": "in/b=1:0", "total": "allow_pickle", "product": "out/product.npy"}
OLDER_HEADER = "#ifndef OPKILN_MODULE_net_H\n"
OPKILN = [sys.executable, "-m", "opkiln"]


def opkiln(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "my módule"
    folder.mkdir()
    onnx.save(sum_and_product(**NAMES), folder / "Net 1.ONNX", "protobuf")
    assert opkiln("build", folder / "Net 1.ONNX", "-o", folder) == 0
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    B.tofile("b.BIN")


def test_build_writes_the_module_beside_other_files(built):
    module_files = {"Net_1.h", "libNet_1.a", "libNet_1.so", "Net_1.json", "opkiln_pool.c", "opkiln_pool.h"}
    assert set(contents(built)) == {"Net 1.ONNX", *module_files}
    manifest = json.loads((built / "Net_1.json").read_text())
    (function,) = manifest["functions"]
    assert (manifest["format"], manifest["name"], function["symbol"], function["dims"]) == (1, "Net_1", "Net_1_run", [])
    assert function["inputs"] == [{"name": name, "dtype": "float32", "shape": [2, 3]} for name in ("file", "in/b=1:0")]


def test_run_reads_and_writes_npz_files_under_any_names(built):
    np.savez("in.npz", **{"in/b=1:0": B})
    assert opkiln("run", built, "--inputs", "in.npz", "file=a.npy", "--outputs", "new/out.npz", "--threads", 2) == 0
    with np.load("new/out.npz") as outputs:
        assert outputs.files == ["allow_pickle", "out/product.npy"]
        np.testing.assert_array_equal([*outputs.values()], [A + B, A * B])


def test_run_takes_a_file_for_each_tensor_in_order_or_by_name(built):
    assert opkiln("run", built, "--inputs", "a.npy", "b.BIN", "--outputs", "sum.bin", "product.NPY") == 0
    assert Path("sum.bin").read_bytes() == (A + B).tobytes()
    np.testing.assert_array_equal(np.load("product.NPY"), A * B)
    inputs = ["--inputs", "in/b=1:0=b.BIN", "--inputs", "a.npy"]
    assert opkiln("run", built, *inputs, "--outputs", "out/product.npy=only.npy") == 0
    np.testing.assert_array_equal(np.load("only.npy"), A * B)


def test_a_module_runs_on_threads_without_a_compiler(built, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    command = [*OPKILN, "run", built, "--inputs", "a.npy", "b.BIN", "--outputs", "out.npz", "--threads", "2"]
    subprocess.run(command, check=True)
    assert any(np.array_equal(y, A * B) for y in np.load("out.npz").values())


def test_a_raw_files_size_gives_a_run_time_dimension(steps_folder, capsys):
    command = ["run", steps_folder, "--function", "rows", "--inputs", "x.bin", "--outputs", "y.npy"]
    ramp(48).tofile("x.bin")
    assert opkiln(*command) == 0
    np.testing.assert_array_equal(np.load("y.npy"), 2 * ramp(48).reshape(3, 16))
    ramp(47).tofile("x.bin")
    assert opkiln(*command) == 2
    assert "x.bin has 188 bytes, and 'x' (float32[rows, 16]) needs a multiple of 64" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--inputs a.npy --outputs out.npz", "the input 'in/b=1:0' is missing"),
        ("--inputs a.npy b.BIN a.npy --outputs out.npz", "a.npy is a file too many"),
        ("--inputs a.npy b=b.BIN --outputs out.npz", "'b=b.BIN' starts with no input's name"),
        ("--inputs file=a.npy file=a.npy --outputs out.npz", "given twice"),
        ("--inputs a.npy missing.bin --outputs out.npz", "cannot read missing.bin: No such file"),
        ("--inputs a.npy short.bin --outputs out.npz", "short.bin has 4 bytes"),
        ("--inputs a.npy text.npy --outputs out.npz", "cannot read text.npy as a .npy file"),
        ("--inputs text.npz --outputs out.npz", "cannot read text.npz as a .npz file"),
        ("--inputs a.npy objects.npy --outputs out.npz", "cannot read objects.npy"),
        ("--inputs a.npy b.csv --outputs out.npz", "ends in .npz, .npy or .bin"),
        ("--inputs a.npy b.BIN --outputs out.npy", "there are 2 outputs"),
        ("--inputs a.npy b.BIN --outputs out.npy out.npy", "out.npy is named twice"),
        ("--inputs a.npy b.BIN --outputs out.npy ./a.npy", "a.npy is named twice, and would be written over"),
        ("--inputs a.npy b.BIN --outputs a.npy/out.npz", "a.npy is not a folder"),
        ("--inputs a.npy b.BIN --outputs out.npz --threads 0", "at least 1"),
        ("--inputs a.npy b.BIN --outputs out.npz --function f", "no function 'f'"),
    ],
)
def test_run_explains_bad_input_and_writes_nothing(built, capsys, arguments, message):
    for name in ("short.bin", "text.npy", "text.npz"):
        Path(name).write_text("1, 2")
    np.save("objects.npy", np.array([None]))
    before = contents(".")
    assert opkiln("run", built, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "missing.onnx"),
        ("junk.onnx", "junk.onnx"),
        ("a.npy", "ends in .onnx, .tflite or .toml"),
        ("net.onnx --target sparc", "unknown target 'sparc'"),
        ("net.onnx --name 2fast", "for example 'model_2fast'"),
        ("net.onnx --name features", "would hide the C library's <features.h>"),
        ("net.onnx --shape a=2xN", "not of the form"),
        ("net.onnx --shape a=2x3 --shape a=3x3", "two different shapes"),
        ("net.onnx --cc no-such-compiler", "was not found"),
        ("net.onnx --dump a.npy", "a.npy is not a folder"),
        ("net.onnx -o a.npy", "a.npy is not a folder"),
        ("net.onnx --depfile out", "it is a folder"),
        ("net.onnx --depfile net.onnx", "net.onnx is named twice"),
    ],
)
def test_build_explains_bad_input_and_leaves_the_folder_as_it_was(capsys, arguments, message):
    onnx.save(sum_and_product(), "net.onnx")
    Path("junk.onnx").write_text("not a model")
    Path("out").mkdir()
    Path("out/net.h").write_text(OLDER_HEADER)
    assert opkiln("build", "-o", "out", *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert contents("out") == {"net.h": OLDER_HEADER.encode()}


def test_dump_holds_each_stage_and_changes_no_byte():
    onnx.save(convolutions(8), "net.onnx")
    assert opkiln("build", "net.onnx", "--dump", "stages") == opkiln("build", "net.onnx", "-o", "plain") == 0
    assert contents("build/net") == contents("plain")
    stages = contents("stages")
    assert len([name for name in stages if name[:2].isdigit()]) > 3
    assert b"net_kernel0" in stages["net_kernel0.s"] and b"prim_func" in stages["net_kernel0.tir"]
    assert b"stem" in stages["net.c"]


@pytest.mark.needs("make")
def test_make_reads_the_depfile_and_knows_the_external_weights():
    Path("my $models").mkdir()
    source = "my $models/net #1.onnx"
    onnx.save(convolutions(2), source, save_as_external_data=True, location="all weights", size_threshold=0)
    assert opkiln("build", source, "--name", "net", "-o", "out", "--depfile", "net.d") == 0
    Path("Makefile").write_text("out/libnet.a:\n\tfalse\ninclude net.d\n")
    assert subprocess.run(["make", "--question", "out/libnet.a"]).returncode == 0
    os.utime("my $models/all weights", (2**32, 2**32))
    assert subprocess.run(["make", "--question", "out/libnet.a"], capture_output=True).returncode == 1


def test_another_process_in_another_folder_gives_the_same_bytes(monkeypatch):
    Path("elsewhere").mkdir()
    for path in ("net.onnx", "elsewhere/net.onnx"):
        onnx.save(convolutions(8), path)
    assert opkiln("build", "net.onnx", "-o", "first") == 0
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    monkeypatch.setenv("TMPDIR", str(Path("elsewhere").absolute()))
    done = subprocess.run([*OPKILN, "build", "net.onnx", "-o", "second"], cwd="elsewhere", capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")  # no progress where there is no terminal
    assert contents("elsewhere/second") == contents("first")
    assert sorted(os.listdir("elsewhere")) == ["net.onnx", "second"]


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)]
)
def test_a_terminal_shows_progress_and_a_signal_ends_the_build_cleanly(monkeypatch, send, number):
    onnx.save(convolutions(), "net.onnx")
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").absolute()))
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    command = [*OPKILN, "build", "net.onnx", "--target", "host", "-o", "out"]
    with subprocess.Popen(command, stderr=terminal, process_group=0) as build:
        os.close(terminal)
        shown = b""
        while shown.count(b"Compiling kernels") < 2:
            shown += os.read(screen, 4096)
        send(build.pid, number)
        with suppress(OSError):  # the end of a terminal's output
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert build.returncode == 128 + number
    assert b"interrupted" in shown and b"Traceback" not in shown
    assert not Path("out").exists() and not os.listdir("temporary")


def test_ctrl_c_counts_when_it_lands_in_a_finalizer(monkeypatch, capsys):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def long_command(_):
        Interrupted()
        time.sleep(10)
        return 0

    monkeypatch.setattr("opkiln.cli.targets.run", long_command)
    assert main(["targets"]) == 130
    assert capsys.readouterr().err == "opkiln: interrupted\n"


def test_a_name_that_the_locale_cannot_spell_is_escaped(monkeypatch):
    onnx.save(sum_and_product(a="größe"), "net.onnx")
    with monkeypatch.context() as patch, open("log", "w", encoding="ascii") as log:
        patch.setattr(sys, "stdout", log)
        assert opkiln("inspect", "net.onnx") == 0
    assert r"'gr\xf6\xdfe'" in Path("log").read_text()


def test_targets_lists_every_name(capsys):
    assert opkiln("targets") == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert listed >= {"host", "x86-avx2", "x86-avx512-vnni", "arm64-i8mm", "armv7-neon", "x86-64", "arm64", "cuda"}


def test_help_version_targets_and_run_import_no_compiler(built):
    commands = [["--help"], ["--version"], ["targets"], ["run", str(built), "--inputs", "a.npy", "b.BIN"]]
    commands[-1] += ["--outputs", "out.npz", "--threads", "2"]
    script = f"""
import contextlib, sys
from opkiln.cli import main
for command in {commands!r}:
    with contextlib.suppress(SystemExit):
        assert main(command) == 0
print(sorted({{"tvm", "tvm_ffi", "onnx"}} & set(sys.modules)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "usage: opkiln" in printed and "\nopkiln 0." in printed
    assert printed.endswith("\n[]\n")
