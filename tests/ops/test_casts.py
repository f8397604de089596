"""Floats that an integer type cannot hold."""

import numpy as np
import pytest
from support.casts import saturating_casts
from support.compiled import run_compiled

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.schedules.dtypes import DType


@pytest.mark.parametrize("target", ["host", "arm64-neon", "armv7-neon"])
def test_a_cast_to_an_integer_saturates(target):
    graph, feeds, expected = saturating_casts()
    for outputs in (graph.reference(feeds), run_compiled(graph, feeds, target)):
        assert {name: values.tolist() for name, values in outputs.items()} == expected


def test_bfloat16_is_read_exactly_and_rounded_to_even():
    upper = np.arange(2**16, dtype=np.uint32) << 16
    feeds = {
        "narrow": np.arange(2**16, dtype=np.uint16).view(DType.bfloat16.numpy),
        "wide": (upper[:, None] | np.uint32([1, 0x7FFF, 0x8000, 0x8001])).view(np.float32),
    }
    graph = Graph([Tensor(name, x.shape, x.dtype.name) for name, x in feeds.items()])
    pairs = zip(("float32", "int32", "bfloat16"), (0, 0, 1), strict=True)
    graph.outputs = {dtype: graph.add(Cast(dtype), graph.inputs[source]) for dtype, source in pairs}
    found = run_compiled(graph, feeds)
    for name, wanted in graph.reference(feeds).items():
        assert found[name].dtype == wanted.dtype
        with np.errstate(invalid="ignore"):  # signalling NaN
            np.testing.assert_array_equal(found[name].astype(float), wanted.astype(float))
