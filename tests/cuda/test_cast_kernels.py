"""Floats that an integer type cannot hold, in CUDA."""

from support.casts import saturating_casts
from support.gpu import build_graphs, run_poisoned


def test_a_cast_to_an_integer_saturates(device):
    graph, feeds, expected = saturating_casts()
    outputs = run_poisoned(build_graphs({"casts": graph}), feeds)
    assert {name: values.tolist() for name, values in outputs.items()} == expected
