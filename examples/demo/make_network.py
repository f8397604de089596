"""Write a small ONNX network that tells which way the stripes of a 64x64 image run.

Its weights are set by hand: edge filters, a blur, and the mean of each direction's response.
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZE = 64
HORIZONTAL = np.array([[-1, -1, -1], [2, 2, 2], [-1, -1, -1]])
DIAGONAL = 3 * np.eye(3) - 1
FILTERS = np.array([HORIZONTAL, HORIZONTAL.T, DIAGONAL, DIAGONAL[::-1]])


def network() -> onnx.ModelProto:
    directions, channels = len(FILTERS), 2 * len(FILTERS)
    weights = {
        "edges": np.concatenate([FILTERS, -FILTERS])[:, None],  # bright lines, then dark ones
        "blur": np.full((channels, 1, 3, 3), 1 / 9),
        "merge": np.tile(np.eye(directions), 2)[:, :, None, None],
        "contrast": 2 * np.eye(directions) - 0.5,
    }
    nodes = [
        helper.make_node("Conv", ["image", "edges"], ["lines"], "find_lines", pads=[1] * 4),
        helper.make_node("Relu", ["lines"], ["strength"], "rectify"),
        helper.make_node("Conv", ["strength", "blur"], ["small"], "shrink", group=channels, strides=[2, 2]),
        helper.make_node("Conv", ["small", "merge"], ["merged"], "merge_signs"),
        helper.make_node("HardSwish", ["merged"], ["active"], "activate"),
        helper.make_node("GlobalAveragePool", ["active"], ["means"], "average"),
        helper.make_node("Flatten", ["means"], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "contrast"], ["logits"], "classify"),
        helper.make_node("Softmax", ["logits"], ["scores"], "normalise"),
    ]
    graph = helper.make_graph(
        nodes,
        "stripes",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 1, SIZE, SIZE])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [1, directions])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(network(), sys.argv[1])
