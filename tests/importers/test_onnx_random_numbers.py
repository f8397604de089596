"""Random operators: the published generator, the right distributions, and the same numbers wherever they run."""

import math

import numpy as np
import pytest
from support.compiled import compile_graph, run_compiled, run_fenced
from support.onnx_models import model_of

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.randomness import RandomBits

COUNT = 100_000
MODEL = f"""(float[n] chances) => (float[n] u, float[n] v, float[n] z, bool[n] coins, int32[1,{COUNT}] classes) {{
    u = RandomUniformLike<low=-1.0, high=3.0>(chances)  v = RandomUniformLike<low=-1.0, high=3.0>(chances)
    z = RandomNormalLike<mean=1.0, scale=2.0>(chances)  coins = Bernoulli<dtype=9>(chances)
    classes = Multinomial<sample_size={COUNT}>(logits) }}"""
SHARES = np.float32([0.5, 0, 0.1, 0.4])
CHANCES = np.tile(SHARES * 2, COUNT // 4)
ROOM = 2 / math.sqrt(COUNT)  # the Kolmogorov distance that one sample in 1,500 exceeds


def imported(model, **dims):
    return read_model(model, SizeRequest(dims=dims), pytest.fail)


@pytest.fixture(scope="module")
def graph():
    with np.errstate(divide="ignore"):
        return imported(model_of(MODEL, logits=np.log(SHARES)[None] + 3), n=(0, COUNT))


@pytest.fixture(scope="module")
def module(graph):
    return compile_graph(graph)


def test_the_generator_gives_the_published_answers():
    """The three that Random123 lists for threefry2x32 with 20 rounds."""
    counters = np.uint32([[0, 0], [2**32 - 1] * 2, [0x243F6A88, 0x85A308D3]]).view(np.int32)
    keys = np.uint64([0, 2**64 - 1, 0x03707344_13198A2E]).view(np.int64)
    feeds = {"position": counters[:, 0], "stream": counters[:, 1], "seed": keys}
    graph = Graph([Tensor(name, (3,), x.dtype.name) for name, x in feeds.items()])
    graph.outputs["bits"] = graph.add(RandomBits(), *graph.inputs)
    for outputs in (graph.reference(feeds), run_compiled(graph, feeds)):
        assert outputs["bits"].tolist() == [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]


def test_distributions(module):
    drawn, steps = module.run({"chances": CHANCES}), np.arange(COUNT) / COUNT
    below = np.vectorize(math.erf)((drawn["z"] - 1) / 2 / math.sqrt(2)) / 2 + 0.5
    for fractions in ((drawn["u"] + 1) / 4, below):
        assert np.abs(np.sort(fractions) - steps).max() < ROOM
    assert drawn["u"].min() >= -1 and drawn["u"].max() < 3
    streams = [drawn["u"], np.roll(drawn["u"], 1), drawn["v"], drawn["z"]]
    assert np.abs(np.corrcoef(streams) - np.eye(4)).max() < 2 * ROOM
    coins, classes = drawn["coins"].reshape(-1, 4).mean(0), np.bincount(drawn["classes"][0]) / COUNT
    assert (coins[0], coins[1], classes[1]) == (1, 0, 0)
    assert np.abs(coins - 2 * SHARES).max() < 2 * ROOM and np.abs(classes - SHARES).max() < ROOM


def test_the_seed_alone_decides(graph, module):
    feeds = {"chances": CHANCES, "seed": np.int64(-(2**40))}
    wanted, drawn = graph.reference(feeds), run_fenced(module, feeds)
    for name in ("u", "v", "coins"):
        np.testing.assert_array_equal(drawn[name], wanted[name])
    np.testing.assert_allclose(drawn["z"], wanted["z"], atol=1e-5)
    np.testing.assert_equal(run_fenced(module, feeds, threads=3), drawn)
    unseeded = module.run({"chances": CHANCES})
    np.testing.assert_equal(module.run(feeds | {"seed": 0}), unseeded)
    assert (unseeded["u"] != drawn["u"]).mean() > 0.99


def test_passes_and_own_seeds_have_their_own_numbers():
    text = """(float seed) => (float[3,5] rows, float[5] own) {{ own = RandomUniform<shape=[5], seed={}>()
        rows = Loop(three, "") <body = pass (int64 i, bool going) => (bool on, float[5] row) {{
            on = Identity(going)  drawn = RandomUniform<shape=[5]>()  row = Add(drawn, seed) }}> }}"""
    graph, other = (imported(model_of(text.format(own), three=3)) for own in ("1.0", "2.0"))
    feeds = {"seed": np.float32(0), "seed_2": np.int64(5)}
    drawn = run_compiled(graph, feeds)
    np.testing.assert_equal(drawn, graph.reference(feeds))
    assert len({*drawn["rows"].flat, *drawn["own"], *other.reference(feeds)["own"]}) == 25
