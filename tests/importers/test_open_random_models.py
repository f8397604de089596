"""Seeded random models with open dimensions, compiled once and run from their least sizes to their most."""

import numpy as np
import onnx
import pytest
from support.onnx_models import in_onnx_runtime
from support.open_axes import run_together
from support.random_open_onnx import random_open_model

MODELS_IN_A_BUILD = 4


@pytest.mark.parametrize("first_seed", [0, MODELS_IN_A_BUILD])
def test_random_open_models_agree_with_the_reference_and_onnx_runtime(first_seed):
    models = {f"seed{seed}": random_open_model(seed) for seed in range(first_seed, first_seed + MODELS_IN_A_BUILD)}
    graphs = {label: model.graph for label, (model, _) in models.items()}
    calls = [(label, feeds) for label, (model, _) in models.items() for _, feeds in model.calls(6)]
    assert len({(label, feeds["x"].shape) for label, feeds in calls}) >= 4 * len(models)
    for (label, feeds), outputs in zip(calls, run_together(graphs, calls), strict=True):
        model, exact = models[label]
        context = f"{label} at {feeds['x'].shape}:\n" + "\n".join(map(onnx.printer.to_text, model.source.graph.node))
        for judge in (model.graph.reference(feeds), in_onnx_runtime(model.source, feeds)):
            for name, wanted in judge.items():
                allowed = 0 if exact else 1e-4 * abs(wanted).max(initial=1)
                np.testing.assert_allclose(
                    outputs[name], wanted, 0, allowed, err_msg=f"{name} of {context}", strict=True
                )
