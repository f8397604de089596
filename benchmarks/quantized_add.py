"""Times `opkiln.ops.quantized_add` at the shapes of TensorFlow's own timing test, Python's call included."""

import sys
import time

import numpy as np

from opkiln import ops
from opkiln.codegen.importers.core import QuantizedAdd

RANGES = {"min_x": 0.0, "max_x": 1.0, "min_y": 0.0, "max_y": 1.0}
ITERATIONS = {200: 1000, 10_000: 100, 1_000_000: 10, 10_000_000: 1}  # by the number of elements
MATRICES = [(10, 20), (10, 1000), (1000, 1000), (10_000, 1000), (100, 100), (10_000, 100), (100_000, 100)]
SHAPES = [
    *(((length,), (1,)) for length in ITERATIONS),
    *(((length,), (length,)) for length in ITERATIONS),
    *((matrix, matrix[1:]) for matrix in MATRICES),
]


def main() -> None:
    rng = np.random.default_rng(0)
    print(f"{'shapes':<26}{'iterations':>12}{'us per run':>14}{'total us':>12}{'MOps/s':>10}")
    for x_shape, y_shape in SHAPES:
        label = f"{list(x_shape)} + {list(y_shape)}"
        x, y = (rng.integers(0, 256, shape, np.uint8) for shape in (x_shape, y_shape))
        expected = QuantizedAdd(shape=x_shape, y_shape=y_shape).reference({"x": x, "y": y, **RANGES})
        z, min_z, max_z = ops.quantized_add(x, y, **RANGES)
        if not all(map(np.array_equal, (z, min_z, max_z), expected.values())):
            sys.exit(f"{label} differs from the reference")
        iterations, start = ITERATIONS[z.size], time.perf_counter()
        for _ in range(iterations):
            ops.quantized_add(x, y, **RANGES, out=z)
        total = (time.perf_counter() - start) * 1e6
        print(
            f"{label:<26}{iterations:>12}{total / iterations:>14.1f}{total:>12.0f}{iterations * z.size / total:>10.0f}"
        )


if __name__ == "__main__":
    main()
