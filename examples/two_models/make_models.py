"""Write the example's two models into a folder: `python make_models.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEADER = '<ir_version: 8, opset_import: ["" : 13]>'

EDGES = """
edges (float[1, 1, height, width] image) => (float[1, 2, rows, columns] strength) {
    gradient = Conv(image, sobel)
    strength = Mul(gradient, gradient)
}
"""

DIRECTION = """
direction (float[1, 2, 30, 30] strength) => (float[1, 2] chances) {
    mean = GlobalAveragePool(strength)
    scores = Flatten(mean)
    chances = Softmax(scores)
}
"""


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    across = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32) / 2
    edges = parser.parse_model(HEADER + EDGES)
    edges.graph.initializer.append(numpy_helper.from_array(np.stack([across, across.T])[:, None], "sobel"))
    # The weights get a file of their own, as a large model's do. onnx would add to an old one.
    (folder / "edges.weights").unlink(missing_ok=True)
    onnx.save(edges, folder / "edges.onnx", save_as_external_data=True, location="edges.weights", size_threshold=0)
    onnx.save(parser.parse_model(HEADER + DIRECTION), folder / "direction.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
