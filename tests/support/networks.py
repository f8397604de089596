"""A small ONNX network, for tests of what surrounds the compiler."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def model_of(nodes, inputs, outputs, weights=None):
    """`inputs` and `outputs` give each float32 tensor's shape by its name."""

    def described(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    initializers = [numpy_helper.from_array(np.float32(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", described(inputs), described(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def sum_and_product(a="a", b="b", total="sum", product="product", shape=(2, 3)):
    nodes = [helper.make_node("Add", [a, b], [total]), helper.make_node("Mul", [a, b], [product])]
    return model_of(nodes, {a: shape, b: shape}, {total: shape, product: shape})


def convolutions(size=32):
    """A dense, a depthwise and a pointwise convolution and a pooling, each large enough for threads."""
    rng = np.random.default_rng(0)
    weights = {
        "dense": rng.normal(0, 0.2, (32, 3, 3, 3)),
        "depthwise": rng.normal(0, 0.3, (32, 1, 3, 3)),
        "pointwise": rng.normal(0, 0.2, (24, 32, 1, 1)),
    }
    nodes = [
        helper.make_node("Conv", ["image", "dense"], ["first"], "stem", pads=[1] * 4),
        helper.make_node("Relu", ["first"], ["second"]),
        helper.make_node("Conv", ["second", "depthwise"], ["third"], "spatial", group=32, pads=[1] * 4),
        helper.make_node("Conv", ["third", "pointwise"], ["maps"], "mix"),
        helper.make_node("GlobalAveragePool", ["maps"], ["means"], "pool"),
    ]
    outputs = {"maps": (1, 24, size, size), "means": (1, 24, 1, 1)}
    return model_of(nodes, {"image": (1, 3, size, size)}, outputs, weights)
