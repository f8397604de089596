"""The kernels that select by rank or by position, and the sums that outgrow int32."""

import numpy as np
from support import selections
from support.data_sizes import assert_detector_is_exact
from support.gpu import build_graphs, run_poisoned
from support.wide_sums import far_scales, large_sums


def test_kernels_match_the_reference(device):
    cases = {
        case.__name__: case()
        for case in (
            selections.top_k,
            selections.extremes,
            selections.pads,
            selections.long_tables,
            far_scales,
            large_sums,
        )
    }
    module = build_graphs({name: graph for name, (graph, _) in cases.items()})
    for function, (graph, feeds) in cases.items():
        outputs = run_poisoned(module, feeds, function)
        for name, wanted in graph.reference(feeds).items():
            np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)


def test_sizes_that_depend_on_data_and_random_numbers(device):
    assert_detector_is_exact(lambda graph: build_graphs({"": graph}), run_poisoned)
