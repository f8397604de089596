"""Write a small int8 model that tells vertical stripes from horizontal ones: python make_model.py stripes.onnx"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

across = np.int8([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) * 63
constants = {
    "edges": np.stack([across, -across, across.T, -across.T])[:, None],
    "votes": np.int8([[127, 127, 0, 0], [0, 0, 127, 127]]).reshape(2, 4, 1, 1),
    "step": np.float32(1 / 127),
    "wide_step": np.float32(1 / 64),
    "share": np.float32(1 / 256),
    "zero": np.int8(0),
    "least": np.int8(-128),  # as a zero point it makes a ReLU
}


def layer(op, x, x_quant, y, y_quant, weights=None, **attributes):
    """A float operator between its conversions, as quantizers write it."""
    reals = [(x, *x_quant), *([(weights, "step", "zero")] if weights else [])]
    for inputs in reals:
        yield helper.make_node("DequantizeLinear", inputs, [f"{inputs[0]}_real"])
    yield helper.make_node(op, [f"{inputs[0]}_real" for inputs in reals], [f"{y}_result"], y, **attributes)
    yield helper.make_node("QuantizeLinear", [f"{y}_result", *y_quant], [y])


pixels, strengths = ("step", "zero"), ("wide_step", "least")
nodes = [
    *layer("Conv", "image", pixels, "slopes", strengths, "edges", pads=[1] * 4),
    *layer("Conv", "slopes", strengths, "voted", strengths, "votes"),
    *layer("GlobalAveragePool", "voted", strengths, "means", strengths),
    *layer("Softmax", "means", strengths, "scores", ("share", "least"), axis=1),
]
ends = [("image", [1, 1, 32, 32]), ("scores", [1, 2, 1, 1])]
image, scores = (helper.make_tensor_value_info(name, TensorProto.INT8, shape) for name, shape in ends)
initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
graph = helper.make_graph(nodes, "stripes", [image], [scores], initializers)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), sys.argv[1])
