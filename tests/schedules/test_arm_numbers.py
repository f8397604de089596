"""Numbers that Arm handles apart: by helpers from the C compiler's library, or by instructions of its own."""

import numpy as np
import pytest
from support.compiled import run_compiled

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Cast, Clamp
from opkiln.codegen.ops.logic import Div

TIE = 1 + 2**-11  # between two float16. The doubles beside it are the same float32.
VALUES = {
    "floats": np.float32([0.1, -2500.7, 3, 65504, -1e-3]),
    "halves": np.float16([0.1, -7.5, 6e-8, 65504, 0]),
    "doubles": np.float64([TIE + 2**-40, TIE - 2**-40, TIE, -TIE - 2**-40, 1e300, np.nan, 1e-300]),
    "longs": np.int64([2**50 + 1, -(2**40), 12, 0, -3]),
    "divisors": np.int64([7, 3, -4, 2**33, 1]),
    "specials": np.float32([np.nan, np.inf, -np.inf, 3, -1]),
}
STEPS = [
    *((Cast(dtype), "floats") for dtype in ("float16", "int64")),
    *((Cast(dtype), "longs") for dtype in ("float32", "float64")),
    (Cast("float32"), "halves"),
    (Cast("float16"), "doubles"),
    (Div(), "longs", "divisors"),
    (Clamp(0, 6), "specials"),
    (Clamp(0), "specials"),
]


@pytest.mark.parametrize("target", ["armv7-neon", "arm64-neon"])
def test_conversions_link_and_clamps_keep_nan(target):
    feeds = {name: np.resize(values, 19) for name, values in VALUES.items()}
    inputs = {name: Tensor(name, values.shape, values.dtype.name) for name, values in feeds.items()}
    graph = Graph(list(inputs.values()))
    for number, (op, *names) in enumerate(STEPS):
        graph.outputs[f"y{number}"] = graph.add(op, *map(inputs.get, names))
    expected = graph.evaluate(feeds)
    for name, actual in run_compiled(graph, feeds, target).items():
        np.testing.assert_array_equal(actual, expected[graph.outputs[name]], name, strict=True)
