"""Quantized graphs whose exact sums do not fit int32."""

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Sub
from opkiln.codegen.ops.integer_forms import QuantizedSquaredDifference, QuantizedSum
from opkiln.codegen.ops.products import Conv, MatMul

# Of two inputs and the output: masks, the largest float as a mask, and large inputs that cancel.
FAR_SCALES = [
    (0.05, 4e6, 0.05),
    (1e36, 1e-3, 2e-3),
    (0.7, 4e6, 0.01),
    (0.03, 15, 0.05),
    (900, 450.2, 1),
    (1e20, 5e19, 1e-20),
]


def _bytes(scale, name="y", shape=(), zero_point=0):
    return Tensor(name, shape, "int8", Quant.of(scale, zero_point))


def far_scales():
    """Every pair of bytes."""
    graph, feeds, every = Graph(), {}, np.arange(-128, 128, dtype=np.int8)
    for number, (*scales, step) in enumerate(FAR_SCALES):
        a, b = _bytes(scales[0], f"a{number}", (256, 1), 5), _bytes(scales[1], f"b{number}", (256,), 27)
        graph.inputs += [a, b]
        feeds |= {a.name: every[:, None], b.name: every}
        for op in (Add(), Sub(), QuantizedSquaredDifference()):
            graph.outputs[f"{op.label}{number}"] = graph.add(op, a, b, like=_bytes(step, zero_point=-100))
    return graph, feeds


def large_sums(with_long_sum=False):
    """Each output is 100 or -100, and would be far from that if its sum wrapped around."""
    depth, ends = 70_000, np.int32([2**31 - 1, -(2**31)])
    small, deep = _bytes(1, "small", (1, 2, 2, 2), -128), _bytes(1, "deep", (1, depth), -128)
    image, bias = _bytes(1, "image", (1, 2, 1, depth), -128), Tensor("bias", (2,), "int32")
    graph = Graph([small, deep, image, bias])

    def weights(*shape, axis=0):
        signs = np.int8([127, -127]).reshape([2 if each == axis else 1 for each in range(len(shape))])
        return constant(np.broadcast_to(signs, shape).copy(), quant=Quant.of(1, 0))

    biased, summed = _bytes(2**31 / 100), _bytes(depth * 255 * 127 / 100)
    graph.outputs = {
        "bias": graph.add(Conv(), small, weights(2, 1, 1, 2), constant(ends), like=biased),
        "depthwise": graph.add(Conv(groups=2), small, weights(2, 2, 2, 1), constant(ends), like=biased),
        "run-time bias": graph.add(MatMul(), small, weights(2, 2, axis=1), bias, like=biased),
        "deep": graph.add(MatMul(), deep, weights(depth, 2, axis=1), like=summed),
        "deep groups": graph.add(Conv(groups=2), image, weights(2, 2, 1, depth // 2), like=summed),
    }
    if with_long_sum:
        graph.inputs.append(_bytes(1, "long", (2**23 + 2**16,), -128))
        graph.outputs["long"] = graph.add(
            QuantizedSum((0,)), graph.inputs[-1], like=_bytes(2.55 * graph.inputs[-1].size)
        )
    return graph, {x.name: ends if x is bias else np.full(x.shape, 127, np.int8) for x in graph.inputs}
