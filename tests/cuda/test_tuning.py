"""`tune`, its bundles, profiles and devices for cuda. On the fibers the times mean nothing, but all else is checked."""

import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.onnx_models import model_of, weights
from support.sshd import running_sshd
from support.tuning import keep_few_candidates, lines_of, on_bare_machine, saved, sites_in

from opkiln.cli import main
from opkiln.reports import peaks
from opkiln.schedules.cuda import FAMILIES
from opkiln.targets.cuda import find_cuda_tool
from opkiln.tuning import backends, trials
from opkiln.tuning.bundle import read_bundle
from opkiln.tuning.subjects import code_for

CUDA = ["--target", "cuda"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two products that may run side by side."""
    body = "a = MatMul(x, u)  b = MatMul(x, v)  y = Concat<axis = 1>(a, b)"
    made = model_of(f"(float[4, 16] x) => (float[4, 24] y) {{ {body} }}", u=weights(16, 8), v=weights(16, 16))
    return saved(made, tmp_path_factory.mktemp("model") / "pair.onnx")


@pytest.fixture
def brief(monkeypatch):
    keep_few_candidates(monkeypatch, FAMILIES, 2)
    monkeypatch.setattr(trials, "_PROCESSES", 1)
    monkeypatch.setattr(peaks, "GPU_PRODUCT", (16, 32, 16))
    monkeypatch.setattr(peaks, "GPU_CACHE_BYTES", 256)
    monkeypatch.setattr(peaks, "GPU_MEMORY_BYTES", 512)
    monkeypatch.setattr(peaks, "_TILES", 1)


def tamper(monkeypatch, endings):
    """Thread 0 ends each of these kernels with a statement, which sees its output as `y`."""
    kernel_source = backends.kernel_source

    def tampered(kernel):
        text = kernel_source(kernel)
        if kernel not in endings:
            return text
        y = text.parameters.split()[-1]
        ending = f"if (blockIdx.x + threadIdx.x == 0) {{ volatile float *y = {y}; {endings[kernel]} }}"
        return replace(text, body=f"{text.body}\n__syncthreads();\n{ending}")

    monkeypatch.setattr(backends, "kernel_source", tampered)


def test_a_bundle_survives_faults_and_a_build_takes_its_winner(device, model, brief, tmp_path, monkeypatch, capsys):
    first, second = sites_in(model, "cuda")
    (faulting,), (wrong,) = (code_for((second, knobs)) for knobs in second.untried)
    slow = "for (volatile int i = 0; i < 100000; i = i + 1);"
    tamper(monkeypatch, {first.kernel: slow, faulting: "y[1ll << 40] = 0;", wrong: "y[0] += 1;"})
    bundle, path = tmp_path / "b", tmp_path / "t.jsonl"
    assert main(["tune", str(model), *CUDA, "--prepare", str(bundle), "--seconds", "3000"]) == 0
    done = on_bare_machine("tune", bundle, "-o", path, "--seconds", "3000")
    assert done.returncode == 0 and "faulted on the GPU" in done.stderr, done.stderr
    assert [(line["kernel"], line["result"]) for line in lines_of(path)] == [
        *((second.key, result) for result in ("crashed", "wrong")),
        *((first.key, result) for result in ("timed", "timed", "chosen")),
    ]
    assert {line["processor"] for line in lines_of(path)} == {getattr(device, "name", "fibers on the CPU")}
    assert "--target cuda" in done.stdout
    assert main(["bench", str(model), *CUDA, "--tuning", str(path), "--repeat", "1"]) == 0
    assert "tuned 1 of 2 kernels" in capsys.readouterr().out


def test_tune_and_its_report(device, model, brief, tmp_path, monkeypatch):
    keep_few_candidates(monkeypatch, FAMILIES, 1)
    path, page = tmp_path / "t.jsonl", tmp_path / "r.html"
    assert main(["tune", str(model), *CUDA, "-o", str(path), "--seconds", "3000", "--report", str(page)]) == 0
    assert [line["result"] for line in lines_of(path) if line["result"] != "chosen"] == ["timed"] * 2
    assert "peaks of the GPU" in page.read_text()


@pytest.mark.needs("ssh", "sshd")
def test_a_profile_over_ssh_of_a_function_that_cannot_be_captured(device, brief, tmp_path_factory, monkeypatch, capsys):
    text = "(float[5] x) => (float[1, n] y) { i = NonZero(x)  y = Cast<to = 1>(i) }"
    source = saved(model_of(text), tmp_path_factory.mktemp("open") / "m.onnx")
    with running_sshd(tmp_path_factory.mktemp("sshd")) as board:
        monkeypatch.setenv("PATH", str(board.bin), prepend=os.pathsep)
        assert main(["bench", str(source), *CUDA, "--ssh", "board", "--repeat", "2", "--profile"]) == 0
    printed = capsys.readouterr().out
    assert f"cuda on board ({getattr(device, 'name', 'fibers on the CPU')})" in printed
    times = [float(line.split()[0].replace(",", "")) for line in printed.splitlines() if " cuda-" in line]
    assert times and np.min(times) > 0


@pytest.mark.needs("nvcc", "readelf")
def test_nvcc_links_a_bundle_that_needs_only_the_driver(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACXX", find_cuda_tool("nvcc", "for this test"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    keep_few_candidates(monkeypatch, FAMILIES, 1)
    assert main(["tune", str(model), *CUDA, "--arch=90", "--prepare", str(tmp_path / "b"), "--seconds=3000"]) == 0
    program = read_bundle(tmp_path / "b", tmp_path)[1].harness.path
    needed = subprocess.check_output(["readelf", "-d", program], text=True)
    assert "libc.so" in needed and "cudart" not in needed and "libstdc++" not in needed
    done = on_bare_machine("tune", tmp_path / "b", "-o", tmp_path / "t.jsonl")
    assert done.returncode == 2 and "finds no GPU" in done.stderr, done.stderr
