"""`opkiln verify` passes what is right, and names the place of each kind of fault that is planted."""

import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of
from support.sshd import running_sshd

from opkiln.checking import peers
from opkiln.codegen import passes
from opkiln.codegen.importers.tflite import arithmetic as translators
from opkiln.codegen.lowering import memory
from opkiln.codegen.ops.arithmetic import Clamp, HardSwish
from opkiln.codegen.ops.functions import Tanh
from opkiln.codegen.ops.products import Conv
from opkiln.schedules.kernel import Kernel

HARDSWISH = '[ops.swish]\nop = "hardswish"\nshape = [2, "n"]\n'
EVERY_OPERATOR = f"""{HARDSWISH}
[ops.sixth]
op = "hardswish"
shape = [50]
alpha = {1 / 6}
[ops.rows]
op = "clamp"
dtype = "int8"
shape = ["batch", 9]
input_stride = 12
min = -20
max = 90
[ops.wide]
op = "quantized_add"
shape = ["n"]
[ops.sum]
op = "add"
dtype = "uint8"
shape = [40]
a_scale = 0.02
a_zero_point = 100
b_scale = 0.03
b_zero_point = 140
output_scale = 0.05
output_zero_point = 120
output_min = 0.0
[ops.thirds]
op = "split"
shape = [2, 6, 5]
axis = -2
num_splits = 3
[ops.pool]
op = "global_average_pool"
shape = [2, 3, 3, 10]
output_max = 0.5
"""


def verdicts(outcome):
    return [line.split()[0] for line in outcome.out.splitlines()[:-1] if not line.startswith(" ")]


@pytest.mark.parametrize(("dtype", "checks"), [("float32", 3), ("int8", 4)])
def test_a_right_model_passes_every_check(opkiln, network, dtype, checks):
    outcome = opkiln("verify", network(dtype), "--threads", 2, "--repeat", 2)
    assert (outcome.status, verdicts(outcome)) == (0, ["ok"] * checks), outcome.out
    assert "LiteRT (XNNPACK)" in outcome.out


def test_a_wrong_kernel_is_named_by_its_layer(opkiln, network, monkeypatch):
    pack = Kernel.pack
    monkeypatch.setattr(Kernel, "pack", lambda kernel, weights: pack(kernel, weights[..., ::-1]))
    outcome = opkiln("verify", network("int8"))
    assert outcome.status == 1
    assert "kernel of layer 'stem'" in outcome.line("FAIL  kernels")


def test_a_slightly_wrong_float_kernel_is_caught(opkiln, network, monkeypatch):
    expression = HardSwish.expression
    monkeypatch.setattr(HardSwish, "expression", lambda op, x: expression(op, x) * 1.001)
    outcome = opkiln("verify", network("float32"))
    assert outcome.status == 1
    assert "1 of" in outcome.line("FAIL  kernels") and "'swish'" in outcome.line("FAIL  kernels")


def test_a_wrong_pass_is_named_with_its_layer(opkiln, network, monkeypatch):
    def shift_windows(graph):
        def rule(new, node):
            if isinstance(node.op, Conv) and node.op.groups > 1:
                sliding = replace(node.op.sliding, pads=((2, 0), (1, 1)))
                return new.add(replace(node.op, sliding=sliding), *node.inputs, like=node.output)
            return None

        return graph.rewritten(rule)

    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, shift_windows))
    outcome = opkiln("verify", network("int8"))
    assert (outcome.status, verdicts(outcome)[:2]) == (1, ["ok", "FAIL"])
    assert "the fault lies in the graph passes, and first shows at layer 'head'" in outcome.out


def test_a_wrong_memory_plan_is_told_from_wrong_kernels(opkiln, network, monkeypatch):
    monkeypatch.setattr(memory, "plan", lambda blocks, *_: [replace(block, offset=0) for block in blocks])
    outcome = opkiln("verify", network("float32"))
    assert (outcome.status, verdicts(outcome)[:2]) == (1, ["ok", "FAIL"])
    assert "the fault lies in the module's memory plan or driver" in outcome.out


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_misread_file_is_shown_by_the_peer(opkiln, network, monkeypatch, dtype):
    monkeypatch.setitem(translators._UNARY, "HARD_SWISH", Clamp(0))
    outcome = opkiln("verify", network(dtype))
    assert (outcome.status, verdicts(outcome)[:3]) == (1, ["ok", "ok", "FAIL"])
    assert "the first to diverge is 'swish'" in outcome.line("FAIL  layers")


def test_a_kernel_that_strays_is_a_failure_and_not_a_crash(opkiln, network, monkeypatch):
    tasks = Kernel.tasks.fget
    monkeypatch.setattr(Kernel, "tasks", property(lambda k: replace(tasks(k), count=tasks(k).count * 64)))
    outcome = opkiln("verify", network("float32"))
    assert outcome.status == 1
    assert "layer 'stem'" in outcome.line("FAIL  kernels") and "crashed" in outcome.line("FAIL  kernels")


@pytest.mark.parametrize(("installed", "judge"), [(True, "ONNX Runtime"), (False, "onnx.reference")])
def test_an_onnx_model_is_judged_by_whichever_engine_there_is(opkiln, tmp_path, monkeypatch, installed, judge):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 5] x) => (float[N, 5] y) { t = Tanh(x) y = Neg(t) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    monkeypatch.setattr(peers, "is_installed", lambda _: installed)
    outcome = opkiln("verify", tmp_path / "m.onnx", "--shape", "x=3x5")
    assert outcome.status == 0 and outcome.line(f"ok    model against {judge}")
    monkeypatch.setattr(Tanh, "function", lambda op, x: np.arctan(x))
    assert opkiln("verify", tmp_path / "m.onnx").status == 1


def test_a_missing_peer_is_said_to_be_missing(opkiln, network, monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda _: False)
    outcome = opkiln("verify", network("uint8"))
    assert outcome.status == 0 and "pip install ai-edge-litert" in outcome.line("skip")


@pytest.mark.needs("armv7-neon")
def test_another_architecture_is_verified_under_qemu(opkiln, network):
    outcome = opkiln("verify", network("int8"), "--target", "armv7-neon")
    assert outcome.status == 0 and "armv7-neon under QEMU" in outcome.out


@pytest.mark.needs("ssh", "sshd")
def test_a_device_verifies_and_times(opkiln, network, tmp_path, monkeypatch):
    with running_sshd(tmp_path) as board:
        monkeypatch.setenv("PATH", str(board.bin), prepend=os.pathsep)
        verified = opkiln("verify", network("int8"), "--ssh", "board")
        timed = opkiln("bench", network("int8"), "--ssh", "board", "--repeat", 4)
    assert verified.status == 0 and "on board" in verified.out
    assert timed.line("opkiln").split()[1] == "4" and "LiteRT" not in timed.out


def test_every_operator_is_compared_with_each_judge_that_has_it(opkiln, operator_list):
    outcome = opkiln("verify", operator_list(EVERY_OPERATOR))
    assert outcome.status == 0, outcome.out
    for name in ("swish", "sixth", "rows", "wide", "sum", "thirds", "pool"):
        assert outcome.line(f"ok    {name} against the reference")
        assert outcome.line(f"ok    {name} against ONNX Runtime")
        assert outcome.line(f"skip  {name}:" if name in ("swish", "wide") else f"ok    {name} against LiteRT")


def test_raw_files_are_compared(opkiln, operator_list, tmp_path):
    x = np.linspace(-4, 4, 40, dtype=np.float32)
    x.tofile(tmp_path / "x.bin")
    command = ("verify", operator_list(HARDSWISH), "--inputs", tmp_path / "x.bin", "--expected", tmp_path / "y.bin")
    (x * np.clip(x * 0.2 + 0.5, 0, 1)).tofile(tmp_path / "y.bin")
    assert opkiln(*command).status == 0
    (x * np.clip(x / 6 + 0.5, 0, 1)).tofile(tmp_path / "y.bin")
    outcome = opkiln(*command)
    assert outcome.status == 1 and "values off" in outcome.line("FAIL  swish against the expected outputs")
    x[1:].tofile(tmp_path / "y.bin")
    outcome = opkiln(*command)
    assert outcome.status == 2 and "has 156 bytes" in outcome.err


def test_bad_arguments_are_refused_before_a_build(opkiln, network, operator_list, tmp_path, monkeypatch):
    np.savez(tmp_path / "shape.npz", x0=np.zeros((1, 6, 6, 3), np.int8))
    np.savez(tmp_path / "type.npz", x0=np.zeros((1, 6, 6, 4), np.float32))
    np.savez(tmp_path / "name.npz", image=np.zeros((1, 6, 6, 4), np.int8))
    model, operators = network("int8"), operator_list(EVERY_OPERATOR)
    for arguments, message in [
        ([model, "--inputs", tmp_path / "shape.npz"], "must have [1, 6, 6, 4]"),
        ([model, "--inputs", tmp_path / "type.npz"], "quantize it with the scale"),
        ([model, "--inputs", tmp_path / "name.npz"], "there is no input 'image'"),
        ([model, "--expected", tmp_path / "name.npz"], "needs the --inputs"),
        ([model, "--function", "f"], "is for operator lists"),
        ([operators, "--function", "f"], "no function 'f'"),
        ([operators, "--inputs", tmp_path / "name.npz"], "name it with --function"),
        ([tmp_path / "model.h5"], "ends in .onnx, .tflite or .toml"),
    ]:
        outcome = opkiln("verify", *arguments)
        assert (outcome.status, outcome.out) == (2, "") and message in outcome.err, outcome.err
    monkeypatch.setenv("REPEAT", "many")
    assert "REPEAT: 'many' is not a whole number" in opkiln("verify", model).err


def test_a_peer_is_given_the_same_random_numbers(opkiln, tmp_path):
    text = "(float[4,50] x) => (float[4,50] y) { r = RandomNormalLike(x)  y = Add(x, r) }"
    onnx.save(model_of(text), tmp_path / "noisy.onnx")
    outcome = opkiln("verify", tmp_path / "noisy.onnx")
    assert outcome.status == 0 and "ok    model against ONNX Runtime" in outcome.out
