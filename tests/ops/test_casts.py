"""Floats that an integer type cannot hold."""

import pytest
from support.casts import saturating_casts
from support.compiled import run_compiled


@pytest.mark.parametrize("target", ["host", "arm64-neon", "armv7-neon"])
def test_a_cast_to_an_integer_saturates(target):
    graph, feeds, expected = saturating_casts()
    for outputs in (graph.reference(feeds), run_compiled(graph, feeds, target)):
        assert {name: values.tolist() for name, values in outputs.items()} == expected
