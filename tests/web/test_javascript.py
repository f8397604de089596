"""NAME.mjs under Node."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.compiled import compile_graph
from support.layers import BYTES, convolution
from support.networks import sum_and_product
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.sweeps import feeds_for

import opkiln

pytestmark = pytest.mark.needs("wasm32")
LEAST = "wasm32-simd128"


def arrays(outputs):
    return {name: np.reshape(values, shape) for name, shape, values in outputs}


def assert_same(outputs, expected, atol=0):
    found = arrays(outputs)
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name].astype(wanted.dtype), wanted, rtol=0, atol=atol, strict=True)


@pytest.fixture(scope="module")
def quantized():
    graph = convolution(rng := np.random.default_rng(0), (5, 6), 7, 11, BYTES, size=3, stride=2)
    feeds = feeds_for(rng, graph)
    return compile_graph(graph, "wasm32"), feeds, compile_graph(graph).run(feeds)


def test_each_variant_gives_the_hosts_bits(quantized, in_node):
    module, feeds, expected = quantized
    script = """
        const x = Int8Array.from(given.x), nets = [await load(), await load(undefined, { variant: "wasm32-simd128" })];
        const first = nets[0].run({ x }).y, kept = first.slice();
        assert.notDeepEqual(nets[0].run({ x: x.map((value) => ~value) }).y, kept);
        assert.deepEqual(first, kept);
        answer(nets.map((net) => [net.variant, plain(net.run({ x }))]));"""
    found = dict(in_node(module, script, **feeds))
    assert list(found) == ["wasm32-relaxed", LEAST]
    for outputs in found.values():
        assert_same(outputs, expected)


def test_an_engine_without_relaxed_simd_gets_the_other_variant(quantized, in_node):
    module, feeds, expected = quantized
    script = """
        WebAssembly.validate = () => false;
        const net = await load();
        await assert.rejects(load(undefined, { variant: "wasm32-relaxed" }), refusal("UNSUPPORTED_MACHINE", /lacks/));
        answer([net.variant, plain(net.run({ x: given.x }))]);"""
    variant, outputs = in_node(module, script, **feeds)
    assert variant == LEAST
    assert_same(outputs, expected)


def test_a_module_loads_from_every_kind_of_source(quantized, in_node):
    module, feeds, expected = quantized
    script = """
        import { Worker } from "node:worker_threads";
        const url = new URL("net.wasm", import.meta.url), bytes = fs.readFileSync(url), all = [];
        const compiled = new WebAssembly.Module(bytes), inside = Buffer.concat([Buffer.from("abc"), bytes]).subarray(3);
        const sources = [url, url.href, "module/net.wasm", inside, Uint8Array.from(bytes).buffer, new Blob([bytes])];
        for (const source of [...sources, Promise.resolve(new Response(bytes)), compiled]) {
          all.push(plain((await load(source)).run(given)));
        }
        const work = `const { parentPort, workerData: [url, compiled, given] } = require("node:worker_threads");
          import(url).then((file) => file.default(compiled)).then((net) => parentPort.postMessage(net.run(given).y))`;
        const workerData = [new URL("net.mjs", url).href, compiled, given];
        const y = await new Promise((resolve) => new Worker(work, { eval: true, workerData }).on("message", resolve));
        assert.deepEqual([...y], all[0][0][2]);
        answer(all);"""
    for outputs in in_node(module, script, **feeds):
        assert_same(outputs, expected)


def test_mistakes_are_named(quantized, in_node):
    script = r"""
        const bytes = fs.readFileSync("module/net.wasm"), bad = (message) => refusal("BAD_ARGUMENT", message);
        const other = Buffer.from(bytes.toString("latin1").replace(/"id": "./, '"id": "x'), "latin1");
        await assert.rejects(load(other), bad(/from different builds/));
        await assert.rejects(load("missing.wasm"), bad(/cannot load missing.wasm: ENOENT/));
        await assert.rejects(load(new Response("", { status: 404 })), bad(/answered 404/));
        await assert.rejects(load(Buffer.from("<!doctype html>")), bad(/is not net.wasm/));
        await assert.rejects(load(bytes.subarray(0, 500)), refusal("UNSUPPORTED_MACHINE", /or net.wasm is damaged/));
        await assert.rejects(load(5), bad(/cannot load from number/));
        await assert.rejects(load(bytes, { variant: "fast" }), bad(/variants of net are .*wasm32-relaxed/));

        const net = await load(), x = Int8Array.from(given.x);
        assert.throws(() => net.run(x), bad(/inputs come in an object, by name; the inputs are "x"/));
        assert.throws(() => net.run({}), bad(/input "x" is missing/));
        assert.throws(() => net.run({ x, z: x }), bad(/no input "z"/));
        assert.throws(() => net.run({ x: null }), bad(/must be Int8Array \(int8\), and is null/));
        assert.throws(() => net.run({ x: Float32Array.from(x) }), bad(/is Float32Array; quantize it with the/));
        assert.throws(() => net.run({ x: [...given.x.slice(1), 200] }), bad(/cannot hold 200/));
        assert.throws(() => net.run({ x: x.slice(1) }), refusal("BAD_DIMENSION", /209 elements, .* \[1,5,6,7\]/));
        assert.throws(() => net.run({ x: { data: x, shape: [1, 7, 5, 6] } }), refusal("BAD_DIMENSION", /\[1,7,5,6\]/));
        assert.throws(() => net.run({ x }, { function: "f" }), bad(/has no function "f"/));
        assert.throws(() => net.run({ x }, { dims: { n: 1 } }), bad(/no dimension "n"/));
        assert.throws(() => net.newState(), bad(/keeps no state/));"""
    in_node(quantized[0], script, **quantized[1])


def test_names_stay_data(in_node, tmp_path):
    names = ["__proto__", '"}); throw 1; /* */ `${x}` \\ \n\u2028</script>', "constructor", "größe: 0"]
    module = opkiln.build(sum_and_product(*names), LEAST, name="net")
    script = "answer(plain((await load()).run(Object.fromEntries(given.names.map((name) => [name, given.x])))));"
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    assert_same(in_node(module, script, names=names[:2], x=x), {names[2]: x + x, names[3]: x * x})
    for file in ("net.mjs", "net.d.ts"):
        text = (tmp_path / "module" / file).read_text(encoding="ascii")
        assert "</script" not in text and "throw 1" not in re.sub(r'"(?:[^"\\\n]|\\.)*"', "", text)


def test_sizes_come_from_the_inputs_and_from_the_data(in_node):
    model = model_of(
        """(float[n, length] x, int64[k] picks) => (float[n, half] even, float[k, length] rows, int64[2, m] found) {
            even = Slice(x, zero, far, one, two)
            rows = Gather(x, picks)
            found = NonZero(x)
        }""",
        **{name: np.int64([value]) for name, value in (("zero", 0), ("far", 1000), ("one", 1), ("two", 2))},
    )
    module = opkiln.build(model, LEAST, name="net", dims={"n": (1, 4), "length": (1, 9), "k": (0, 5)})
    calls = [(np.maximum(weights(n, length), 0), np.int64(picks)) for n, length, picks in ((3, 7, [2, -3]), (1, 2, []))]
    script = r"""
        const net = await load(), data = new Float32Array(6), x = { data, shape: [2, 3] };
        assert.throws(() => net.run({ x, picks: [2n] }), refusal("BAD_INDEX", /an index is outside its axis/));
        assert.throws(() => net.run({ x: data, picks: [0] }), refusal("BAD_DIMENSION", /give it as { data, shape }/));
        const tall = { x: { data, shape: [6, 1] }, picks: [0] };
        assert.throws(() => net.run(tall), refusal("BAD_DIMENSION", /n is 6, and the module takes 1 to 4/));
        const { even, found } = net.run({ x: data, picks: [0] }, { dims: { n: 2 } });
        assert.deepEqual([even.shape, found.shape], [[2, 2], [2, 0]]);
        assert.deepEqual(net.run({ x: even, picks: [0] }).even.shape, [2, 1]);
        answer(given.calls.map(([data, shape, picks]) => plain(net.run({ x: { data, shape }, picks }))));"""
    results = in_node(module, script, calls=[(x, x.shape, picks) for x, picks in calls])
    for outputs, (x, picks) in zip(results, calls, strict=True):
        assert_same(outputs, {"even": x[:, ::2], "rows": x[picks], "found": np.array(np.nonzero(x))})


def test_streams_keep_their_own_state(in_node):
    model = model_of(
        """(float[new] x, float[past] before) => (float[all] y, float[all] after) {
            after = Concat<axis = 0>(before, x)
            y = Neg(after)
        }"""
    )
    module = opkiln.build(model, LEAST, name="net", dims={"new": (1, 3), "past": (0, 4)}, states={"before": "after"})
    script = """
        const net = await load(), other = net.newState(), all = (x, state) => [...net.run({ x }, { state }).y];
        assert.deepEqual(all([1, 2]), [-1, -2]);
        assert.deepEqual(all([7], other), [-7]);
        const twin = other.copy();
        assert.deepEqual(all([3]), [-1, -2, -3]);
        const late = other.copy();
        assert.deepEqual([all([8], other), all([9], twin), all([6], late)], [[-7, -8], [-7, -9], [-7, -6]]);
        assert.deepEqual(all([4, 5]), [-1, -2, -3, -4, -5]);
        assert.throws(() => all([6]), refusal("BAD_DIMENSION", /past is 5/));
        net.reset();
        other.reset();
        assert.deepEqual([all([1]), all([2], other), all([3], twin)], [[-1], [-2], [-7, -9, -3]]);
        const foreign = (await load()).newState();
        assert.throws(() => all([1], foreign), refusal("BAD_ARGUMENT", /must come from this module/));"""
    in_node(module, script)


def test_an_operator_list_has_a_function_for_each_table(in_node):
    module = opkiln.build(Path(__file__).parents[2] / "examples/demo/ops.toml", LEAST, name="net")
    rows, bytes_ = 9 * weights(3, 64), np.arange(0, 250, 10, dtype=np.uint8)
    sums = {"x": bytes_, "y": bytes_[::-1].copy(), "min_x": -1.0, "max_x": 3.0, "min_y": 0.0, "max_y": 2.0}
    script = """
        const net = await load();
        assert.throws(() => net.run({}), refusal("BAD_ARGUMENT", /has several functions.*"relu6_rows"/));
        const reversed = { ...given.sums, min_x: 4 };
        assert.throws(() => net.run(reversed, { function: "add_bytes" }), refusal("BAD_ARGUMENT", /returned/));
        assert.deepEqual(net.functions[0].inputs, [{ name: "x", dtype: "float32", shape: ["batch", 64] }]);
        const calls = [[{ x: given.rows }, "relu6_rows"], [given.sums, "add_bytes"]];
        answer(calls.map(([inputs, name]) => plain(net.run(inputs, { function: name }))));"""
    clamped, added = in_node(module, script, rows=rows, sums=sums)
    assert_same(clamped, {"y": rows.clip(0, 6)})
    names = [port.name for port in module.functions[2].outputs]
    assert_same(added, dict(zip(names, map(np.asarray, opkiln.ops.quantized_add(*sums.values())), strict=True)))


def test_external_weights_are_fetched_and_checked(in_node, tmp_path):
    model = model_of("(float[3, 40] x) => (float[3, 500] y) { y = MatMul(x, w) }", w=weights(40, 500))
    module, feeds = opkiln.build(model, "wasm32", name="net", weights="external"), {"x": weights(3, 40)}
    script = """
        const weights = fs.readFileSync("module/net.weights");
        await assert.rejects(load(undefined, { weights: weights.subarray(64) }), refusal("WRONG_WEIGHTS", /cut short/));
        answer([await load(), await load(undefined, { weights })].map((net) => plain(net.run(given))));"""
    for outputs in in_node(module, script, **feeds):
        assert_same(outputs, in_onnx_runtime(model, feeds), atol=1e-5)
    np.testing.assert_array_equal(module.run(feeds)["y"], np.float32(arrays(outputs)["y"]))
    sizes = [(tmp_path / "module" / name).stat().st_size for name in ("net.wasm", "net.weights")]
    assert sizes[0] < 20_000 and sizes[1] < 1.01 * 4 * 40 * 500  # both variants read the same weights
