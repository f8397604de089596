"""TensorFlow's own QuantizedAdd results."""

import numpy as np
import pytest
from support.core_operators import add_to_graph, assert_same_bits, call_directly
from support.needs import SHARED

import opkiln
from opkiln.codegen.importers.core import QuantizedAdd
from opkiln.codegen.ops.ranges import END_NAMES


@pytest.mark.shared
def test_the_call_the_reference_and_a_graph_have_tensorflows_bits():
    graph, all_feeds, all_expected = opkiln.Graph(), {}, {}
    with np.load(SHARED / "golden" / "quantized_add_tf.npz") as golden:
        for case in golden["names"]:
            feeds = {side: golden[f"{case}.{side}"] for side in "xy"}
            feeds |= dict(zip(END_NAMES, golden[f"{case}.ranges"], strict=True))
            expected = {
                "z": golden[f"{case}.z"],
                **dict(zip(("min_z", "max_z"), golden[f"{case}.z_range"], strict=True)),
            }
            operator = QuantizedAdd(shape=feeds["x"].shape, y_shape=feeds["y"].shape)
            assert_same_bits(call_directly(operator, feeds), expected, case)
            assert_same_bits(operator.reference(feeds), expected, case)
            add_to_graph(graph, operator, f"{case}.")
            all_feeds |= {f"{case}.{name}": value for name, value in feeds.items()}
            all_expected |= {f"{case}.{name}": value for name, value in expected.items()}
    assert_same_bits(opkiln.build(graph).run(all_feeds), all_expected, "the graph")
