"""float32 weights are halved only where no bit is lost."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.layers import FLOATS, activations, layer
from support.lowered import lowered

from opkiln.codegen.graph import constant
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes import optimize
from opkiln.schedules.dtypes import DType

SIDE = 256


def product(rows, dtype, last=1.0):
    weights = np.random.default_rng(0).standard_normal((SIDE, SIDE)).astype(dtype).astype(np.float32)
    weights[-1, -1] = last
    return layer(MatMul(), activations((rows, SIDE), FLOATS), constant(weights)), weights


@pytest.mark.parametrize(
    ("rows", "dtype", "last", "is_halved"),
    [
        (1, DType.bfloat16, 2.0**100, True),
        (3, DType.float16, 2.0**-24, True),
        (3, DType.float16, 2.0**-25, False),
        (3, DType.bfloat16, 1 + 2.0**-20, False),
        (40, DType.float16, 1.0, False),
    ],
)
def test_weights_are_halved_only_if_all_are_exact_and_rows_are_few(rows, dtype, last, is_halved):
    graph, weights = product(rows, dtype, last)
    stored = sum(array.nbytes for array in lowered(optimize(graph)).constants)
    assert round(weights.nbytes / stored) == 1 + is_halved
    x = np.eye(SIDE, dtype=np.float32)[-rows:]
    np.testing.assert_array_equal(run_compiled(graph, {"x": x})["y"], weights[-rows:])
