"""Small TFLite files that between them hold every supported operator. Each case adds to a `TfliteFile`."""

import struct
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers
from support.tflite_files import TfliteFile, random_values

from opkiln.codegen.graph import Quant
from opkiln.codegen.importers.tflite.records import OMITTED

SAME, VALID = 0, 1
RELU, RELU1, RELU6 = 1, 2, 3
ALL, FLOAT, SIGNED = ("float32", "int8", "uint8"), ("float32",), ("float32", "int8")

CASES = {}


class Maker(TfliteFile):
    """A file whose tensors are all of one type. Quantizations are stated for int8, and shifted for uint8."""

    def __init__(self, dtype, seed=0):
        super().__init__()
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def q(self, scale, zero_point):
        return None if self.dtype == "float32" else (scale, zero_point + (128 if self.dtype == "uint8" else 0))

    def x(self, *shape, scale=0.04, zero_point=-7):
        return self.input(shape, self.dtype, self.q(scale, zero_point))

    def weights(self, *shape, axis=0):
        if self.dtype != "int8":
            return self.constant(random_values(self.rng, shape, self.dtype), self.dtype, self.q(0.004, 9))
        scales = tuple(self.rng.uniform(0.002, 0.006, shape[axis]).astype(np.float32).tolist())
        return self.constant(self.rng.integers(-127, 128, shape), "int8", Quant(scales, (0,) * shape[axis], axis))

    def bias(self, count):
        if self.dtype == "float32":
            return self.constant(self.rng.uniform(-1, 1, count), "float32")
        return self.constant(self.rng.integers(-3000, 3000, count), "int32", (0.04 * 0.004, 0))


def case(*dtypes):
    def register(build):
        CASES.update({f"{build.__name__}-{dtype}": (build, dtype) for dtype in dtypes})

    return register


def make(name):
    build, dtype = CASES[name]
    file = Maker(dtype)
    build(file)
    return file


@case(*ALL)
def convolutions(f):
    x, out = f.x(2, 9, 8, 4), f.q(0.06, 5)
    for padding, stride, dilation, activation in [(SAME, 2, 1, RELU6), (VALID, 1, 2, RELU), (SAME, 1, 3, RELU1)]:
        options = {"Padding": padding, "StrideH": stride, "StrideW": 1, "DilationHFactor": dilation}
        options["FusedActivationFunction"] = activation
        f.add("CONV_2D", [x, f.weights(5, 3, 2, 4), f.bias(5)], "Conv2DOptions", quant=out, **options)
        inputs = [x, f.weights(1, 2, 3, 8, axis=3), f.bias(8)]
        f.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", quant=out, DepthMultiplier=2, **options)


@case(*SIGNED)
def grouped_convolution(f):
    inputs = [f.x(1, 5, 5, 6), f.weights(4, 3, 3, 3), f.bias(4)]
    f.add("CONV_2D", inputs, "Conv2DOptions", quant=f.q(0.06, 5), StrideH=1, StrideW=2)


@case(*ALL)
def transposed_convolutions(f):
    x = f.x(1, 4, 5, 3)
    for padding, size, image in [(SAME, 3, (8, 10)), (SAME, 4, (7, 9)), (VALID, 3, (9, 11)), (VALID, 2, (9, 10))]:
        inputs = [f.constant([1, *image, 2]), f.weights(2, size, size, 3), x, f.bias(2)]
        f.add(
            "TRANSPOSE_CONV", inputs, "TransposeConvOptions", quant=f.q(0.05, 3), Padding=padding, StrideH=2, StrideW=2
        )


@case(*FLOAT)
def mediapipe(f):
    x = f.x(1, 4, 6, 3)
    for padding, size, image in [(1, 2, (8, 12)), (1, 3, (8, 12)), (2, 3, (9, 13))]:
        inputs = [x, f.weights(2, size, size, 3), f.bias(2)]
        f.add("Convolution2DTransposeBias", inputs, shape=(1, *image, 2), custom=struct.pack("<3i", padding, 2, 2))


@case(*ALL)
def fully_connected(f):
    x, out = f.x(2, 3, 10), f.q(0.08, -2)
    f.add("FULLY_CONNECTED", [x, f.weights(7, 30), f.bias(7)], "FullyConnectedOptions", quant=out)
    options = {"KeepNumDims": True, "FusedActivationFunction": RELU}
    f.add("FULLY_CONNECTED", [x, f.weights(7, 10), OMITTED], "FullyConnectedOptions", quant=out, **options)


@case(*SIGNED)
def batch_matmul(f):
    a, b, out = f.x(2, 1, 4, 6), f.x(3, 6, 4, scale=0.02, zero_point=11), f.q(0.2, 1)
    f.add("BATCH_MATMUL", [a, b], "BatchMatMulOptions", quant=out)
    f.add("BATCH_MATMUL", [a, b], "BatchMatMulOptions", quant=out, AdjX=True, AdjY=True)


@case(*ALL)
def poolings(f):
    x = f.x(1, 7, 8, 5)
    for kind in ["AVERAGE_POOL_2D", "MAX_POOL_2D", *["L2_POOL_2D"] * (f.dtype == "float32")]:
        f.add(kind, [x], "Pool2DOptions", Padding=SAME, StrideH=2, StrideW=3, FilterHeight=3, FilterWidth=4)
        options = {"FilterHeight": 2, "FilterWidth": 3, "FusedActivationFunction": RELU}
        f.add(kind, [x], "Pool2DOptions", Padding=VALID, StrideH=1, StrideW=2, **options)


@case(*ALL)
def resizings(f):
    x = f.x(1, 5, 6, 3)
    for kind, table in [("BILINEAR", "Bilinear"), ("NEAREST_NEIGHBOR", "NearestNeighbor")]:
        for options in [{}, {"AlignCorners": True}, {"HalfPixelCenters": True}]:
            f.add(f"RESIZE_{kind}", [x, f.constant([9, 4])], f"Resize{table}Options", **options)


@case(*ALL)
def activations(f):
    x = f.x(3, 50)
    for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"):
        f.add(kind, [x], quant=f.q(0.03, -90))
    f.add("LEAKY_RELU", [x], "LeakyReluOptions", quant=f.q(0.03, -90), Alpha=0.2)
    f.add("LOGISTIC", [x], quant=f.q(1 / 256, -128))
    f.add("TANH", [x], quant=f.q(1 / 128, 0))
    f.add("GELU", [x], "GeluOptions", Approximate=True)
    f.add("GELU", [x])
    f.add("SOFTMAX", [x], "SoftmaxOptions", quant=f.q(1 / 256, -128), Beta=0.7)
    f.add("LOG_SOFTMAX", [x], quant=f.q(16 / 256, 127))
    f.add("L2_NORMALIZATION", [x], "L2NormOptions", quant=f.q(1 / 128, 0))
    f.add("PRELU", [x, f.constant(random_values(f.rng, 50, f.dtype), f.dtype, f.q(0.005, 4))], quant=f.q(0.05, 2))


@case(*SIGNED)
def layer_norm_as_converted(f):
    """Each step reads an input of its own, so that one step's rounding does not reach the next."""
    x, mean = f.x(2, 4, 8), f.x(2, 4, 1, scale=0.011, zero_point=20)
    f.add("SQUARED_DIFFERENCE", [x, mean], quant=f.q(0.15, -128))
    f.add("RSQRT", [f.add("ABS", [f.x(40, zero_point=-128)])], quant=f.q(0.02, -128))
    f.add("EXP", [f.x(40, scale=0.02)], quant=f.q(0.06, -128))
    f.add("ELU", [f.x(40)])


@case(*FLOAT)
def float_functions(f):
    x, y = f.x(3, 7), f.x(7)
    for kind in ("CEIL", "FLOOR", "ROUND", "COS", "SIN", "NEG", "SIGN", "SQUARE"):
        f.add(kind, [x])
    size = f.add("ABS", [x])
    for kind in ("LOG", "SQRT"):
        f.add(kind, [size])
    for kind in ("FLOOR_DIV", "FLOOR_MOD", "POW"):
        f.add(kind, [size, y])
    f.add("ADD_N", [x, size, x])
    options = {"Radius": 2, "Bias": 1.5, "Alpha": 0.1, "Beta": 0.75}
    f.add("LOCAL_RESPONSE_NORMALIZATION", [f.x(1, 2, 3, 7)], "LocalResponseNormalizationOptions", **options)


@case(*ALL)
def broadcast_arithmetic(f):
    a, b, twin = f.x(2, 1, 9), f.x(5, 1, scale=0.023, zero_point=30), f.x(9)
    for kind, table in [("ADD", "AddOptions"), ("SUB", "SubOptions"), ("MUL", "MulOptions")]:
        f.add(kind, [a, b], table, quant=f.q(0.07, -3))
        f.add(kind, [b, a], table, quant=f.q(0.05, -60), FusedActivationFunction=RELU6)
    divisor = f.constant([1.5, 3, 2.2] if f.dtype == "float32" else [40, 70, 120], f.dtype, f.q(0.02, -128))
    f.add("DIV", [f.x(8, 3), divisor], "DivOptions", quant=f.q(0.06, 0))
    for kind in ("MAXIMUM", "MINIMUM"):
        f.add(kind, [a, twin])


@case(*ALL)
def comparisons(f):
    a, b = f.x(4, 6), f.x(6)
    kinds = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
    masks = [f.add(kind, [a, b], dtype="bool") for kind in kinds]
    f.add("LESS", [a, f.x(6, scale=0.017, zero_point=40)], dtype="bool")
    f.add("LOGICAL_OR", [f.add("LOGICAL_AND", masks[:2]), f.add("LOGICAL_NOT", [masks[5]])])
    f.add("REDUCE_ANY", [masks[2], f.constant([0])], "ReducerOptions")
    f.add("REDUCE_ALL", [masks[3], f.constant([0])], "ReducerOptions", KeepDims=True)
    like = {"dtype": f.dtype, "quant": f.q(0.04, -7)}
    f.add("SELECT_V2", [masks[0], a, b], **like)
    f.add("SELECT", [f.input([4], "bool"), a, f.x(4, 6)], **like)
    f.add("CAST", [masks[1]], dtype="float32")


@case(*ALL)
def reductions(f):
    x = f.x(2, 3, 4, 5)
    for axes, keep in [([1, 2], True), ([-1], False), ([0, 2, 2], False)]:
        f.add("MEAN", [x, f.constant(axes)], "ReducerOptions", quant=f.q(0.02, 6), KeepDims=keep)
        f.add("SUM", [x, f.constant(axes)], "ReducerOptions", quant=f.q(0.2, 6), KeepDims=keep)
        for kind in ("REDUCE_MAX", "REDUCE_MIN", *["REDUCE_PROD"] * (f.dtype == "float32")):
            f.add(kind, [x, f.constant(axes)], "ReducerOptions", KeepDims=keep)
    f.add("ARG_MAX", [x, f.constant(-1)], "ArgMaxOptions", dtype="int32", OutputType=2)
    f.add("ARG_MIN", [x, f.constant([1])], "ArgMinOptions", dtype="int64", OutputType=4)


@case(*ALL)
def reshapes(f):
    x = f.x(2, 1, 4, 6)
    f.add("RESHAPE", [x, f.constant([-1, 8])])
    f.add("RESHAPE", [x], "ReshapeOptions", NewShape=[6, -1])
    f.add("RESHAPE", [x, f.constant([48])], quant=f.q(0.5, 3))
    f.add("SQUEEZE", [x], "SqueezeOptions", SqueezeDims=[-3])
    f.add("EXPAND_DIMS", [x, f.constant(-1)])
    f.add("TRANSPOSE", [x, f.constant([3, 0, 2, 1])])
    f.add("TILE", [x, f.constant([2, 3, 1, 2])])
    f.add("BROADCAST_TO", [x, f.constant([2, 2, 3, 4, 6])])
    f.add("REVERSE_V2", [x, f.constant([2])])


@case(*ALL)
def joins_and_splits(f):
    x, y = f.x(2, 6, 4), f.x(2, 6, 4)
    f.add("CONCATENATION", [x, y, x], "ConcatenationOptions", Axis=-2)
    f.add("PACK", [x, y], "PackOptions", Axis=-1, ValuesCount=2)
    f.add("UNPACK", [x], "UnpackOptions", outputs=4, Axis=2, Num=4)
    f.add("SPLIT", [f.constant(-2), x], "SplitOptions", outputs=3, NumSplits=3)
    f.add("SPLIT_V", [x, f.constant([1, -1, 2]), f.constant(1)], "SplitVOptions", outputs=3, NumSplits=3)


@case("uint8")
def concatenation_of_other_scales(f):
    parts = [f.x(3, 5), f.x(3, 2, scale=0.09, zero_point=50)]
    f.add("CONCATENATION", parts, "ConcatenationOptions", quant=f.q(0.07, 10), Axis=1)


@case(*ALL)
def slices(f):
    x = f.x(4, 5, 6)
    f.add("SLICE", [x, f.constant([1, 0, 2]), f.constant([2, -1, 3])])
    for begin, end, strides, masks in [
        ([1, -4, 0], [9, -1, 6], [1, 2, 4], {}),
        ([0, 3, -1], [0, 0, 0], [1, -1, -2], {"BeginMask": 1, "EndMask": 5}),
        ([-1, 2, 0], [0, 3, 0], [1, 1, 1], {"ShrinkAxisMask": 3, "EndMask": 4}),
        ([0, 0, 1], [0, 0, 4], [1, 1, 1], {"EllipsisMask": 1, "NewAxisMask": 2}),
        ([1], [3], [1], {}),
        ([1, 1, 2], [2, 3, 2], [1, 1, 1], {"Offset": True}),
    ]:
        f.add("STRIDED_SLICE", [x, *map(f.constant, (begin, end, strides))], "StridedSliceOptions", **masks)


@case(*ALL)
def paddings(f):
    x, pads = f.x(1, 4, 5, 3), f.constant([[0, 0], [1, 2], [3, 0], [0, 1]])
    f.add("PAD", [x, pads])
    f.add("PADV2", [x, pads, f.constant([17], f.dtype, f.q(0.04, -7))])
    for mode in (0, 1):
        f.add("MIRROR_PAD", [x, pads], "MirrorPadOptions", Mode=mode)


@case(*ALL)
def blocks(f):
    x, line = f.x(2, 4, 6, 8), f.x(6, 5, 3)
    f.add("DEPTH_TO_SPACE", [x], "DepthToSpaceOptions", BlockSize=2)
    f.add("SPACE_TO_DEPTH", [x], "SpaceToDepthOptions", BlockSize=2)
    f.add("SPACE_TO_BATCH_ND", [x, f.constant([3, 2]), f.constant([[2, 0], [1, 1]])])
    f.add("BATCH_TO_SPACE_ND", [f.x(12, 2, 3, 2), f.constant([3, 2]), f.constant([[1, 0], [1, 2]])])
    f.add("SPACE_TO_BATCH_ND", [line, f.constant([2]), f.constant([[1, 2]])])
    f.add("BATCH_TO_SPACE_ND", [line, f.constant([3]), f.constant([[0, 2]])])


@case(*ALL)
def gathers(f):
    x, indices = f.x(3, 4, 5, 2), f.input((3, 2), "int32")
    like = {"dtype": f.dtype, "quant": f.q(0.04, -7)}
    f.add("GATHER", [x, f.constant([[4, 0], [2, 2]])], "GatherOptions", Axis=-2)
    f.add("GATHER", [x, indices], "GatherOptions", Axis=2, BatchDims=1)
    f.add("GATHER_ND", [x, indices])
    if f.dtype != "uint8":  # which LiteRT refuses
        f.add("DYNAMIC_UPDATE_SLICE", [x, f.x(1, 2, 5, 2), f.input((4,), "int32")])
        f.add("DYNAMIC_UPDATE_SLICE", [x, f.x(3, 2, 3, 1), f.constant([1, -2, 9, 1])])
    table = f.constant(random_values(f.rng, (6, 4), f.dtype), f.dtype, like["quant"])
    f.add("EMBEDDING_LOOKUP", [f.input([5], "int32"), table], **like)


@case(*FLOAT)
def shape_arithmetic(f):
    x = f.x(2, 3, 4)
    shape = f.add("SHAPE", [x], "ShapeOptions", dtype="int32", OutType=2)
    bounds = map(f.constant, ([1], [2], [1]))
    rows = f.add("STRIDED_SLICE", [shape, *bounds], "StridedSliceOptions", ShrinkAxisMask=1)
    half = f.add("FLOOR_DIV", [f.add("MUL", [rows, f.constant(-3)], "MulOptions"), f.constant(-2)])
    f.add("RESHAPE", [x, f.add("PACK", [half, f.constant(-1)], "PackOptions", ValuesCount=2)])
    wider = f.add("BROADCAST_ARGS", [shape, f.constant([2, 1, 1, 1])])
    f.add("ADD", [x, f.add("FILL", [wider, f.constant(2.5, "float32")], dtype="float32")], "AddOptions")
    f.add("RANGE", [f.constant(-2), f.add("RANK", [x], dtype="int32"), f.constant(2)])
    f.add("ZEROS_LIKE", [x])
    f.add("FLOOR_DIV", [f.add("CAST", [x], dtype="int32"), f.constant(-2)])
    hot = [f.input((2, 5), "int32"), f.constant(3), f.constant(2, "float32"), f.constant(-1, "float32")]
    f.add("ONE_HOT", hot, "OneHotOptions", dtype="float32", Axis=1)


@case("int8", "uint8")
def conversions(f):
    f.add("QUANTIZE", [f.input([60])], dtype=f.dtype, quant=f.q(0.025, 9))
    f.add("QUANTIZE", [f.x(60)], dtype="int8", quant=(0.03, 20))
    f.add("DEQUANTIZE", [f.x(60)], dtype="float32")


@case(*FLOAT)
def compressed_weights(f):
    half = f.constant(f.rng.uniform(-1, 1, (4, 6)), "float16")
    byte = f.constant(f.rng.integers(-127, 128, (4, 6)), "int8", (0.01, 0))
    for weights in (half, byte):
        f.add("FULLY_CONNECTED", [f.x(2, 6), f.add("DEQUANTIZE", [weights], dtype="float32", shape=(4, 6)), OMITTED])
    f.add("EMBEDDING_LOOKUP", [f.input([5], "int32"), byte], dtype="float32")


@case(*FLOAT)
def volumes(f):
    inputs = [f.x(2, 5, 6, 4, 3), f.weights(3, 2, 2, 3, 5), f.bias(5)]
    f.add(
        "CONV_3D", inputs, "Conv3DOptions", Padding=SAME, StrideD=2, StrideH=1, StrideW=2, FusedActivationFunction=RELU
    )
    f.add("CONV_3D", inputs, "Conv3DOptions", Padding=VALID, StrideD=1, StrideH=2, StrideW=1, DilationDFactor=2)


@case(*FLOAT)
def spectra(f):
    for lengths in ([4, 8], [1, 4]):
        spectrum = f.add("RFFT2D", [f.x(2, 3, 6), f.constant(lengths)], dtype="complex64")
        rows = f.add("RESHAPE", [spectrum, f.constant([2, -1])])
        for kind in ("REAL", "IMAG", "COMPLEX_ABS"):
            f.add(kind, [rows], dtype="float32")


def add_typed(f, kind, inputs, *types):
    """Each output is a type, or a type and a quantization."""
    for index, each in zip(f.add(kind, inputs, outputs=len(types)), types, strict=True):
        dtype, quant = each if isinstance(each, tuple) else (each, None)
        f.tensors[index] = replace(f.tensors[index], dtype=dtype, quant=quant and Quant.of(*quant))


def add_postprocess(f, boxes, scores, **settings):
    """For three classes and the background."""
    settings = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3} | settings
    settings |= {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.3, "detections_per_class": 4}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    levels = np.random.default_rng(0).integers(80, 180, f.tensors[boxes].shape[1:])
    anchors = f.constant(*((levels, "uint8", (1 / 256, 0)) if f.tensors[boxes].quant else (levels / 256, "float32")))
    options = bytes(flexbuffers.Dumps(settings))
    f.add("TFLite_Detection_PostProcess", [boxes, scores, anchors], dtype="float32", outputs=4, custom=options)


@case(*FLOAT)
def detections(f):
    add_postprocess(f, f.x(1, 40, 4), f.x(1, 40, 4))
    inputs = [f.x(30, 4), f.x(30), f.constant(20), *(f.constant(limit, "float32") for limit in (0.3, 0.5))]
    add_typed(f, "NON_MAX_SUPPRESSION_V4", inputs, "int32", "int32")
    for sigma in (0, 0.05):
        add_typed(f, "NON_MAX_SUPPRESSION_V5", [*inputs, f.constant(sigma, "float32")], "int32", "float32", "int32")


@case(*ALL)
def best_and_scattered(f):
    add_typed(f, "TOPK_V2", [f.x(3, 50), f.constant(7)], (f.dtype, f.q(0.04, -7)), "int32")
    f.add("SCATTER_ND", [f.constant([[1, 0], [2, 1], [1, 0]]), f.x(3, 5), f.constant([4, 2, 5])])
