"""16x8 models: near LiteRT's results, and the same bits from the reference and on every target."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.tflite_files import TfliteFile, run_litert

from opkiln.codegen.graph import Quant
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite import read_tflite

STEP = 2.0**-12
FRACTIONS = (2.0**-15, 0)
# In steps. LiteRT interpolates in short tables, and its products keep 16 bits of their multipliers.
ALLOWED = {"SOFTMAX": 12, "TANH": 4, "LOGISTIC": 4, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    file, rng = TfliteFile(), np.random.default_rng(0)
    x, other, out = file.input((2, 5, 6, 8), "int16", (STEP, 0)), file.input((8,), "int16", (1e-4, 0)), (3e-4, 0)

    def add(kind, inputs, table="", **options):
        return file.add(kind, inputs, table, name=f"{kind} {len(file.operators)}", **options)

    def constants(*shape, axis=0):
        scales = rng.uniform(0.001, 0.002, shape[axis]).astype(np.float32)
        quants = (Quant(tuple(each.tolist()), (0,) * len(each), i) for each, i in ((scales, axis), (scales * STEP, 0)))
        values = rng.integers(-127, 128, shape), rng.integers(-(2**22), 2**22, shape[axis])
        return list(map(file.constant, values, ("int8", "int64"), quants))

    window = {"StrideH": 1, "StrideW": 2, "FusedActivationFunction": 3}
    add("CONV_2D", [x, *constants(5, 3, 3, 8)], "Conv2DOptions", quant=out, **window)
    inputs = [x, *constants(1, 3, 3, 8, axis=3)]
    add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", quant=out, DepthMultiplier=1, **window)
    add("FULLY_CONNECTED", [x, *constants(7, 240)], "FullyConnectedOptions", quant=out)
    add("BATCH_MATMUL", [x, x], "BatchMatMulOptions", quant=(0.01, 0), AdjY=True)
    for kind in ("ADD", "SUB", "MUL"):
        add(kind, [x, other], f"{kind.title()}Options", quant=out)
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        add(kind, [x], "Pool2DOptions", FilterHeight=3, FilterWidth=2, StrideH=2, StrideW=1)
    add("MEAN", [x, file.constant([1, 2])], "ReducerOptions", quant=out)
    add("SOFTMAX", [x], "SoftmaxOptions", quant=FRACTIONS, Beta=1.0)
    for kind in ("LOGISTIC", "TANH"):
        add(kind, [x], quant=FRACTIONS)
    add("LEAKY_RELU", [x], "LeakyReluOptions", quant=out, Alpha=0.2)
    add("RELU", [x], quant=out)
    add("PAD", [add("CONCATENATION", [x, x], "ConcatenationOptions", Axis=1), file.constant([[0, 1]] * 4)])
    add("QUANTIZE", [add("DEQUANTIZE", [x], dtype="float32")], dtype="int16", quant=(1e-4, 0))
    add("QUANTIZE", [x], dtype="int8", quant=(0.05, 3))
    feeds = {"x0": rng.integers(-(2**15), 2**15, (2, 5, 6, 8), np.int16), "x1": rng.integers(-999, 30000, 8, np.int16)}
    feeds["x0"][0, :3, :3], feeds["x0"][1, :3, :3] = 2**15 - 1, -(2**15)
    graph = read_tflite(file.save(tmp_path_factory.mktemp("wide") / "model.tflite"), SizeRequest(), pytest.fail)
    return file, graph, feeds


def test_the_results_are_near_litert_s_and_have_their_scales(model):
    file, graph, feeds = model
    found, distances = graph.reference(feeds), {}
    for name, wanted in run_litert(file.bytes(), feeds, "reference").items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype) and graph.outputs[name].quant
        distances[name] = abs(found[name].astype(int) - wanted).max()
    assert {name: far for name, far in distances.items() if far > ALLOWED.get(name.split()[0], 1)} == {}


@pytest.mark.parametrize("target", ["host", "arm64-dotprod"])
def test_compiled_code_has_the_reference_s_bits(model, target):
    _, graph, feeds = model
    found = run_compiled(graph, feeds, target)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_array_equal(found[name], wanted, strict=True, err_msg=name)
