"""Every supported ONNX operator on extreme and special values: the operands, the cases and who judges each."""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

FLOATS = ("float32", "float16", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
TYPES = (*FLOATS, *INTEGERS, "bool")


def specials(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 39, high // 2, high // 2 + 1, high - 1, high]
        return np.array(values + ([-1, -2, -7, low + 1, low] if low else []), dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-4, 0.5, 1, 1.5, 2.5, 3, 20, 88.5, 104, 255.5]
    sizes += [2.0**limits.nmant + 1, min(2.0**31, float(limits.max) / 2), limits.max, np.inf]
    return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)


def ordinary(dtype, *shape):
    """Never 0, and exact in every type."""
    rng = np.random.default_rng(shape)
    values = rng.integers(1, 4, shape) * (1 if dtype[0] in "ub" else rng.choice([-1, 1], shape))
    return np.asarray(values / 2 if dtype in FLOATS else values % 2 if dtype == "bool" else values).astype(dtype)


def tamed(values):
    """With the largest finite floats so small that no sum of their squares overflows, in whatever order."""
    if values.dtype.name not in FLOATS:
        return values
    limit = np.sqrt(np.finfo(values.dtype).max) / 16
    return np.where(np.isinf(values), values, np.clip(values, -limit, limit))


def sprinkled(dtype, *shape):
    """Items of this shape, with one special value each: in the first place, in the middle, or in the last."""
    values = specials(dtype)
    items = ordinary(dtype, 3, len(values), np.prod(shape))
    for copy, place in zip(items, (0, items.shape[2] // 2, -1), strict=True):
        copy[:, place] = values
    return items.reshape(-1, *shape)


def _rows(dtype):
    """Also rows of nothing but one special value. 19 columns fill a vector and leave a remainder."""
    return np.concatenate([sprinkled(dtype, 19), np.repeat(specials(dtype)[:, None], 19, 1)])


def _divisors(dtype):
    """An integer division by 0 is an error, and that of the lowest value by -1 ends ONNX Runtime's process."""
    values = specials(dtype)
    return values[:, None] if dtype in FLOATS else values[(values != 0) & (values != -1), None]


def _limit(dtype, end):
    if dtype == "bool":
        return np.array(end == "max")
    return np.array(getattr((np.finfo if dtype in FLOATS else np.iinfo)(dtype), end), dtype)


# Functions of the type under test, or fixed arrays. Those in capitals are constants of the model.
OPERANDS = {
    "x": specials,
    "y": lambda t: specials(t)[:, None],
    "Y": lambda t: specials(t)[:, None],
    "pairs": lambda t: np.tile(specials(t), (len(specials(t)), 1)),
    "divisor": _divisors,
    "DIVISOR": _divisors,
    "rows": _rows,
    "terms": lambda t: tamed(_rows(t)),
    "pixels": lambda t: tamed(sprinkled(t, 4, 4, 6)),
    "image": lambda t: sprinkled(t, 4, 4, 6),
    "steps": lambda t: sprinkled(t, 2, 3).transpose(1, 0, 2).copy(),
    "matrix": lambda t: ordinary(t, 19, 5),
    "counts": lambda t: np.array([[1, 0, 0], [3, 4, 12], [600, 0, 9]]).astype(t),
    "heads": lambda t: ordinary(t, 3 * len(specials(t)), 4, 4, 6),
    "two": lambda t: np.array(2, t),
    "ends": lambda t: np.stack([_limit(t, "min"), _limit(t, "max")]),
    "LOWEST": lambda t: _limit(t, "min"),
    "HIGHEST": lambda t: _limit(t, "max"),
    "NEAR_HIGHEST": lambda t: np.array(_limit(t, "max") - (_limit(t, "max") / 2 if t in FLOATS else 5), t),
    **{name: lambda t, v=v: np.array(v).astype(t) for name, v in {"ZERO": 0, "ONE": 1, "TWO": 2, "THREE": 3}.items()},
    **{
        name: lambda t, v=v: np.array(v).astype(t) for name, v in {"HALF": 0.5, "MINUS": -1, "MINUS_HALF": -0.5}.items()
    },
    **{
        f"W{'_'.join(map(str, shape))}": lambda t, shape=shape: ordinary(t, *shape)
        for shape in [(19, 5), (5,), (19,), (4,), (4, 4, 3, 3), (4, 1, 3, 3), (4, 4, 2, 2), (4, 6)]
    },
    **{f"G{n}{d}": lambda t, n=n, d=d: ordinary(t, 1, 2 * n, d) for n in (1, 3, 4) for d in (2, 3)},
    "VARIANCE": lambda t: np.array([0, 1, 0.25, 100], t),
    "ANGLES": lambda t: ordinary(t, 3 * len(specials(t)), 4, 3),
    **{f"as_{t}": specials(t)[:, None] for t in ("float32", "int32", "int64", "bool")},
    "index": np.array(-2),
    "indices": np.array([[0, -1], [-2, 1]]),
    "last": np.array([-1]),
    "small": np.int32([0, -1, 1]),
    "far": np.array([0, 2, -3, -1, 3, -4, 2**32, 2**63 - 1, -(2**63)]),
    "PLACES": np.array([[1], [-2]]),
    "FIRST": np.array([0]),
    "LAST": np.array([-1]),
    "AXIS": np.array(-1),
    "LEAST": np.array([-(2**63)]),
    "MOST": np.array([2**63 - 1]),
    "MOST0": np.array(2**63 - 1),
    "LEAST0": np.array(-(2**63)),
    "DEPTH": np.array(3),
    "KEPT": np.array([False, True]),
    "SWAPPED": np.array([-1, 0]),
    "boxes": lambda t: np.nan_to_num(tamed(sprinkled(t, 4)), posinf=9, neginf=-9)[None, :37],
    "scores": lambda t: np.resize(specials(t)[:-1], (1, 1, 37)),
    "K": np.array([3]),
    "NONE": np.array([], np.int64),
    "PADS": np.array([2, 1]),
    "SPREAD": np.array([2, 1, 1]),
    "TWICE": np.float32([1, 1, 2, 1.5]),
    "FOURFOLD": np.float32([1, 1, 2, 2]),
    "SCALE": np.float32(0.5),
    "COARSE": np.float32(3.1),
    "SHARE": np.float32(1 / 256),
    "FINE": np.float32(1e-7),
    "scale": np.float32(0.3),
    "LEVEL": lambda t: np.array(3, t),
    "level": lambda t: _limit(t, "max"),
    "BYTES": lambda t: np.resize(specials(t), (19, 5)),
    "TAPS": lambda t: np.resize(specials(t), (4, 4, 3, 3)),
    "BIAS": np.int32([0, -70000, 900, 5]),
    "reals": specials("float32"),
    "distances": lambda t: np.array([0, 1, 7, 8, 15, 16, 31, 32, 63, 64, -1]).astype(t)[:, None],
    "grid": lambda t: np.resize(np.float32([-1.2, 0.3, 0.9, -0.4, 1.1, 0.1, -0.7]), (3 * len(specials(t)), 3, 5, 2)),
    "shifts": lambda t: (ordinary(t, 3 * len(specials(t)), 8, 3, 5) / 4 + 0.0625).astype(t),
    "regions": lambda t: np.resize(np.array([[0.3, 0.2, 5.5, 3.7], [2.1, 1.2, 9, 2.9]], t), (3 * len(specials(t)), 4)),
    "owners": lambda t: np.arange(3 * len(specials(t))),
    "targets": lambda t: np.arange(len(specials(t)) * 4) % 19,
    "squares": lambda t: ordinary(t, 5, 3, 3),
    "signal": lambda t: ordinary(t, 2, 12, 1),
    "columns": lambda t: tamed(sprinkled(t, 4, 6)),
    "short": lambda t: ordinary(t, 2, 3, 4),
    "line": lambda t: specials(t)[None, None],
    "places": lambda t: np.arange(len(specials(t)))[None, None] * 2 + 1,
    "cache": lambda t: np.stack([specials(t)] * 2)[..., None],
    "news": lambda t: np.resize(specials(t)[::-1], (2, 3, 1)) if t != "bool" else np.ones((2, 1, 1), t),
    "starts": np.array([1, 0]),
    "theta": lambda t: ordinary(t, 2, 2, 3),
    "experts": lambda t: ordinary(t, 2, 19, 5),
    "choices": lambda t: np.arange(len(specials(t)) * 4)[:, None] % 2,
    "codes": lambda t: (specials(t) % 8).astype(t),
    "KERNELS": lambda t: ordinary(t, 4, 1, 3),
    "COUNT": lambda t: np.array(len(specials(t)) * np.dtype(t).itemsize * 8 // 3),
    "LENGTHS": np.array([2, 1]),
    "SIDES": np.array([3, 4]),
    "BLOCK": np.array([2, 2]),
    "GRID_SIZE": np.array([2, 1, 3, 4]),
    **{name: np.array(value) for name, value in {"FOUR": 4, "BINS": 16, "RATE": 8000}.items()},
    **{name: lambda t, v=v: np.array(v).astype(t) for name, v in {"LOW_HZ": 20, "HIGH_HZ": 3800}.items()},
}


@dataclass(frozen=True)
class Case:
    """`body` makes `z`, and perhaps `z1` and `z2`. Its last node is the operator under test."""

    body: str
    opset: int = 24
    types: tuple[str, ...] = TYPES  # of these, it runs in those that the standard allows
    exact: bool = False  # floats have the same bits
    steps: int = 0  # by which rounded integer results may differ
    standard: str = ""  # how ONNX Runtime departs from the standard, whose reference then judges instead
    either: str = ""  # what the standard leaves open, so that each element may follow either of the two
    formula: object = None  # in place of the standard's reference, where that is wrong or missing
    undefined: object = None  # from the operands, which elements have no defined value


def _each(template, names, **options):
    return [Case(template.replace("@", name), **options) for name in names.split()]


def _all(*bodies, **options):
    return [Case(body, **options) for body in bodies]


def _power(a, b):
    if a.dtype.kind == "f" or b.dtype.kind == "f":
        return np.float_power(a, b).astype(a.dtype)
    return np.where(b < 0, np.float_power(a, b % 2) * (abs(a) == 1), 0).astype(a.dtype) + (b >= 0) * a ** b.clip(0)


def _power_does_not_fit(a, b):
    return ~(abs(np.float_power(a, b)) < 2.0 ** (8 * a.itemsize - 1))


def _does_not_fit(dtype, x):
    limits = np.iinfo(dtype)
    return ~((np.trunc(x) >= np.float64(limits.min)) & (x < np.float64(limits.max + 1)))


def _is_nan(x, *_):
    return np.isnan(x)


def _first_pixel_is_special(images, *_):
    """For a sample outside the image, ONNX Runtime multiplies that pixel by 0."""
    return ~np.isfinite(images[:, :, :1, :1]).all(1, keepdims=True)


def _shrunk(x):
    return np.where(x < -1.5, x + 1, np.where(x > 1.5, x - 1, 0))


def _windows(image, outside):
    padded = np.pad(image, ((0, 0), (0, 0), (1, 0), (1, 1)), constant_values=outside)
    return np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))


def _local_response(x):
    squares = np.pad(x.astype(float) ** 2, ((0, 0), (1, 1), (0, 0), (0, 0)))
    return (x / (1 + 1e-4 / 3 * (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:])) ** 0.75).astype(x.dtype)


def _enlarged(image, _scales):
    return image.repeat(2, 2)[..., np.arange(9) * 2 // 3]


def _whole_mean(rows, _axes):
    return np.array([[int(Fraction(sum(row), len(row)))] for row in rows.tolist()], rows.dtype)


def _sum_leaves_64_bits(rows, _axes):
    limits = np.iinfo(rows.dtype if rows.itemsize == 8 else "int64")
    return np.array([[not limits.min <= sum(row) <= limits.max] for row in rows.tolist()])


def _log_softmax(rows):
    below = rows - rows.max(1, keepdims=True).astype(float)
    return (below - np.log(np.exp(below).sum(1, keepdims=True))).astype(rows.dtype)


def _top(rows, k):
    order = rows.shape[1] - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1][:, : k[0]]
    return np.take_along_axis(rows, order, 1), order


BYTES = ("int8", "uint8")
MS = "com.microsoft."
IN_FLOATS = "it takes integers through floats, which loses digits and saturates"
NAN_BY_PLACE = "whether a NaN wins depends on its place"
POWERS = {"standard": IN_FLOATS, "formula": _power, "undefined": _power_does_not_fit, "types": INTEGERS}
CAST_CODES = {"uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "uint32": 12, "uint64": 13}

ELEMENTWISE = [
    *_each("z = @(x)", "Abs Ceil Floor Identity IsInf IsNaN Neg Not Reciprocal Round Sqrt", exact=True),
    *_each("z = @(x)", "Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Relu Selu Sigmoid Sin"),
    Case("z = Sign(x)", standard="it gives 0 for a float16 NaN"),
    *_each("z = @(x)", "Celu Mish Softplus Softsign Swish Tan Tanh ThresholdedRelu"),
    *_each("z = @(x)", "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh"),
    *_each("z = @(x)", "Expm1 Log1p", opset=29),
    *_each("z = @(matrix, W19_5)", 'GeGLU GeGLU<approximate="tanh"> SwiGLU', opset=29),
    *_each("z = Optional@Element(x)", "Get Has", exact=True),
    *_each("z = Bitwise@(x, y)", "And Or Xor"),
    Case("z = BitwiseNot(x)"),
    *_each('z = BitShift<direction="@">(x, distances)', "LEFT RIGHT", opset=28),
    *(
        Case(f"z = BitCast<to={code}>(x)", 26, tuple(t for t in TYPES if np.dtype(t).itemsize == size), exact=True)
        for size, code in ((1, 3), (2, 5), (4, 6), (8, 11))
    ),
    Case("z = Pack<bits=3>(codes)", 29),
    Case("z = Unpack<bits=3>(x, COUNT)", 29),
    Case("z = Shrink<lambd=1.5, bias=1.0>(x)", standard="it computes every type in float32", formula=_shrunk),
    Case("z = Shrink<bias=0.5>(matrix)"),
    Case('z = Gelu<approximate="tanh">(x)'),
    *_each("z = @<alpha=-2.0>(x)", "Celu Elu HardSigmoid LeakyRelu", types=("float32",)),
    Case("z = LeakyRelu<alpha=0.0>(x)", types=("float32",)),
    Case("z = IsInf<detect_negative=0>(x)"),
    Case("z, z1 = Dropout(x)", exact=True),
    *_each(f"z = {MS}@(x)", "FastGelu Gelu QuickGelu", types=("float32",)),
    Case(f"z = {MS}BiasGelu(rows, W19)", types=("float32",)),
    *_each("z = @(x, y)", "Add Mul Sub And Or Xor Equal Greater GreaterOrEqual Less LessOrEqual", exact=True),
    *_each("z = @(x, y)", "Max Min Mean Sum"),
    Case("z = PRelu(pairs, y)", formula=lambda x, slope: np.where(x < 0, x * slope, x)),
    Case("z = Div(x, divisor)", exact=True),
    Case("z = Div(x, DIVISOR)", types=("float32", "int32")),
    Case("z = Mod(x, divisor)", types=INTEGERS),
    Case("z = Mod<fmod=1>(x, divisor)", exact=True),
    *_each("z = @(x, x)", "Sub Equal Less LessOrEqual", types=("float32",)),
    Case("z = Div(x, x)", types=("float32",)),
    Case("z = Mul(x, ZERO)", types=("float32",), exact=True),
    *_each("z = Pow(x, @)", "y ZERO TWO THREE MINUS", types=FLOATS),
    *_each("z = Pow(x, @)", "y ZERO TWO THREE MINUS", **POWERS),
    *_each("z = Pow(x, @)", "HALF MINUS_HALF", types=FLOATS),
    *_each("z = Pow(x, as_@)", "float32 int64", types=("float32",)),
    Case("z = Pow(x, as_float32)", types=INTEGERS, undefined=_power_does_not_fit),
    Case("z = Pow(x, as_int32)", **POWERS),
    *_all("z = Clip(x, ONE, NEAR_HIGHEST)", "z = Clip(x, THREE, two)"),
    Case("z = Clip(x, , two)", either="a missing bound is the lowest finite value in its text, and none in its body"),
    Case("z = Where(as_bool, x, LOWEST)", exact=True),
    *_each("z = Cast<to=@>(x)", "1 9 10 11", exact=True),
    *(Case(f"z = Cast<to={code}>(x)", types=(*INTEGERS, "bool")) for code in CAST_CODES.values()),
    *(
        Case(f"z = Cast<to={code}>(x)", types=FLOATS, undefined=partial(_does_not_fit, t))
        for t, code in CAST_CODES.items()
    ),
    *_each("z = CastLike(x, as_@)", "float32 bool", exact=True),
]

_POOL = "<kernel_shape=[2,3], pads=[1,1,0,1]>"
WINDOWS = [
    Case(f"z = AveragePool{_POOL}(image)"),
    Case(f"z = LpPool{_POOL}(pixels)", formula=lambda x: np.sqrt((_windows(x, 0) ** 2).sum((4, 5)))),
    Case(f"z = MaxPool{_POOL}(image)", types=BYTES),
    Case(
        f"z = MaxPool{_POOL}(image)",
        types=FLOATS,
        standard=NAN_BY_PLACE,
        formula=lambda x: _windows(x, -np.inf).max((4, 5)),
    ),
    Case("z = Conv<pads=[1,1,1,1]>(image, W4_4_3_3, W4)"),
    Case("z = Conv<group=4>(image, W4_1_3_3)"),
    Case("z = ConvTranspose<strides=[2,2]>(image, W4_4_2_2)"),
    *_each("z = ConvTranspose<@>(image, W4_4_3_3)", "strides=[2,2] strides=[4,1] strides=[2,3],dilations=[3,2]"),
    Case("z = LRN<size=3>(pixels)", standard="its running sum carries NaN past the window", formula=_local_response),
    Case(
        'z = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(image, , TWICE)',
        exact=True,
        formula=lambda x, _, scales: _enlarged(x, scales),
    ),
    Case("z = Upsample(image, TWICE)", 9, exact=True, formula=_enlarged),
    Case('z = Resize<mode="linear">(image, , FOURFOLD)', types=FLOATS),
    Case('z = Resize<mode="linear">(image, , TWICE)', types=BYTES, steps=1),  # ONNX Runtime truncates
    Case('z = Resize<mode="cubic">(pixels, , TWICE)', types=FLOATS),
    Case("z = GlobalLpPool(pixels)"),
    Case("z = MaxUnpool<kernel_shape=[2], strides=[2]>(line, places)", exact=True),
    Case("z = Col2Im(columns, SIDES, BLOCK)"),
    Case('z = GridSample<mode="nearest">(image, grid)', exact=True),
    Case("z = GridSample(pixels, grid)", types=FLOATS),
    Case("z = DeformConv(pixels, W4_4_2_2, shifts)", undefined=_first_pixel_is_special),
    Case("z = RoiAlign<output_width=2>(pixels, regions, owners)", undefined=_first_pixel_is_special),
    Case("z = AffineGrid(theta, GRID_SIZE)"),
    Case("z, z1 = CausalConvWithState(columns, KERNELS)", 29),
]

PRODUCTS = [
    *_each("z = MatMul(terms, @)", "matrix W19_5"),
    Case('z = Einsum<equation="ij,jk->ki">(terms, matrix)'),
    Case("z = Gemm<alpha=0.5, beta=-2.0>(terms, W19_5, W5)", types=FLOATS),
    Case("z = Gemm<alpha=3.0>(rows, W19_5, W5)", types=INTEGERS, formula=lambda a, b, c: 3 * a @ b + c),
    Case("z = Gemm<alpha=0.5, beta=1.5, transA=1>(matrix, W19_5, W5)", types=INTEGERS),
    Case("z = RNN<hidden_size=2>(steps, G13, G12)"),
    Case("z = GRU<hidden_size=2>(steps, G33, G32)"),
    Case("z, z1, z2 = LSTM<hidden_size=2>(steps, G43, G42)"),
    Case("z = Attention(heads, heads, pixels)"),
    Case("z = RotaryEmbedding(image, ANGLES, ANGLES)"),
    Case("z = ai.onnx.preview.FlexAttention(heads, heads, heads)", 26, standard="it lacks the operator"),
    Case('z, z1 = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(short, short, short)', 29),
    Case("z = GroupedMatMul(terms, experts, choices)", 29),
    Case("z = Det(squares)"),
    Case("z = DFT(signal)"),
    Case("z = STFT(signal, FOUR, , FOUR)"),
    Case("z = MelWeightMatrix(FOUR, BINS, RATE, LOW_HZ, HIGH_HZ)"),
]

REDUCTIONS = [
    *_each("z = Reduce@(terms, LAST)", "L1 L2 Mean Sum SumSquare", types=FLOATS),
    Case("z = ReduceProd(terms, LAST)", types=FLOATS),
    *_each("z = Reduce@(rows, LAST)", "L1 Prod Sum", types=INTEGERS, standard=IN_FLOATS),
    Case(
        "z = ReduceSumSquare(rows, LAST)",
        types=INTEGERS,
        standard=IN_FLOATS,
        formula=lambda x, _: (x * x).sum(1, x.dtype, keepdims=True),
    ),
    Case(
        "z = ReduceMean(rows, LAST)",
        types=INTEGERS,
        standard=IN_FLOATS,
        formula=_whole_mean,
        undefined=_sum_leaves_64_bits,
    ),
    Case("z = ReduceL2(counts, LAST)", types=INTEGERS),
    Case(
        "z = ReduceLogSum(counts, LAST)",
        types=INTEGERS,
        formula=lambda x, _: np.log(x.sum(1, keepdims=True)).astype(x.dtype),
    ),
    Case(
        "z = ReduceLogSumExp(counts, LAST)",
        types=INTEGERS,
        formula=lambda x, _: np.logaddexp.reduce(x * 1.0, 1, keepdims=True).astype(x.dtype),
    ),
    *_each("z = Reduce@(rows, LAST)", "Max Min", standard=NAN_BY_PLACE),
    *_each("z = Reduce@(rows, LAST)", "LogSum LogSumExp", types=FLOATS),
    *_each("z = Reduce@<keepdims=0>(x)", "Mean Sum", types=("float32",)),
    *_each("z = @<axis=1>(rows)", "ArgMax ArgMin Hardmax", standard=NAN_BY_PLACE),
    Case("z = Softmax(rows)"),
    Case("z = LogSoftmax(rows)", standard="in float64 it gives numbers for a row with NaN", formula=_log_softmax),
    Case("z = LpNormalization(terms)"),
    Case("z = CumSum(terms, AXIS)"),
    Case("z = CumProd(terms, AXIS)", 26),
    Case("z = LogCumSumExp<axis=1>(rows)", 29),
    Case('z = NegativeLogLikelihoodLoss<reduction="none">(rows, targets)'),
    Case(
        'z = SoftmaxCrossEntropyLoss<reduction="none">(terms, targets)',
        standard="in float64 it gives numbers for a row with NaN",
        formula=lambda rows, targets: -_log_softmax(rows)[np.arange(len(rows)), targets],
    ),
    Case(
        'z = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=2, ngram_counts=[0,2],'
        " ngram_indexes=[1,0,2], pool_int64s=[2,-1,0,3], weights=[0.5,0.5,2.0]>(x)"
    ),
    Case("z = GlobalAveragePool(image)"),
    Case("z = GlobalMaxPool(image)", standard=NAN_BY_PLACE, formula=lambda x: x.max((2, 3), keepdims=True)),
    Case("z = BatchNormalization(image, W4, W4, W4, VARIANCE)"),
    Case("z = GroupNormalization<num_groups=2>(pixels, W4, W4)"),
    Case("z = InstanceNormalization(pixels, W4, W4)"),
    # No row of one large value: there the last bit of the mean decides the result.
    Case("z = LayerNormalization<axis=2>(pixels, W4_6, W4_6)"),
    Case("z = RMSNormalization(terms, W19)", types=("float32", "float16")),
    Case("z = RMSNormalization(matrix, W5)", types=("float64",)),  # the standard squares in float32, ONNX Runtime not
    Case("z = MeanVarianceNormalization<axes=[2,3]>(pixels)"),
    Case("z, z1 = TopK(rows, K)", standard=NAN_BY_PLACE, formula=_top),
]

MOVEMENT = _all(
    "z = Concat<axis=0>(x, x)",
    "z = CenterCropPad(x, K)",
    "z = DepthToSpace<blocksize=2>(image)",
    "z = SpaceToDepth<blocksize=2>(image)",
    "z = Expand(x, SPREAD)",
    "z = EyeLike<k=1>(rows)",
    "z = Flatten<axis=0>(x)",
    "z = Pad(x, PADS, NEAR_HIGHEST)",
    'z = Pad<mode="edge">(x, PADS)',
    "z = Reshape(y, LAST)",
    "z = Shape(x)",
    "z = Size(x)",
    "z = Slice(x, MOST, LEAST, FIRST, LAST)",
    "z, z1 = Split<num_outputs=2>(x)",
    "z = Squeeze(y)",
    "z = Tile(x, K)",
    "z = Transpose(rows)",
    "z = Unsqueeze(x, FIRST)",
    "z = Gather(y, small)",
    "z = Gather(x, index)",
    "z = Gather<axis=1>(rows, index)",
    "z = GatherElements(rows, indices)",
    "z = GatherND(rows, indices)",
    "z = GatherND(x, last)",
    "z = ScatterND(x, PLACES, ends)",
    "z = TensorScatter(cache, news, starts)",
    "z = ReverseSequence<batch_axis=0, time_axis=1>(cache, LENGTHS)",
    "z = OneHot(far, DEPTH, ends)",
    "z = Trilu(rows, index)",
    "z = Range(THREE, MINUS, MINUS)",
    exact=True,
)
MOVEMENT += [
    *_all(
        "z = Reshape(two, NONE)",
        "z = Expand(two, NONE)",
        "z = Tile(two, NONE)",
        "z = OneHot(index, DEPTH, ends)",
        "z = ReduceMax(two)",
        "z = ReduceMean(two)",
        'z = Einsum<equation=",->">(two, two)',
        "z = MatMul(x, x)",
        types=("float32", "int64"),
    ),
    *_each("z = Trilu(rows, @)", "MOST0 LEAST0", types=("float32",)),
    *_all(
        "z = Range(NEAR_HIGHEST, HIGHEST, TWO)",
        "z = Range(LOWEST, HIGHEST, NEAR_HIGHEST)",
        types=INTEGERS,
        standard=IN_FLOATS,
        formula=lambda *ends: np.array(range(*map(int, ends)), ends[0].dtype),
    ),
    Case("z = OneHot(x, DEPTH, PADS)", types=INTEGERS),
    Case("z = Scatter(x, starts, ends)", 9, exact=True),
    Case("z = Constant<value=LOWEST>()", exact=True),
    Case("z = ConstantOfShape<value=HIGHEST>(K)", exact=True),
    *_each("z = @(THREE)", "BlackmanWindow HammingWindow HannWindow"),
]

FINDING = [
    *_all("z = Compress(x, KEPT)", "z = ScatterElements(x, SWAPPED, ends)", exact=True),
    Case("z = NonZero(x)"),
    Case(
        "z = Unique(x)",
        standard="it puts NaN into an ordered map",
        formula=lambda x: np.unique(x, equal_nan=False),
    ),
    Case("z = NonMaxSuppression(boxes, scores, K)"),
]

_Q, _FINE = "SCALE, LEVEL", "FINE, HIGHEST"
QUANTIZED = [
    *_each("z = QuantizeLinear(reals, @, LEVEL)", "SCALE FINE scale", types=INTEGERS, undefined=_is_nan),
    Case(f"z = {MS}QuantizeLinear(reals, {_Q})", types=BYTES, undefined=_is_nan),
    *_each("z = DequantizeLinear(x, @, HIGHEST)", "COARSE scale", types=(*BYTES, "int16", "uint16"), exact=True),
    Case("z = DequantizeLinear(x, COARSE)", types=("int32",), exact=True),
    *_each("z, z1, z2 = DynamicQuantizeLinear(@)", "ZERO HIGHEST LOWEST matrix"),
    Case(
        f"z = {MS}QLinearReduceMean<axes=[1], keepdims=0>(rows, {_Q}, {_Q})",
        types=BYTES,
        formula=lambda x, *_: np.rint(x.mean(1)).astype(x.dtype),
    ),
    Case("z = MatMulInteger(rows, BYTES, level, LOWEST)"),
    Case("z = ConvInteger<pads=[1,1,1,1]>(image, TAPS, level, LOWEST)"),
    *_all(
        f"z = {MS}DequantizeLinear(x, {_Q})",
        f"z = QLinearMatMul(rows, {_Q}, W19_5, {_Q}, COARSE, LEVEL)",
        f"z = QLinearConv(image, {_Q}, W4_4_3_3, SCALE, ZERO, COARSE, LEVEL, BIAS)",
        f"z = {MS}QGemm(rows, {_Q}, W19_5, SCALE, ZERO, , COARSE, LEVEL)",
        *(f"z = {MS}QLinear{name}(x, {_Q}, y, COARSE, HIGHEST, COARSE, LEVEL)" for name in ("Add", "Mul")),
        *(f"z = {MS}QLinear{name}(x, {_Q}, {y})" for name in ("LeakyRelu", "Sigmoid") for y in (_Q, _FINE)),
        f"z = {MS}QLinearAveragePool<kernel_shape=[2,3]>(image, {_Q}, {_Q})",
        f"z = {MS}QLinearGlobalAveragePool(image, {_Q}, {_Q})",
        f"z = {MS}QLinearSoftmax<axis=1, opset=13>(rows, {_Q}, SHARE, LOWEST)",
        f"z = {MS}QLinearConcat<axis=0>({_Q}, x, {_FINE}, x, COARSE, LOWEST)",
        f"z = {MS}QLinearWhere(as_bool, x, {_Q}, x, COARSE, LOWEST, {_Q})",
        types=BYTES,
        steps=1,
    ),
]

GROUPS = {
    "elementwise": ELEMENTWISE,
    "windows": WINDOWS,
    "products": PRODUCTS,
    "reductions": REDUCTIONS,
    "movement": MOVEMENT,
    "finding": FINDING,
    "quantized": QUANTIZED,
}
