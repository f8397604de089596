"""Modules that keep state between calls, and that report sizes which depend on data."""

import subprocess

import numpy as np
import onnx
import pytest
from support.compiled import compile_graph, run_fenced
from support.onnx_models import in_onnx_runtime, model_of, weights

import opkiln
from opkiln.cli import main
from opkiln.codegen.graph import Calling, Graph, State, Tensor, constant
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.movement import Slice
from opkiln.codegen.ops.run_time_sizes import measured
from opkiln.codegen.passes import optimize
from opkiln.schedules.problems import Elementwise
from opkiln.schedules.sizes import dimensions_in
from opkiln.targets.table import resolve_target

ATTENTION = model_of(
    """(float[2, new, 8] x, float[2, past, 8] past_k, float[2, past, 8] past_v, float[3] total)
    => (float[2, new, 8] y, float[2, all, 8] next_k, float[2, all, 8] next_v, float[3] next_total) {
        k = MatMul(x, w)
        next_k = Concat<axis = 1>(past_k, k)
        next_v = Concat<axis = 1>(past_v, x)
        kt = Transpose<perm = [0, 2, 1]>(next_k)
        scores = MatMul(x, kt)
        shares = Softmax(scores)
        mixed = MatMul(shares, next_v)
        count = ReduceSum(total)
        hidden = MatMul(mixed, w)
        projected = MatMul(hidden, w)
        y = Add(projected, count)
        next_total = Add(total, one)
    }""",
    w=weights(8, 8),
    one=np.float32(1),
)
SIZES = {"dims": {"new": (1, 20), "past": (0, 40)}, "states": {"past_*": "next_*", "total": "next_total"}}
FLAGS = ["--dim=new=1..20", "--dim=past=0..40", "--state=past_*=next_*", "--state=total=next_total"]


@pytest.fixture(scope="module")
def attention():
    return opkiln.build(ATTENTION, name="net", **SIZES)


def stream(lengths, seed=0):
    """Each call's input, and ONNX Runtime's output."""
    held = {"past_k": weights(2, 0, 8), "past_v": weights(2, 0, 8), "total": np.zeros(3, np.float32)}
    for number, length in enumerate(lengths):
        outputs = in_onnx_runtime(ATTENTION, held | {"x": (x := weights(2, length, 8, seed=seed + number))})
        held = {"past_k": outputs["next_k"], "past_v": outputs["next_v"], "total": outputs["next_total"]}
        yield x, outputs["y"]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_streams_do_not_disturb_each_other_and_a_reset_starts_again(attention):
    attention.reset()
    other = attention.new_state()
    for (x, y), (x2, y2) in zip(stream([5, 1, 1, 17, 1]), stream([1, 20, 2, 1, 3], seed=9), strict=True):
        assert_close(attention(x), y)
        twin = other.copy()
        assert_close(attention(x2, state=other, threads=2), y2)
        assert_close(attention(x2, state=twin), y2)
    other.reset()
    ((x, y),) = stream([4])
    assert_close(attention(x, state=other), y)


def test_a_refused_call_leaves_the_state_and_a_full_one_says_so(attention):
    state = attention.new_state()
    for x, y in stream([20, 20, 1]):
        with pytest.raises(ValueError, match="new is 21, and the module takes 1 to 20"):
            attention(weights(2, 21, 8), state=state)
        assert_close(attention(x, state=state), y)
    with pytest.raises(ValueError, match=r"past is 41.*reset the state"):
        attention(x, state=state)


def test_a_step_copies_no_past():
    graph = optimize(read_model(ATTENTION, SizeRequest(**SIZES), print))
    calls = lower(graph, resolve_target("host").cpus[0]).calls
    copies = [c.kernel.workload for c in calls if isinstance(c.kernel.workload.problem, Elementwise)]
    long = [w.shape for w in copies if 8 in w.shape and "past" in [each.name for each in dimensions_in(*w.shape)]]
    assert copies and not long


@pytest.mark.parametrize("target", ["arm64-neon"])
def test_state_goes_to_a_device_and_back(target, tmp_path):
    opkiln.build(ATTENTION, target, **SIZES).save(tmp_path)
    module = opkiln.load(tmp_path)
    for x, y in stream([3, 1, 9]):
        assert_close(module(x), y)


def test_c_resets_a_state_and_sizes_its_workspace(attention, tmp_path):
    attention.save(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdlib.h>
        #include <string.h>
        #include "net.h"
        int main(void) {
          static float x[NET_INPUT0_ELEMENTS(NET_DIM0_MOST)], y[NET_OUTPUT0_ELEMENTS(NET_DIM0_MOST)];
          void *state = aligned_alloc(64, net_state_bytes()), *workspace = aligned_alloc(64, NET_WORKSPACE_BYTES);
          memset(state, 0x7f, NET_STATE_BYTES);
          if (net_workspace_bytes(1, 1) >= NET_WORKSPACE_BYTES / 4) return 1;
          if (net_reset(state) || net_run(x, y, state, 21, workspace, NULL) != OPKILN_BAD_DIMENSION) return 2;
          for (int call = 0; call < 3; call++)
            if (net_run(x, y, state, 20, workspace, NULL) || y[0] != 3 * call) return 3;
          return net_run(x, y, state, 1, workspace, NULL) == OPKILN_OVER_LIMIT ? 0 : 4;
        }""")
    subprocess.run(["cc", "-std=c11", "-Wall", "-Werror", "main.c", "libnet.a", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode == 0


@pytest.mark.parametrize("command", [["verify"], ["bench", "--repeat=50"], ["inspect"]], ids=lambda words: words[0])
def test_commands_take_a_model_with_state(command, tmp_path):
    onnx.save(ATTENTION, tmp_path / "net.onnx")
    assert main([*command, str(tmp_path / "net.onnx"), *FLAGS]) == 0


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"pats_*": "next_*"}, "names no input"),
        ({"past_*": "present_*"}, "names no output"),
        ({"past_*": "next_k"}, r"one \* on each side"),
        ({"past_k": "next_k", "past_v": "next_k"}, "one output to two inputs"),
        ({"total": "y"}, "ranks differ"),
    ],
)
def test_states_that_cannot_be_tied_are_named(states, message):
    with pytest.raises(ValueError, match=message):
        opkiln.build(ATTENTION, dims=SIZES["dims"], states=states)


def test_states_start_from_their_initial_values_and_may_swap():
    graph = Graph([a := Tensor("a", (), "int32"), b := Tensor("b", (), "int32")])
    graph.outputs = {"y": a, "new_a": b, "new_b": graph.add(Add(), a, b)}
    graph.calling = Calling(states=(State("a", "new_a"), State("b", "new_b", np.array(1, np.int32))))
    module = compile_graph(graph)
    assert [int(module()) for _ in range(8)] == [0, 1, 1, 2, 3, 5, 8, 13]


def test_a_measured_size_gives_the_real_shape_or_a_status():
    graph = Graph([x := Tensor("x", (3, 9), "int32"), count := Tensor("count", (), "int64")])
    kept = graph.add(Slice(1, 0, measured(graph, count, "kept", 9)), x)
    graph.outputs["y"] = graph.add(Add(), kept, constant(1, "int32"))
    module, values = compile_graph(graph), np.arange(27, dtype=np.int32).reshape(3, 9)
    for count in (0, 1, 5, 9):
        np.testing.assert_array_equal(module(values, count), values[:, :count] + 1, strict=True)
        assert run_fenced(module, {"x": values, "count": count})["kept"] == count
    with pytest.raises(ValueError, match="OPKILN_OVER_LIMIT"):
        module(values, 10)
