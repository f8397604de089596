"""ONNX Runtime's fused operators against ONNX Runtime, with open batch (b), tokens (s), past (p) and keys (k)."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.open_axes import run_together

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.onnx.table import RUNTIME_OPERATORS
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import InvalidArgument, UnsupportedModel

BOUNDS = {"b": (1, 3), "s": (1, 5), "p": (0, 4), "k": (1, 6), "t": (1, 9)}
CALLS = [
    {"b": 3, "s": 5, "p": 0, "k": 2, "t": 5},
    {"b": 2, "s": 1, "p": 4, "k": 6, "t": 5},
    {"b": 1, "s": 3, "p": 2, "k": 4, "t": 5},
]
LOWEST = "mask_filter_value=-3.4028234e38"


def integers(low, high, *shape, dtype="int32"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def flags(*shape):
    """The first row keeps nothing."""
    values = integers(0, 2, *shape)
    values.reshape(-1, shape[-1])[0] = 0
    return values


def nibbles(code, *shape):
    low = -8 if code == TensorProto.INT4 else 0
    return integers(low, low + 16, *shape, dtype=helper.tensor_dtype_to_np_dtype(code))


def floats(shape, seed):
    return "float", shape, lambda *extents: 2 * weights(*extents, seed=seed)


INPUTS = {
    **{name: floats("b,s,8", seed) for seed, name in enumerate(["x", "skip", "other"])},
    **{name: floats("b,k,8", seed) for seed, name in enumerate(["keys", "values"], 3)},
    **{name: floats("b,2,k,4", seed) for seed, name in enumerate(["head_keys", "head_values"], 5)},
    **{name: floats("b,2,p,4", seed) for seed, name in enumerate(["past_keys", "past_values"], 7)},
    **{name: floats("b,s,32", seed) for seed, name in enumerate(["narrow_keys", "narrow_values"], 9)},
    **{name: floats("b,2,p,16", seed) for seed, name in enumerate(["cached_keys", "cached_values"], 11)},
    "wide": floats("b,s,64", 13),
    "packed": floats("b,s,128", 14),
    "ragged": floats("b,s,40", 15),
    "heads": floats("b,2,s,8", 16),
    "past": floats("2,b,2,p,4", 17),
    "pair_bias": floats("1,2,s,s", 18),
    "total_bias": floats("b,1,s,t", 19),
    "tokens_first": floats("s,b,8", 20),
    "mask": ("int32", "b,s", flags),
    "total_mask": ("int32", "b,t", flags),
    "pair_mask": ("int32", "b,s,s", flags),
    "key_mask": ("int32", "b,k", flags),
    "ends": ("int32", "b", lambda b: np.arange(b, dtype="int32")),
    "words": ("int32", "b,s", lambda *shape: integers(0, 6, *shape)),
    "segments": ("int32", "b,s", lambda *shape: integers(0, 2, *shape)),
    "positions": ("int64", "b,s", lambda *shape: integers(0, 6, *shape, dtype="int64")),
    "first": ("int64", "1", lambda _: np.array([2])),
    "bytes": ("uint8", "b,s,8", lambda *shape: integers(0, 256, *shape, dtype="uint8")),
    "ones": ("int32", "b,t", lambda *shape: np.ones(shape, "int32")),
    "last": ("int32", "b", lambda b: np.full(b, 4, "int32")),
    "total": ("int32", "1", lambda _: np.array([5], "int32")),
}
CONSTANTS = {
    **{name: weights(8, seed=seed) for seed, name in enumerate(["gamma", "beta", "bias"])},
    **{name: weights(6, 8, seed=seed) for seed, name in enumerate(["table", "places", "kinds"])},
    **{f"{name}{n}": weights(9, n, seed=len(name) + (name == "cos")) for name in ("cos", "sin") for n in (2, 4, 8)},
    **{f"w{n}": weights(8, n) for n in (8, 20, 24)},
    **{f"b{n}": weights(n) for n in (20, 24)},
    "zero": np.array([0]),
    "one": np.array([1]),
    "one32": np.int32(1),
    "step": np.float32(0.02),
    "middle": np.uint8(100),
    # Seven bits, since ONNX Runtime's pairs of products saturate on some processors.
    "w_bytes": integers(-64, 64, 8, 8, dtype="int8"),
    "w_zeros": integers(-9, 9, 8, dtype="int8"),
    "w_steps": abs(weights(8)) / 50,
}


@dataclass
class Case:
    body: str
    constants: dict = field(default_factory=dict)
    tolerance: float = 2e-5

    def model(self):
        """Operators with a leading dot are com.microsoft's, and names that start with y are outputs."""
        words = dict.fromkeys(re.findall(r"\w+", re.sub("<.*?>", "", self.body)))
        inputs = ", ".join(f"{INPUTS[name][0]}[{INPUTS[name][1]}] {name}" for name in words if name in INPUTS)
        outputs = ", ".join(name for name in words if name.startswith("y"))
        model = model_of(f"({inputs}) => ({outputs}) {{ {self.body.replace('= .', '= com.microsoft.')} }}", 21)
        stored = {name: x for name, x in (CONSTANTS | self.constants).items() if name in words}
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
        return model

    def graph(self, bounds=BOUNDS):
        model = self.model()
        used = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
        return read_model(model, SizeRequest(dims={n: b for n, b in bounds.items() if n in used}), lambda _: None)

    def feeds(self, sizes):
        made = ((x.name, *INPUTS[x.name][1:]) for x in self.model().graph.input)
        return {name: make(*(int(sizes.get(n, n)) for n in shape.split(","))) for name, shape, make in made}

    def check(self, outputs, feeds):
        for name, wanted in in_onnx_runtime(self.model(), feeds).items():
            problem = f"{name} of {self.body} for {[x.shape for x in feeds.values()]}"
            found = outputs[name]
            np.testing.assert_allclose(found, wanted, self.tolerance, self.tolerance, err_msg=problem, strict=True)


def in_blocks(bits, inputs="", attributes="", zeros=None):
    """Of 40 rows, so that the third block is short."""
    constants = {
        "q": integers(0, 256, 8, 3, 2 * bits, dtype="uint8"),
        "steps": weights(8, 3) / 2**bits,
        "zeros": integers(0, 256, 8, -(-3 * bits // 8), dtype="uint8") if zeros is None else zeros,
        "groups": integers(0, 3, 40),
    }
    head = f"y = .MatMulNBits<K=40, N=8, block_size=16, bits={bits}{attributes}>"
    return Case(f"{head}(ragged, q, steps{inputs})", constants)


def gathered(attributes, q, steps, zeros=None):
    body = f"y = .GatherBlockQuantized<block_size=16, {attributes}>(q, words, steps{', zeros' * (zeros is not None)})"
    return Case(body, {"q": q, "steps": weights(*steps), "zeros": zeros})


def lstm(attributes, directions, *columns):
    constants = {
        "w": integers(-64, 64, directions, 8, 12, dtype="int8"),
        "r": integers(-64, 64, directions, 3, 12, dtype="int8"),
        "biases": weights(directions, 24),
        "w_step": abs(weights(directions, *columns)) / 50,
        "r_step": abs(weights(directions, *columns, seed=1)) / 50,
        "zeros": np.zeros((directions, *columns), "int8"),
    }
    inputs = 'tokens_first, w, r, biases, "", "", "", "", w_step, zeros, r_step, zeros'
    return Case(f"y, y_h, y_c = .DynamicQuantizeLSTM<hidden_size=3{attributes}>({inputs})", constants)


def grouped(attributes="", new="wide, narrow_keys, narrow_values", rest="last, total", before=""):
    head = f"y, y_keys, y_values = .GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>"
    return Case(f"{before} {head}({new}, cached_keys, cached_values, {rest})")


LENGTHS_OF_A_MASK = """sums = ReduceSum<keepdims=0>(ones, one)  ends_at = Sub(sums, one32)
    shape = Shape<start=1>(ones)  length = Cast<to=6>(shape)"""
# Beside the usual penalty of -10000, a float32 has steps of 0.001.
COARSE = {"tolerance": 5e-3}
CASES = {
    "skip": Case('y, "", "", y_sum = .SkipLayerNormalization(x, skip, gamma, beta, bias)'),
    "skip-plain": Case("y, y_mean, y_factor = .SkipLayerNormalization<epsilon=0.5>(x, skip, gamma)"),
    "skip-simplified": Case("y, y_mean, y_factor, y_sum = .SkipSimplifiedLayerNormalization(x, skip, gamma, bias)"),
    "simplified": Case("y = SimplifiedLayerNormalization<epsilon=0.1, stash_type=1>(x, gamma)"),
    "embed": Case("y, y_ends = .EmbedLayerNormalization(words, segments, table, places, kinds, gamma, beta, mask)"),
    "embed-positions": Case(
        'y, y_ends, y_sum = .EmbedLayerNormalization(words, "", table, places, "", gamma, beta, "", segments)'
    ),
    "attention": Case("y = .Attention<num_heads=2, scale=0.3, qkv_hidden_sizes=[4,4,12]>(x, w20, b20)"),
    "attention-ends": Case(f"y = .Attention<num_heads=2, {LOWEST}>(x, w24, b24, ends)"),
    "attention-starts": Case(
        "stops = Add(ends, ends)  both = Concat<axis=0>(stops, ends)  y = .Attention<num_heads=2>(x, w24, b24, both)",
        **COARSE,
    ),
    "attention-bias": Case(f'y = .Attention<num_heads=2, {LOWEST}>(x, w24, b24, mask, "", pair_bias)'),
    "attention-pairs": Case(f"y = .Attention<num_heads=2, unidirectional=1, {LOWEST}>(x, w24, b24, pair_mask)"),
    "attention-past": Case(
        "y, y_present = .Attention<num_heads=2, unidirectional=1>(x, w24, b24, total_mask, past)", **COARSE
    ),
    "multi-head": Case(f"y = .MultiHeadAttention<num_heads=2, {LOWEST}>(x, keys, values, b24, key_mask)"),
    "multi-head-cached": Case("y = .MultiHeadAttention<num_heads=2>(x, head_keys, head_values, b24)"),
    "multi-head-causal": Case("y = .MultiHeadAttention<num_heads=2, unidirectional=1>(x, skip, other)"),
    "multi-head-past": Case(
        "y, y_keys, y_values = .MultiHeadAttention<num_heads=2, unidirectional=1>"
        "(x, skip, other, b24, total_mask, total_bias, past_keys, past_values)",
        **COARSE,
    ),
    "rotary": Case("y = .RotaryEmbedding(x, positions, cos2, sin2)"),
    "rotary-offset": Case("y = .RotaryEmbedding<interleaved=1>(heads, first, cos4, sin4)"),
    "rotary-part": Case("y = .RotaryEmbedding<rotary_embedding_dim=4, num_heads=2>(heads, positions, cos2, sin2)"),
    "grouped": grouped(", do_rotary=1", rest="ends_at, length, cos8, sin8", before=LENGTHS_OF_A_MASK),
    "grouped-packed": grouped(", do_rotary=1, rotary_interleaved=1", 'packed, "", ""', "last, total, cos8, sin8"),
    "grouped-window": grouped(
        ", local_window_size=2, softcap=1.5, scale=0.4", rest='last, total, "", "", "", total_bias'
    ),
    "matmul": Case("y = .FusedMatMul<transB=1, alpha=0.5>(x, keys)"),
    "matmul-batch": Case("y = .FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(tokens_first, tokens_first)"),
    "dynamic": Case("y = .DynamicQuantizeMatMul(x, w_bytes, w_steps, w_zeros, bias)"),
    "dynamic-plain": Case("y = .DynamicQuantizeMatMul(x, w_bytes, step)"),
    "to-float": Case("y = .MatMulIntegerToFloat(bytes, w_bytes, step, w_steps, middle, w_zeros, bias)"),
    "lstm": lstm("", 1),
    "lstm-both": lstm(', direction="bidirectional"', 2, 12),
    "4-bit": in_blocks(4, attributes=", accuracy_level=1"),
    "4-bit-zeros": in_blocks(4, ', zeros, "", bias'),
    "4-bit-float-zeros": in_blocks(4, ", zeros", zeros=8 * weights(8, 3, seed=1)),
    "2-bit": in_blocks(2),
    "8-bit": in_blocks(8, ", zeros"),
    "gather-int4": gathered("gather_axis=1, quantize_axis=0", nibbles(TensorProto.INT4, 20, 6), (2, 6)),
    "gather-uint4": gathered("bits=4", nibbles(TensorProto.UINT4, 6, 40), (6, 3)),
    "gather-uint4-zeros": gathered(
        "bits=4", nibbles(TensorProto.UINT4, 6, 40), (6, 3), nibbles(TensorProto.UINT4, 6, 3)
    ),
    "gather-bytes": gathered("bits=8", integers(0, 256, 6, 32, dtype="uint8"), (6, 2)),
    "gather-packed": gathered(
        "bits=4", integers(0, 256, 6, 24, dtype="uint8"), (6, 3), integers(0, 256, 6, 2, dtype="uint8")
    ),
}
COMPILED = ("embed", "attention-ends", "attention-past", "rotary-offset", "grouped", "dynamic")


def test_every_operator_has_a_case():
    assert {name.rpartition(".")[2] for name in RUNTIME_OPERATORS} == {
        case.model().graph.node[-1].op_type for case in CASES.values()
    }


@pytest.mark.parametrize("name", CASES)
def test_open_and_fixed_sizes(name):
    case = CASES[name]
    graph = case.graph()
    for sizes in CALLS:
        feeds, fixed = case.feeds(sizes), case.graph({name: (n, n) for name, n in sizes.items()})
        case.check(graph.reference(feeds), feeds)
        case.check(fixed.reference(feeds), feeds)


def test_compiled_code():
    calls = [(name, CASES[name].feeds(sizes)) for name in COMPILED for sizes in CALLS]
    graphs = {name.replace("-", "_"): CASES[name].graph() for name in COMPILED}
    results = run_together(graphs, [(name.replace("-", "_"), feeds) for name, feeds in calls])
    for (name, feeds), outputs in zip(calls, results, strict=True):
        CASES[name].check(outputs, feeds)


@pytest.mark.parametrize("name", ["grouped-packed", "grouped-window"])
def test_rows_of_a_group_query_may_differ_in_length(name):
    """A prompt that is padded at its end, and a step after such a prompt."""
    case, lengths = CASES[name], ([4, 0, 2], [1, 4])
    calls = [("f", case.feeds(sizes) | {"last": np.int32(last)}) for sizes, last in zip(CALLS, lengths, strict=False)]
    for (_, feeds), outputs in zip(calls, run_together({"f": case.graph()}, calls), strict=True):
        case.check(outputs, feeds)


@pytest.mark.parametrize(
    "lengths",
    [{"last": np.int32([4, 5])}, {"last": np.int32([4, -1])}, {"last": np.int32([3, 3]), "total": np.int32([4])}],
)
def test_lengths_that_do_not_fit_the_cache_are_refused(lengths):
    with pytest.raises(InvalidArgument):
        grouped().graph().reference(grouped().feeds(CALLS[1]) | lengths)


def test_a_cache_in_a_state_takes_no_short_row():
    states = {"cached_keys": "y_keys", "cached_values": "y_values"}
    request = SizeRequest(dims={"b": (2, 2), "s": (1, 5), "p": (0, 4)}, states=states)
    graph, feeds = read_model(grouped().model(), request, lambda _: None), grouped().feeds(CALLS[1])
    graph.reference(feeds)
    with pytest.raises(InvalidArgument):
        graph.reference(feeds | {"last": np.int32([4, 3])})


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case("y = .Attention<num_heads=2, do_rotary=1>(x, w24, b24)"), "do_rotary"),
        (Case("y = .Attention(x, w24, b24)"), "num_heads"),
        (Case("y = .MultiHeadAttention<num_heads=2>(x)"), "packed"),
        (Case("a, b, c, y = .MultiHeadAttention<num_heads=2>(x, keys, values)"), "extra output"),
        (Case("y = .MatMulNBits<K=8, N=8, block_size=16>(x, bytes, gamma)"), "computed at run time"),
        (Case("y = .MatMulNBits<K=8, N=9, block_size=16>(x, w_bytes, gamma)"), "do not fit"),
        (in_blocks(4, ", zeros, groups"), "'groups' is not supported"),
        (grouped(", smooth_softmax=1"), "smooth_softmax"),
        (grouped(rest='last, total, "", "", positions'), "'positions' is not supported"),
        (grouped(rest='last, total, "", "", "", "", gamma'), "'gamma' is not supported"),
    ],
)
def test_what_is_not_read_is_refused(case, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        case.graph()
