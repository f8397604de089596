"""The command line with --target cuda, on the fibers."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from support.networks import convolutions
from support.onnx_models import model_of, weights

from opkiln.checking import timing
from opkiln.cli import main
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.passes import optimize
from opkiln.codegen.settings import Settings
from opkiln.errors import Error
from opkiln.gpu.layers import layers, with_large_tiles
from opkiln.gpu.preparing import _model_trial
from opkiln.gpu.trials import Tensors, read_index, write_index
from opkiln.schedules.cuda import FAMILIES, TensorCores
from opkiln.schedules.cuda.fragments import operands_of
from opkiln.targets.machines import Gpu
from opkiln.targets.table import resolve_target

# As on a server where only numpy is installed.
WITHOUT_COMPILER = """
import sys
sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "onnx", "tflite", "flatbuffers", "rich"]))
from opkiln.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def model(shim, tmp_path_factory):
    onnx.save(convolutions(size=6), path := tmp_path_factory.mktemp("models") / "my nét.ONNX")
    return path


@pytest.fixture(scope="module")
def prepared(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("for the server")
    assert main(["gpu-check", str(folder), "--prepare", str(model.parent)]) == 0
    return folder


def on_server(shim, *arguments, **environment):
    command = [sys.executable, "-c", WITHOUT_COMPILER, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | shim.environment | environment, capture_output=True, text=True)


def test_verify_and_bench(model, capsys):
    assert main(["verify", str(model), "--target", "cuda"]) == 0
    assert "ok    kernels for cuda" in capsys.readouterr().out
    assert main(["bench", str(model), "--target", "cuda", "--arch", "sm_90", "--repeat", "3"]) == 0
    heading, _, row, *_ = capsys.readouterr().out.splitlines()
    assert "replayed as a CUDA graph" in heading and row.split()[:2] == ["opkiln", "3"]


def test_verify_takes_run_time_sizes(shim, tmp_path, capsys):
    (path := tmp_path / "ops.toml").write_text('format = 1\n[ops.sum]\nop = "quantized_add"\nshape = ["n"]\n')
    assert main(["verify", str(path), "--target", "cuda"]) == 0
    assert "ok    kernels for cuda" in capsys.readouterr().out


def test_run_needs_no_compiler(shim, prepared, tmp_path):
    tensors = Tensors.load(prepared / "operators/clamp_int80.npz")
    np.savez(tmp_path / "x.npz", **tensors.inputs)
    files = ["--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"]
    done = on_server(shim, "run", prepared / "operators", "--function", "clamp_int8", *files)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], tensors.expected["y"])


def test_the_check_needs_no_compiler_and_reports_a_sanitizers_finding(shim, prepared, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\n[ "$2" != racecheck ] || { echo "hazard in $*"; exit 1; }\n')
    sanitizer.chmod(0o755)
    done = on_server(shim, "gpu-check", prepared, "--sanitize", PATH=f"{tmp_path}:{os.environ['PATH']}")
    (failure,) = (line for line in done.stdout.splitlines() if line.startswith("FAIL"))
    assert failure.startswith("FAIL  racecheck: hazard") and failure.endswith(f"gpu-check {prepared} --no-timing")
    assert done.returncode == 1 and "ok    my nét: " in done.stdout and "ok    memcheck" in done.stdout
    assert "ok    large_tiles_bf16: identical" in done.stdout


def test_the_check_reaches_every_family_and_every_matrix_instruction():
    kernels = [call.kernel for each in layers() for call in lower(optimize(each.graph), Gpu(), with_large_tiles).calls]
    assert {kernel.family for kernel in kernels} == set(FAMILIES)
    large = [kernel for kernel in kernels if kernel.family is TensorCores and kernel.knobs.rows == 4]
    assert {operands_of(kernel.workload.problem).name for kernel in large} == {"s8", "tf32", "f16", "bf16"}


def test_a_half_precision_encoder_verifies(shim, tmp_path, capsys):
    text = """(float16[1, 9, 16] x) => (float16[1, 9, 16] y) {
        q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, k)
        shares = Softmax(scores)
        y = MatMul(shares, q)
    }"""
    onnx.save(model_of(text, w=weights(16, 16).astype(np.float16) / 4), path := tmp_path / "half.onnx")
    assert main(["verify", str(path), "--target", "cuda"]) == 0
    assert "cost of --precision f16" in capsys.readouterr().out


def test_speeds_are_set_against_their_targets(prepared, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    folder = shutil.copytree(prepared, tmp_path / "few")
    trials = [trial for trial in read_index(folder) if trial.function in ("hardswish", None)]
    write_index(folder, trials)
    assert main(["gpu-check", str(folder), "--megabytes", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    operator, network = (line for line in lines if line.startswith("time"))
    assert "of a device copy's (target 0.9: " in operator and re.fullmatch(r"time  my nét: [\d,.]+ us", network)
    assert any(line.startswith("ok    hardswish 16x1024 repeated to 1 MB") for line in lines)


def test_the_race_against_pytorch_takes_the_networks_that_are_named(prepared, tmp_path, capsys, monkeypatch):
    race = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "against_torch.py"))["race"]
    folder = shutil.copytree(prepared, tmp_path / "few")
    write_index(folder, [trial for trial in read_index(folder) if trial.function is None])
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Error, match="has no model 'other'; name one of: my nét"):
        race(folder, {"other": "resnet18"}, 1)
    with pytest.raises(Error, match="torch is not installed"):
        race(folder, {"my nét": "resnet18"}, 1)
    monkeypatch.setitem(sys.modules, "torch", MagicMock())
    monkeypatch.setitem(sys.modules, "torchvision.models", models := MagicMock(list_models=lambda _: ["resnet18"]))
    assert race(folder, {"my nét": "resnet18"}, 1)
    models.get_model.assert_called_once_with("resnet18")
    assert re.search(r"my nét: .* PyTorch .*\(target 1.5: ", capsys.readouterr().out)


def test_one_wrong_bit_fails_the_check(prepared, tmp_path, capsys):
    folder = shutil.copytree(prepared, tmp_path / "wrong")
    write_index(folder, [trial for trial in read_index(folder) if trial.function == "quantized_add"])
    tensors = Tensors.load(path := folder / "operators/quantized_add1.npz")
    tensors.expected["z"][0, -1] ^= 1
    tensors.save(path)
    assert main(["gpu-check", str(folder)]) == 1
    assert "FAIL  quantized_add 1x4102: run as a graph, output 'z' has 1 of 4102" in capsys.readouterr().out


def test_cases_after_a_kernels_fault_get_their_own_verdicts(shim, prepared, model, tmp_path, monkeypatch):
    folder = shutil.copytree(prepared, tmp_path / "faulty")
    *others, network = read_index(folder)
    monkeypatch.setenv("SHIM_EDIT", r"s/^static __global__ void __launch_bounds__.*{$/& *(volatile int *)64 = 0;/")
    assert main(["build", str(model), "--target", "cuda", "-o", str(folder / "broken")]) == 0
    write_index(folder, [replace(network, module="broken"), *others])
    done = on_server(shim, "gpu-check", folder, "--only", network.name, "--only", others[0].name, SHIM_FAULTS_LAST="1")
    _, first, second, summary = done.stdout.splitlines()
    assert first.startswith("FAIL  my nét: ") and "outside every buffer" in first
    assert (second, summary) == (f"ok    {others[0].name}: identical", "1 of 2 checks are right")
    assert "has no case 'other'; name one of: my nét, " in on_server(shim, "gpu-check", folder, "--only=other").stderr


def test_a_model_that_waits_for_the_device_is_checked_without_a_graph(shim, tmp_path, capsys):
    text = """(float[4] x, bool[1] flag) => (float[4] y) {
        y = If(flag) <then_branch = t () => (float[4] p) { p = Neg(x) },
                      else_branch = e () => (float[4] q) { q = Abs(x) }>
    }"""
    onnx.save(model_of(text), path := tmp_path / "branch.onnx")
    settings = Settings("model", resolve_target("cuda"))
    write_index(tmp_path, [_model_trial(tmp_path, "branch", path, settings, print)])
    assert main(["gpu-check", str(tmp_path)]) == 0
    assert "ok    branch: identical\nskip  branch: it waits for the device" in capsys.readouterr().out
    assert main(["bench", str(path), "--target", "cuda"]) == 2
    assert "no CUDA graph can replay it" in capsys.readouterr().err


def test_no_device(shim, prepared):
    done = on_server(shim, "gpu-check", prepared, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "finds no GPU" in done.stderr


def test_no_driver(model, monkeypatch, capsys):
    monkeypatch.setattr("opkiln.targets.cuda_driver.LIBRARY", "libno_such_driver.so.1")
    assert main(["verify", str(model), "--target", "cuda"]) == 2
    assert "no NVIDIA driver is installed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "{model}", "--target", "cuda", "--arch", "hopper"], "write it like sm_80,sm_90"),
        (["build", "{model}", "--target", "cuda", "--arch", "sm_52"], "lacks dp4a"),
        (["build", "{model}", "--target", "cuda", "--arch", "sm_80,sm_999"], "cannot build for sm_999"),
        (["build", "{model}", "--target", "cuda", "--profile"], "no timers"),
        (["build", "{model}", "--arch", "sm_90"], "add --target cuda"),
        (["gpu-check", ".", "--precision", "tf32"], "give them with --prepare"),
        (["gpu-check", "new", "--only", "x", "--prepare"], "without --prepare"),
        (["gpu-check", "."], "no prepared folder"),
        (["gpu-check", "new", "--prepare", "nothing"], "no .onnx or .tflite model"),
    ],
)
def test_bad_input(model, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main([word.format(model=model) for word in arguments]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_rebuild_replaces_its_own_files_and_dump(model, tmp_path):
    command = ["build", str(model), "--target", "cuda", "--name", "net", "-o", str(tmp_path), "--dump", str(tmp_path)]
    assert main(command) == 0
    (tmp_path / "net.json").unlink()
    assert main(command) == 0
