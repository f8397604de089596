"""ONNX's loops, branches and recurrent layers against ONNX Runtime, by the reference and compiled."""

import numpy as np
import pytest
from support.compiled import compile_graph, run_all_fenced
from support.control_models import MERGED_DECODER, NESTED, doubling, doubling_feeds, imported
from support.onnx_models import in_onnx_runtime, model_of, weights

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Repeat
from opkiln.errors import InvalidArgument, UnsupportedModel
from opkiln.targets.table import resolve_target

(AVX2,) = resolve_target("x86-avx2").variants


def assert_agrees(model, calls, data_limit=None, **dims):
    """Returns the graph and the module."""
    graph = imported(model, data_limit, **dims)
    module, calls = compile_graph(graph), [{name: np.asarray(x) for name, x in feeds.items()} for feeds in calls]
    for feeds, compiled in zip(calls, run_all_fenced(module, [(None, feeds) for feeds in calls]), strict=True):
        for name, wanted in in_onnx_runtime(model, feeds).items():
            for found in (graph.reference(feeds)[name], compiled[name]):
                assert found.shape == wanted.shape or not (found.size or wanted.size), name
                np.testing.assert_allclose(found.ravel(), wanted.ravel(), 1e-4, 1e-5, err_msg=name)
    return graph, module


def blockers_of(model, **request):
    with pytest.raises(UnsupportedModel) as refusal:
        imported(model, **request)
    return {blocker.node: f"{blocker.reason}; {blocker.remedy}" for blocker in refusal.value.blockers}


def lowered(graph):
    return lower(optimize(graph), AVX2)


def recurrent_weights(gates, directions):
    shapes = {"w": (gates * 5, 3), "r": (gates * 5, 5), "b": (gates * 10,)}
    return {name: weights(directions, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(("operator", "gates", "lengths"), [("LSTM", 4, "n"), ("GRU", 3, ""), ("RNN", 1, "n")])
def test_recurrent_layers_take_any_length_and_batch(operator, gates, lengths):
    text = f"""(float[steps,batch,3] x, int32[batch] n, float[2,batch,5] first) => (y, h) {{
        y, h = {operator}<hidden_size=5, direction="bidirectional">(x, w, r, b, {lengths}, first) }}"""
    calls = [
        {"x": weights(steps, len(n), 3), "n": np.int32(n), "first": weights(2, len(n), 5)}
        for steps, n in ((1, [1]), (4, [4, 1, 3]), (19, [19, 2, 7, 18, 5]))
    ]
    assert_agrees(model_of(text, **recurrent_weights(gates, 2)), calls, steps=(1, 19), batch=(1, 5))


def test_a_recurrent_layers_code_does_not_grow_and_its_passes_copy_nothing():
    def function(steps):
        text = f"(float[{steps},1,3] x) => (y) {{ y = LSTM<hidden_size=5>(x, w, r, b) }}"
        return lowered(imported(model_of(text, **recurrent_weights(4, 1))))

    short, long = function(4), function(50_000)
    assert len(short.calls) == len(long.calls) and isinstance(long.steps[-1], Repeat)
    (loop,) = (step for step in long.steps if isinstance(step, Repeat))
    assert [call.kernel.family.name for call in loop.steps] == ["product", "vectors", "vectors"]


def test_a_loop_runs_for_an_open_count_and_reads_what_is_around_it():
    """It picks a matrix of constants by its counter, and hands another on untouched, which is still packed."""
    text = """(float[n,2,4] x, float[2,4] first) => (last, rows, again) {
        shape = Shape(x)  count = Gather(shape, zero)
        last, again, rows = Loop(count, , first, w) <body = b (int64 i, bool go, float[2,4] h, float[4,4] m) =>
            (bool on, float[2,4] next, float[4,4] same, float[2,4] old) {
            on = Identity(go)  same = Identity(m)  old = Identity(h)
            row = Gather(x, i)  own = Gather(each, i)  a = MatMul(h, m)  c = MatMul(row, own)
            total = Add(a, c)  next = Tanh(total) }> }"""
    model = model_of(text, zero=0, w=weights(4, 4), each=weights(6, 4, 4))
    graph, _ = assert_agrees(model, [{"x": weights(n, 2, 4), "first": weights(2, 4)} for n in (0, 1, 6)], n=(0, 6))
    assert list(graph.outputs) == ["last", "rows", "again"]
    assert any(isinstance(node.op, MatMul) and node.inputs[1].data is not None for node in nested_nodes(graph))


def test_carried_values_may_change_places():
    text = """(float[9] x, float[9] y) => (p, q) {
        p, q = Loop(count, , x, y) <body = b (int64 i, bool go, float[9] a, float[9] b) =>
            (bool on, float[9] c, float[9] d) { on = Identity(go)  c = Add(a, b)  d = Identity(a) }> }"""
    assert_agrees(model_of(text, count=7), [{"x": weights(9), "y": weights(9, seed=1)}])


@pytest.mark.parametrize(("count", "stacks"), [("count", True), ("five", True), ("", False)])
def test_a_condition_or_a_computed_count_ends_a_loop(count, stacks):
    calls = [doubling_feeds(*each) for each in ((1,), (60,), (1, 2), (1, -3), (1, 9, False))]
    assert_agrees(doubling(count, stacks), calls, 7 if count == "count" else None)


def test_a_stack_without_a_bound_needs_a_limit_and_is_never_cut():
    assert "--data-limit" in blockers_of(doubling("", True))["last"]
    graph, module = assert_agrees(doubling("", True), [doubling_feeds(1)], 7)
    with pytest.raises(InvalidArgument, match="OVER_LIMIT"):
        module.run(doubling_feeds(0.5))
    with pytest.raises(InvalidArgument, match="limit is 7"):
        graph.reference(doubling_feeds(0.5))


def test_loops_and_branches_nest_and_check_their_indices():
    calls = [{"x": weights(5, 4, seed=seed), "picks": [4, -2, seed]} for seed in range(3)]
    _, module = assert_agrees(NESTED, calls)
    out = {"sums": np.full((3, 4), 7, np.float32)}
    with pytest.raises(InvalidArgument, match="BAD_INDEX"):
        module.run({"x": weights(5, 4), "picks": np.array([0, 1, 5])}, out=out)
    assert (out["sums"] == 7).all()


GROWING = """(float[1,3] x, int64 count) => (all) {{
    all = Loop({}, , x) <body = b (int64 i, bool go, float[n,3] rows) => (bool on, float[m,3] more) {{
        on = Identity(go)  total = ReduceSum(rows, axes)  more = Concat<axis=0>(rows, total) }}> }}"""


def test_a_carried_value_may_grow():
    fixed, computed = (model_of(GROWING.format(count), axes=[0], four=4) for count in ("four", "count"))
    calls = [{"x": weights(1, 3), "count": np.array(count)} for count in (0, 1, 5)]
    assert_agrees(fixed, calls[:1])
    assert "--data-limit" in blockers_of(computed)["all"]
    _, module = assert_agrees(computed, calls, 6)
    with pytest.raises(InvalidArgument, match="OVER_LIMIT"):
        module.run({"x": weights(1, 3), "count": np.array(6)})


def test_a_scan_goes_along_any_axis_in_either_direction():
    text = """(float[2,n,3] x, float[n,3] z, float[2,3] first) => (last, ups, downs) {
        last, ups, downs = Scan(first, x, z) <num_scan_inputs=2, scan_input_axes=[-2,0], scan_input_directions=[0,1],
            scan_output_axes=[2,0], scan_output_directions=[0,1],
            body = b (float[2,3] h, float[2,3] a, float[3] c) => (float[2,3] next, float[2,3] up, float[3] down) {
                p = Mul(h, c)  next = Add(p, a)  up = Identity(next)  down = Neg(c) }> }"""
    calls = [{"x": weights(2, n, 3), "z": weights(n, 3), "first": weights(2, 3)} for n in (1, 2, 9)]
    assert_agrees(model_of(text), calls, n=(1, 9))


def test_a_rate_chooses_between_two_streaming_networks():
    """As in Silero VAD."""

    def network(rate, stride):
        return f"""b{rate} () => (float[] p{rate}, float[] s{rate}) {{
            f{rate} = Conv<strides=[{stride}]>(audio, k{rate})  m{rate} = ReduceMean<axes=[2]>(f{rate})
            t{rate} = Transpose<perm=[2,0,1]>(m{rate})  y{rate}, s{rate} = GRU<hidden_size=5>(t{rate}, w, r, b, , state)
            p{rate} = Sigmoid(y{rate}) }}"""

    text = f"""(float[batch,1,64] audio, float[1,batch,5] state, int64 rate) => (speech, next) {{
        is_fast = Equal(rate, fast)
        speech, next = If(is_fast) <then_branch = {network(16, 8)}, else_branch = {network(8, 4)}> }}"""
    model = model_of(text, fast=16000, k16=weights(3, 1, 16), k8=weights(3, 1, 8), **recurrent_weights(3, 1))
    calls = [{"audio": weights(n, 1, 64), "state": weights(1, n, 5), "rate": r} for n, r in ((1, 16000), (3, 8000))]
    assert_agrees(model, calls, batch=(1, 3))


def test_branches_give_different_shapes_and_share_their_weights():
    """As in Optimum's merged decoders."""
    calls = [
        {"x": weights(1, new, 64), "cache": weights(1, past, 64), "sound": weights(1, 3, 64), "use_cache_branch": [use]}
        for new, past, use in ((5, 0, False), (2, 1, False), (1, 5, True), (8, 20, True))
    ]
    graph, _ = assert_agrees(MERGED_DECODER, calls, new=(1, 8), past=(0, 20), heard=(1, 3))
    assert len({array.tobytes() for array in lowered(graph).constants if array.size >= 64 * 64}) == 1


def test_a_branch_on_an_open_size_needs_no_measuring():
    text = """(float[n] x) => (y) { size = Size(x)  is_long = Greater(size, three)
        y = If(is_long) <then_branch = t () => (float[] p) { p = Neg(x) },
            else_branch = e () => (float[] q) { q = Concat<axis=0>(x, x) }> }"""
    graph, _ = assert_agrees(model_of(text, three=3), [{"x": weights(n)} for n in (1, 3, 4, 9)], n=(1, 9))
    assert list(graph.outputs) == ["y"]


def test_what_a_branch_needs_of_the_sizes_binds_only_the_calls_that_take_it():
    text = """(float[1,1,n] x, float[m] mask, bool c) => (y) {
        y = If(c) <then_branch = t () => (float[] p) { f = Conv(x, w)  p = Mul(f, mask) },
            else_branch = e () => (float[] q) { q = Neg(x) }> }"""
    calls = [{"x": weights(1, 1, n), "mask": weights(m), "c": c} for n, m, c in ((9, 5, True), (1, 7, False))]
    _, module = assert_agrees(model_of(text, w=weights(1, 1, 5)), calls, n=(1, 9), m=(2, 9))
    with pytest.raises(InvalidArgument, match="BAD_DIMENSION"):
        module.run({**calls[0], "mask": weights(7), "c": np.array(True)})


def test_a_branch_that_the_shapes_do_not_fit_refuses_its_calls():
    text = """(float[2,3] x, bool c) => (y) { y = If(c) <then_branch = t () => (float[] p) { p = MatMul(x, x) },
        else_branch = e () => (float[] q) { q = Neg(x) }> }"""
    notices, x = [], weights(2, 3)
    module = compile_graph(read_model(model_of(text), SizeRequest(), notices.append))
    assert "one branch of 'y' are refused, because of MatMul 'y/p'" in notices[0]
    assert (module.run({"x": x, "c": np.array(False)})["y"] == -x).all()
    with pytest.raises(InvalidArgument, match="BAD_ARGUMENT"):
        module.run({"x": x, "c": np.array(True)})


def test_bodies_measure_sizes_of_their_own():
    text = """(float[n,6] x, float[m] first, float[k] step, bool c) => (kept, last, sums) {
        kept = If(c) <else_branch = e () => (float[] q) { q = Neg(x) }, then_branch = t () => (float[] p) {
            top = ReduceMax<axes=[1], keepdims=0>(x)  is_high = Greater(top, high)  p = Compress<axis=0>(x, is_high) }>
        last, sums = Scan(first, x) <num_scan_inputs=1,
            body = b (float[] h, float[] row) => (float[] next, float total) {
            is_up = Greater(row, high)  ups = Compress(row, is_up)  total = ReduceSum<keepdims=0>(ups)
            more = Add(step, h)  next = Add(more, total) }> }"""
    rest = {"first": weights(3), "step": weights(3, seed=1)}
    calls = [{"x": weights(n, 6), "c": c, **rest} for n, c in ((7, True), (2, True), (4, False))]
    assert_agrees(model_of(text, high=np.float32(0.7)), calls, n=(1, 7), m=(2, 4), k=(2, 4))


def test_nothing_is_written_where_a_later_measurement_would_put_it():
    """Both `rows` and `sizes` are made before `kept` is counted, and are joined to it along the last axis."""
    text = """(float[3,4] x, int64[3] picks) => (y) {
        rows = Loop(three, yes) <body = b (int64 i, bool go) => (bool on, float[4] row) {
            on = Identity(go)  pick = Gather(picks, i)  row = Gather(x, pick) }>
        sizes = Abs(x)  top = ReduceMax<axes=[0], keepdims=0>(sizes)  is_high = Greater(top, high)
        kept = Compress<axis=1>(x, is_high)  all = Concat<axis=1>(rows, sizes, kept)  y = Softmax(all) }"""
    assert_agrees(model_of(text, three=3, yes=True, high=np.float32(0.5)), [{"x": weights(3, 4), "picks": [2, 0, 1]}])


def test_quantized_layers_in_a_body_run_in_integers():
    text = """(float[2,8] x) => (y) {
        q = QuantizeLinear(x, scale, zero)  real = DequantizeLinear(q, scale, zero)
        m = DequantizeLinear(w, small, zero)
        last = Loop(three, , q) <body = b (int64 i, bool go, int8[2,8] h) => (bool on, int8[2,8] next) {
            on = Identity(go)  r = DequantizeLinear(h, scale, zero)  p = MatMul(r, m)
            pq = QuantizeLinear(p, scale, zero)  pr = DequantizeLinear(pq, scale, zero)
            total = Add(pr, real)  next = QuantizeLinear(total, scale, zero) }>
        y = DequantizeLinear(last, scale, zero) }"""
    scales = {"scale": np.float32(1 / 32), "small": np.float32(1 / 256), "zero": np.int8(0)}
    model = model_of(text, three=3, w=(weights(8, 8) * 127).astype(np.int8), **scales)
    graph, _ = assert_agrees(model, [{"x": weights(2, 8)}])
    assert [node.op.label for node in nested_nodes(graph) if node.output.dtype.is_float] == ["Dequantize"]


def test_blockers_in_bodies_are_named_by_their_path():
    text = """(float[4,4] x, bool c) => (y, z) {
        y = If(c) <then_branch = t () => (float[] p) { p = Barely(x) }, else_branch = e () => (float[] q) {
            q = Loop(three, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] next) {
                on = Identity(go)  next = Hardly(h) }> }>
        z = If(c) <then_branch = t () => (float[] u) { u = Neg(x) },
            else_branch = e () => (float[] v) { v = ReduceMax<keepdims=0>(x) }> }"""
    blockers = blockers_of(model_of(text, three=3))
    assert list(blockers) == ["y/p", "y/q/next", "z"] and "different ranks" in blockers["z"]
