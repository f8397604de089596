"""Every TFLite operator on the extreme and special values of a type, and on tensors of rank 0."""

import struct

import numpy as np
from support.tflite_cases import add_postprocess, add_typed
from support.tflite_files import TfliteFile

from opkiln.codegen.importers.tflite.records import OMITTED

# Bytes come with a scale and without one.
TYPES = ("float32", "quantized int8", "quantized uint8", "int8", "uint8", "int16", "int32", "int64", "bool")
EDGE_CASES = {}


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True] * 4)
    if dtype == "float32":
        limits = np.finfo(dtype)
        sizes = [0, limits.tiny, 1e-10, 0.5, 1, 1.5, 2.5, 3, 7, 89, 256, 40000.7, 2**31, 2**63, limits.max, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan, 0.1], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [low, low + 1, low // 2, -7, -2, -1, 0, 1, 2, 3, 7, high // 2, high // 2 + 1, high - 1, high, 6]
    ).astype(dtype)


class EdgeFile(TfliteFile):
    """With `scalar`, every input that an operator lets have rank 0 has it."""

    def __init__(self, kind, type_name, scalar):
        super().__init__()
        self.kind, self.dtype, self.scalar = kind, type_name.split()[-1], scalar
        self.is_quantized, self.values, self.feeds = " " in type_name, edge_values(self.dtype), {}
        self.like = {"dtype": self.dtype, "quant": self.q()}

    def q(self, scale=0.05, zero_point=-7):
        """Stated for int8."""
        return (scale, zero_point + 128 * (self.dtype == "uint8")) if self.is_quantized else None

    def fed(self, values, dtype=None, quant=None):
        values = np.asarray(values, dtype or self.dtype)
        index = self.input(values.shape, values.dtype.name, None if dtype else quant or self.q())
        self.feeds[self.tensors[index].name] = values
        return index

    def x(self, values=None, quant=None):
        values = self.values if values is None else values
        return self.fed(values.flat[3] if self.scalar else values, quant=quant)

    def pairs(self, seconds=None):
        """Each value beside each, along the last axis."""
        return np.stack(np.meshgrid(self.values, self.values if seconds is None else seconds), -1).reshape(-1, 2)

    def image(self, channels=1):
        """A batch with one value in each item, among ordinary ones."""
        image = np.ones((self.values.size, 2, 2, channels), self.dtype)
        image[:, 0, 1, 0] = self.values
        return self.fed(image)

    def weights(self, *shape):
        values = np.resize([1, -2, 3] if self.dtype == "float32" else [127, -127, 3], shape).astype(self.dtype)
        return self.constant(values, self.dtype, self.q(0.01, 0))

    def bias(self, count):
        return self.constant([1] * count, *(("int32", (0.05 * 0.01, 0)) if self.is_quantized else (self.dtype,)))

    def integers(self, *values):
        return [self.constant(value) for value in values]

    def for_rank(self, usual, scalar=()):
        return self.constant(scalar if self.scalar else usual)

    def op(self, inputs, table="", **options):
        return self.add(self.kind, inputs, table, **options)


def covers(kinds, scalar=True):
    """`scalar` is whether the case has a form of rank 0."""

    def register(build):
        EDGE_CASES.update(dict.fromkeys(kinds.split(), (build, scalar)))
        return build

    return register


def edge_files(type_name, scalar):
    for kind, (build, has_scalar) in EDGE_CASES.items():
        if has_scalar or not scalar:
            build(file := EdgeFile(kind, type_name, scalar))
            yield file


_FIXED_OUTPUTS = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0), "LOG_SOFTMAX": (1 / 16, 127)}
_FIXED_OUTPUTS |= {"SOFTMAX": _FIXED_OUTPUTS["LOGISTIC"], "L2_NORMALIZATION": _FIXED_OUTPUTS["TANH"]}


@covers("ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGICAL_NOT LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
@covers("ROUND SIGN SIN SQUARE TANH ZEROS_LIKE")
def unary(f):
    f.op([f.x()], quant=f.q(*_FIXED_OUTPUTS.get(f.kind, ())))


@covers("SQRT RSQRT")
def roots(f):
    f.op([f.x(quant=f.q(0.05, -128))])  # LiteRT refuses quantized values below 0


@covers("FlexErf")
def erf(f):
    f.op([f.x()], custom=b"")


@covers("GELU")
def gelu(f):
    for approximate in (False, True):
        f.op([f.x()], "GeluOptions", Approximate=approximate)


@covers("LEAKY_RELU")
def leaky_relu(f):
    for alpha in (0.2, 1.5):
        f.op([f.x()], "LeakyReluOptions", Alpha=alpha)


@covers("ADD SUB MUL DIV")
def arithmetic(f):
    for activation in (0, 3):
        f.op(_operands(f), f"{f.kind.title()}Options", FusedActivationFunction=activation)


def _operands(f):
    seconds = f.values
    if f.kind == "FLOOR_DIV" or (f.dtype != "float32" and f.kind in ("DIV", "FLOOR_MOD")):
        seconds = seconds[seconds != (f.q()[1] if f.is_quantized else 0)]  # which is an error
    if f.dtype != "float32" and f.kind == "POW":
        seconds = seconds[seconds >= 0]  # LiteRT refuses the others
    pairs = f.pairs(seconds)
    if f.dtype.startswith("int") and f.kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        pairs = pairs[(pairs != (f.values.min(), -1)).any(1)]  # on which LiteRT wraps, saturates or dies, by type
    return [f.x(column) for column in pairs.T]


@covers("FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE ADD_N")
def binary(f):
    f.op(_operands(f))


@covers("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
def comparison(f):
    f.op(_operands(f), dtype="bool")


@covers("SELECT SELECT_V2")
def select(f):
    choices = True if f.scalar else np.arange(f.values.size) % 3 == 0
    f.op([f.fed(choices, "bool"), f.x(), f.x(f.values[::-1])], **f.like)


@covers("CAST")
def cast(f):
    x = f.x()
    for dtype in TYPES:
        if " " not in dtype:
            f.op([x], dtype=dtype)


@covers("QUANTIZE")
def quantize(f):
    for dtype in ("int8", "uint8"):
        f.op([f.x()], dtype=dtype, quant=(0.5, 3))


@covers("DEQUANTIZE")
def dequantize(f):
    f.op([f.x()], dtype="float32")


@covers("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL")
def reduction(f):
    x = f.x(f.pairs())
    for axes in ([0], []) if f.scalar else ([1],):
        f.op([x, f.constant(axes)], "ReducerOptions", KeepDims=f.scalar)
    if f.scalar:
        f.op([f.fed(f.values[3:5]), f.constant(0)], "ReducerOptions")


@covers("ARG_MAX ARG_MIN")
def arg_extreme(f):
    x = f.fed(f.values[3:6] if f.scalar else f.pairs())
    f.op([x, f.constant(-1)], f"Arg{f.kind[4:].title()}Options", dtype="int32", OutputType=2)


@covers("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION", scalar=False)
def normalization(f):
    options = {"table": "SoftmaxOptions", "Beta": 1} if f.kind == "SOFTMAX" else {}
    f.op([f.x(f.pairs())], quant=f.q(*_FIXED_OUTPUTS[f.kind]), **options)


@covers("LOCAL_RESPONSE_NORMALIZATION", scalar=False)
def local_response(f):
    f.values = f.values[
        ~(np.abs(f.values.astype(float)) > 7) & (f.values == f.values)
    ]  # LiteRT's running sums keep others
    f.op([f.image(4)], "LocalResponseNormalizationOptions", Radius=1, Bias=1, Alpha=0.1, Beta=0.75)


@covers("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", scalar=False)
def pooling(f):
    f.op([f.fed(f.pairs()[None, :, :, None])], "Pool2DOptions", StrideH=1, StrideW=1, FilterHeight=1, FilterWidth=2)


@covers("CONV_2D DEPTHWISE_CONV_2D", scalar=False)
def convolution(f):
    shape, table = ((2, 1, 2, 2), "Conv2DOptions") if f.kind == "CONV_2D" else ((1, 1, 2, 2), "DepthwiseConv2DOptions")
    f.op([f.image(2), f.weights(*shape), f.bias(2)], table, StrideH=1, StrideW=1)


@covers("TRANSPOSE_CONV", scalar=False)
def transposed_convolution(f):
    inputs = [f.constant([f.values.size, 4, 4, 2]), f.weights(2, 3, 3, 1), f.image(), f.bias(2)]
    f.op(inputs, "TransposeConvOptions", StrideH=2, StrideW=2)


@covers("Convolution2DTransposeBias", scalar=False)
def mediapipe(f):
    inputs = [f.image(), f.weights(2, 2, 2, 1), f.bias(2)]
    f.op(inputs, shape=(f.values.size, 4, 4, 2), custom=struct.pack("<3i", 1, 2, 2))


@covers("FULLY_CONNECTED")
def fully_connected(f):
    f.op([f.x(f.pairs()), f.weights(2, 1 if f.scalar else 2), OMITTED], "FullyConnectedOptions")


@covers("BATCH_MATMUL", scalar=False)
def batch_matmul(f):
    f.op([f.fed(f.values[:, None]), f.fed(f.values[None])], "BatchMatMulOptions")


@covers("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", scalar=False)
def resize(f):
    table = f"{f.kind.title().replace('_', '')}Options"
    f.op([f.image(), f.constant([3, 5])], table, HalfPixelCenters=True)


@covers("DEPTH_TO_SPACE SPACE_TO_DEPTH", scalar=False)
def depth_blocks(f):
    f.op([f.image(4)], f"{f.kind.title().replace('_', '')}Options", BlockSize=2)


@covers("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", scalar=False)
def batch_blocks(f):
    f.op([f.image(), *f.integers([2, 1], [[1, 1], [0, 0]])])


@covers("RESHAPE BROADCAST_TO")
def to_shape(f):
    f.op([f.x(), f.constant([1, 1] if f.scalar else [2, -1] if f.kind == "RESHAPE" else [2, f.values.size])])
    if f.scalar:
        f.op([f.x(), f.constant([])])


@covers("SQUEEZE")
def squeeze(f):
    f.op([f.x(f.values[None])], "SqueezeOptions")


@covers("EXPAND_DIMS")
def expand_dims(f):
    f.op([f.x(), f.constant(-1)])


@covers("TRANSPOSE")
def transpose(f):
    f.op([f.x(f.values.reshape(2, -1)), f.for_rank([1, 0])])


@covers("TILE")
def tile(f):
    f.op([f.x(), f.for_rank([2])])


@covers("REVERSE_V2")
def reverse(f):
    f.op([f.x(), f.for_rank([0])])


@covers("CONCATENATION")
def concatenation(f):
    f.op([f.x(), f.x(f.values[::-1])], "ConcatenationOptions")


@covers("PACK")
def pack(f):
    f.op([f.x(), f.x(f.values[::-1])], "PackOptions", ValuesCount=2)


@covers("UNPACK")
def unpack(f):
    f.op([f.fed(f.values[:2] if f.scalar else f.values.reshape(2, -1))], "UnpackOptions", outputs=2, Num=2)


@covers("SPLIT", scalar=False)
def split(f):
    f.op([f.constant(0), f.x()], "SplitOptions", outputs=2, NumSplits=2)


@covers("SPLIT_V", scalar=False)
def split_v(f):
    f.op([f.x(), *f.integers([3, -1], 0)], "SplitVOptions", outputs=2, NumSplits=2)


@covers("SLICE")
def slice_(f):
    f.op([f.x(), f.for_rank([1]), f.for_rank([-1])])


@covers("STRIDED_SLICE")
def strided_slice(f):
    if f.scalar:
        f.op([f.x(), *f.integers([0], [0], [1])], "StridedSliceOptions", NewAxisMask=1)
    bounds = f.integers([2**31 - 1 if not f.scalar else 1], [-(2**31)], [1 if f.scalar else -1])
    f.op([f.fed(f.values), *bounds], "StridedSliceOptions", ShrinkAxisMask=f.scalar)


@covers("PAD PADV2 MIRROR_PAD")
def pad(f):
    inputs = [f.x(), f.for_rank([[2, 1]], np.zeros((0, 2)))]
    if f.kind != "PADV2":
        f.op(inputs, "MirrorPadOptions" if f.kind == "MIRROR_PAD" else "")
    for fill in f.values[[-3, -2]] if f.kind == "PADV2" else ():
        f.op([*inputs, f.constant(fill, f.dtype, f.q())])


@covers("GATHER GATHER_ND")
def gather(f):
    indices = np.array(3) if f.scalar else np.arange(f.values.size)[::-1]
    for dtype in ("int32", "int64"):
        f.op([f.fed(f.values), f.fed(indices if f.kind == "GATHER" else indices[..., None], dtype)])


@covers("DYNAMIC_UPDATE_SLICE", scalar=False)
def dynamic_update_slice(f):
    for start in (-(2**31), 1, 2**31 - 1):
        f.op([f.fed(f.values), f.fed(f.values[:-3:-1]), f.fed([start], "int32")])


@covers("EMBEDDING_LOOKUP", scalar=False)
def embedding_lookup(f):
    f.op([f.fed([1, 0], "int32"), f.constant(f.values.reshape(2, -1), f.dtype, f.q())], **f.like)


@covers("ONE_HOT")
def one_hot(f):
    indices = f.fed(1 if f.scalar else edge_values("int32"), "int32")
    on, off = (f.constant(value, f.dtype, f.q()) for value in f.values[[-2, -3]])
    f.op([indices, f.constant(3), on, off], "OneHotOptions", Axis=-1, **f.like)


@covers("FILL")
def fill(f):
    f.op([f.for_rank([2, 3]), f.fed(f.values[-2])])


@covers("SHAPE RANK")
def shape(f):
    f.op([f.x()], dtype="int32", **({"table": "ShapeOptions", "OutType": 2} if f.kind == "SHAPE" else {}))


@covers("BROADCAST_ARGS")
def broadcast_args(f):
    f.op([f.constant(np.array([] if f.scalar else shape).astype(f.dtype), f.dtype) for shape in ([1, 0, 9], [4, 1, 1])])


@covers("RANGE", scalar=False)
def range_(f):
    bounds = [(1, 100, 7), (100, 1, -9)]
    if f.dtype == "float32":
        bounds += [(0, 1, 0.01), (1, 1.3, 0.1), (0.3, -0.3, -0.1), (2**24, 2**24 + 4, 1), (0, 3e38, 1e38)]
    elif f.dtype in ("int32", "int64"):
        high = np.iinfo(f.dtype).max
        bounds += [(high - 9, high, 3), (-high, 9 - high, 4)]
    for three in bounds:
        f.op([f.constant(np.array(value).astype(f.dtype), f.dtype) for value in three])


@covers("DENSIFY", scalar=False)
def densify(f):
    f.op([f.constant(f.values, f.dtype, f.q())])


@covers("CONV_3D", scalar=False)
def volume(f):
    x = f.fed(np.stack([f.values, np.ones_like(f.values)], 1).reshape(-1, 2, 1, 1, 1))
    f.op([x, f.weights(2, 1, 1, 1, 1), f.bias(1)], "Conv3DOptions", StrideD=1, StrideH=1, StrideW=1)


@covers("TOPK_V2", scalar=False)
def top_k(f):
    values = f.values[f.values == f.values]  # LiteRT's order of NaN depends on its place
    add_typed(f, f.kind, [f.fed(np.tile(values, 2)), f.constant(values.size + 1)], (f.dtype, f.q()), "int32")


@covers("SCATTER_ND", scalar=False)
def scatter(f):
    f.op([f.constant(np.arange(f.values.size)[::-1, None]), f.fed(f.values), f.constant([f.values.size + 2])])


@covers("RFFT2D REAL IMAG COMPLEX_ABS", scalar=False)
def spectrum(f):
    finite = f.values[abs(f.values.astype(float)) < 1e19]  # what NaN and infinities spread to depends on the algorithm
    inputs = [f.fed(finite.reshape(-1, 1, 1)), f.constant([2, 2])]
    f.add(f.kind.replace("RFFT2D", "REAL"), [f.add("RFFT2D", inputs, dtype="complex64")], dtype="float32")


@covers("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", scalar=False)
def suppression(f):
    scores = np.unique(f.values[f.values == f.values])
    boxes = f.fed(np.arange(scores.size)[:, None] + [0, 0, 3, 3])
    limits = [f.constant(limit, "float32") for limit in (0.2, -3, 0.5)[: 2 + f.kind.endswith("5")]]
    types = ("int32", *["float32"] * (len(limits) - 2), "int32")
    add_typed(f, f.kind, [boxes, f.fed(scores), f.constant(scores.size), *limits], *types)


@covers("TFLite_Detection_PostProcess", scalar=False)
def postprocess(f):
    scores = np.zeros((f.values.size, 4), f.dtype)
    scores[:, 2] = np.where(f.values == f.values, f.values, 0)
    add_postprocess(f, f.fed(np.zeros((1, len(scores), 4))), f.fed(scores[None]), max_detections=1)
