"""The commands, the runner and the archive of a WebAssembly module."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.networks import sum_and_product
from support.specimens import X, call_of

import opkiln
from opkiln.cli import main
from opkiln.targets.runners import Crashed, Entry, NodeRunner, TimedOut, Timing, link_harness, run_guarded
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

pytestmark = pytest.mark.needs("wasm32")
FAULTS = {
    "writes_after": "wrote to byte 24 of output 0",
    "writes_input": "wrote to byte 2 of input 0",
    "overruns_workspace": "wrote to byte 64 of the workspace",
    "needs_alignment": "trapped: unreachable",
    "skips_last": "left part of output 0 unwritten",
    "trusts_workspace": "memory that it had not set",
}
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(app C)
find_package(opkiln REQUIRED)
opkiln_add_module(net SOURCE net.onnx)
add_executable(app main.c)
target_link_libraries(app PRIVATE net)
"""
PROGRAM = """
#include "net.h"
int main(void) {
  float x[6] = {1, 2, 3, 4, 5, 6}, sum[6], product[6];
  return net_run(x, x, sum, product, NULL, NULL) ? 1 : (int)product[5];
}
"""
RUN_WASI = """
const wasi = new (require("node:wasi").WASI)({ version: "preview1", returnOnExit: true });
const binary = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(binary, { wasi_snapshot_preview1: wasi.wasiImport }));
"""


def command(*words):
    return main([*map(str, words)])


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(sum_and_product(), "net.onnx")
    return "net.onnx"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    folder, toolchain = tmp_path_factory.mktemp("with space é"), Toolchain.find(resolve_target("wasm32"))
    code = toolchain.compile(Path(__file__).parents[1] / "support/specimens.c", folder / "code.o", ["-O0", "-w"])
    entries = [Entry(f"{name}_run", f"{name}_workspace_bytes", "unused", 2, 1) for name in ("twice", "hangs", *FAULTS)]
    return link_harness(toolchain, [code], entries, folder)


@pytest.mark.parametrize("name", FAULTS)
def test_wrong_code_is_caught_and_named(harness, name):
    with pytest.raises(Crashed, match=f"{name}_run .*{FAULTS[name]}") as caught:
        run_guarded(NodeRunner(), harness, [call_of("twice"), call_of(name, 3 * X)])
    assert caught.value.call == 1


def test_calls_are_timed_and_a_hang_ends_at_the_limit(harness):
    (result,) = NodeRunner().run(harness, [call_of("twice")], Timing(3, 0.001, 0.001))
    np.testing.assert_array_equal(result.outputs[0], 2 * X)
    assert len(result.seconds) == 3 and min(result.seconds) > 0
    with pytest.raises(TimedOut, match=r"hangs_run did not finish within 0\.2 s"):
        NodeRunner().run(harness, [call_of("hangs")], time_limit=0.2)


def test_a_module_runs_with_node_alone(source, monkeypatch, capsys):
    assert command("build", source, "--target=wasm", "-o", "out") == 0
    assert {"net.wasm", "net.mjs", "net.d.ts", "net.h", "libnet.a"} <= set(os.listdir("out"))
    np.savez("in.npz", a=X.reshape(2, 3), b=X.reshape(2, 3))
    run, node = ["run", "out", "--inputs=in.npz", "--outputs=out.npz"], shutil.which("node")
    for flags, message in (
        (["--threads=2"], "runs on one thread"),
        (["--ssh=board"], "only under this machine"),
    ):
        assert command(*run, *flags) == 2 and message in capsys.readouterr().err
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setattr(Toolchain, "find", None)
    assert command(*run) == 2 and "apt install nodejs" in capsys.readouterr().err
    Path("node").symlink_to(node)
    assert command(*run) == 0
    np.testing.assert_array_equal(np.load("out.npz")["product"].ravel(), X * X)


def test_verify_checks_each_variant_and_bench_times_the_kernels(source, capsys):
    assert command("verify", source, "--target=wasm32") == 0
    printed = capsys.readouterr().out
    assert "wasm32-relaxed" in printed and "wasm32-simd128" in printed
    assert command("bench", source, "--target=wasm32-simd128", "--repeat=2") == 0
    assert "under Node" in capsys.readouterr().out
    assert command("inspect", source, "--target=wasm32", "--json") == 0
    assert "wasm32" in json.dumps(json.loads(capsys.readouterr().out))


def test_a_users_own_script_is_left_alone(source, capsys):
    Path("net.mjs").write_text("mine")
    assert command("build", source, "--target=wasm32", "-o", ".") == 2
    assert "net.mjs would be replaced" in capsys.readouterr().err
    assert command("build", source, "-o", ".") == 0 and Path("net.mjs").read_text() == "mine"


@pytest.mark.needs("cmake", "ninja")
def test_cmake_links_an_archive_that_needs_no_relaxed_simd(source, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("CMakeLists.txt").write_text(PROJECT)
    Path("main.c").write_text(PROGRAM)
    zig, *arguments = Toolchain.find(resolve_target("wasm32")).command
    settings = {"SYSTEM_NAME": "Generic", "SYSTEM_PROCESSOR": "wasm32", "C_COMPILER": ";".join([zig, *arguments])}
    # With these flags zig takes the C library that it has compiled for modules already.
    settings |= {"C_COMPILER_WORKS": "1", "C_FLAGS": "-O2 -g0 -s", "LINK_DEPENDS_USE_LINKER": "0"}
    flags = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    package = Path(opkiln.__file__).with_name("cmake")
    subprocess.run(["cmake", "-B", "out", "-G", "Ninja", f"-Dopkiln_DIR={package}", *flags], check=True)
    subprocess.run(["cmake", "--build", "out"], check=True)
    assert json.loads(Path("out/opkiln/net/net.json").read_text())["target"] == "wasm32"
    archive = Path("out/opkiln/net/libnet.a").read_bytes()
    assert b"simd128" in archive and b"relaxed-simd" not in archive  # each object lists what it was compiled for
    assert subprocess.run(["node", "-e", RUN_WASI, "out/app"]).returncode == 36
