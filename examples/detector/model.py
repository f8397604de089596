"""Add box decoding and suppression to FastestDet: python model.py FASTESTDET.onnx DETECTOR.onnx."""

import sys

import numpy as np
import onnx
from onnx import compose, numpy_helper, parser

# For each cell of a grid the network gives an objectness, four numbers of a box, and the classes' probabilities.
DECODER = """<ir_version: 8, opset_import: ["": 13]>
decoder (float[1, values, rows, columns] head) => (float[found, 4] boxes, float[found] scores, int64[found] classes) {
    by_value = Reshape(head, flat)
    cells = Transpose(by_value)
    objectness, offsets, extents, probabilities = Split<axis = 1>(cells, parts)

    likeliest = ArgMax<axis = 1>(probabilities)
    probability = ReduceMax<axes = [1]>(probabilities)
    confidence = Mul(objectness, probability)

    shifts = Tanh(offsets)
    places = Add(grid, shifts)
    centres = Div(places, grid_size)
    sizes = Sigmoid(extents)
    halves = Mul(sizes, half)
    starts = Sub(centres, halves)
    ends = Add(centres, halves)
    corners = Concat<axis = 1>(starts, ends)

    # Each class gets a region of its own, so that boxes suppress only those of their class.
    numbers = Cast<to = 1>(likeliest)
    regions = Mul(numbers, region_size)
    apart = Add(corners, regions)
    candidates = Reshape(apart, one_image)
    ranking = Reshape(confidence, one_class)
    picks = NonMaxSuppression(candidates, ranking, most_boxes, most_overlap, least_score)
    kept = Gather<axis = 1>(picks, box_column)

    boxes = Gather(corners, kept)
    all_scores = Reshape(confidence, vector)
    scores = Gather(all_scores, kept)
    all_classes = Reshape(likeliest, vector)
    classes = Gather(all_classes, kept)
}"""


def decoder(values: int, rows: int, columns: int) -> onnx.ModelProto:
    grid = [(column, row) for row in range(rows) for column in range(columns)]
    floats = {"grid": grid, "grid_size": [columns, rows], "half": 0.5, "region_size": 4}
    floats |= {"most_overlap": [0.45], "least_score": [0.4]}
    integers = {"flat": [values, -1], "parts": [1, 2, 2, values - 5], "most_boxes": [100], "box_column": 2}
    integers |= {"one_image": [1, -1, 4], "one_class": [1, 1, -1], "vector": [-1]}
    model = parser.parse_model(DECODER)
    for constants, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(numpy_helper.from_array(np.array(v, dtype), k) for k, v in constants.items())
    return model


def detector(network: onnx.ModelProto) -> onnx.ModelProto:
    network = onnx.version_converter.convert_version(network, 13)
    (image,), (head,) = network.graph.input, network.graph.output
    tail = decoder(*(axis.dim_value for axis in head.type.tensor_type.shape.dim[1:]))
    for node in network.graph.node:
        node.input[:] = ["image" if name == image.name else name for name in node.input]
    image.name, network.ir_version = "image", tail.ir_version
    return compose.merge_models(network, tail, [(head.name, "head")])


if __name__ == "__main__":
    onnx.save(detector(onnx.load(sys.argv[1])), sys.argv[2])
