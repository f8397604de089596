"""The launcher repeats and skips launches, and waits for the values that decide it."""

import numpy as np
import pytest
from support.control_models import MERGED_DECODER, NESTED, doubling, doubling_feeds, imported
from support.gpu import build_graphs
from support.onnx_models import model_of, weights

from opkiln.errors import InvalidArgument


def test_loops_and_branches_run_on_the_device(device):
    lstm = '(float[n,2,3] x) => (y, h) { y, h = LSTM<hidden_size=5, direction="reverse">(x, w, r) }'
    graphs = {
        "lstm": imported(model_of(lstm, w=weights(1, 20, 3), r=weights(1, 20, 5)), n=(1, 9)),
        "doubling": imported(doubling("count", True), 7),
        "nested": imported(NESTED),
        "decoder": imported(MERGED_DECODER, new=(1, 8), past=(0, 20), heard=(1, 3)),
    }
    sound = {"x": weights(1, 2, 64), "cache": weights(1, 5, 64), "sound": weights(1, 3, 64)}
    calls = [
        *(("lstm", {"x": weights(n, 2, 3)}) for n in (1, 4)),
        *(("doubling", doubling_feeds(*each)) for each in ((1,), (1, 2), (1, 9, False))),
        ("nested", {"x": weights(5, 4), "picks": np.array([4, -2, 1])}),
        *(("decoder", {**sound, "use_cache_branch": np.array([use])}) for use in (True, False)),
    ]
    module = build_graphs(graphs)
    with pytest.raises(InvalidArgument, match="OVER_LIMIT"):
        module.run(doubling_feeds(0.5), function="doubling")
    with pytest.raises(InvalidArgument, match="BAD_INDEX"):
        module.run({"x": weights(5, 4), "picks": np.array([0, 5, 1])}, function="nested")
    for function, feeds in calls:
        expected = graphs[function].reference(feeds)
        for name, found in module.run(feeds, function=function).items():
            np.testing.assert_allclose(found, expected[name], 1e-4, 1e-5, strict=True, err_msg=f"{function} {name}")
