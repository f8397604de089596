"""Seeded random models, imported, rewritten and compiled, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.compiled import run_compiled
from support.conformance import side_by_side
from support.onnx_models import in_onnx_runtime
from support.random_onnx import random_model

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest

MODELS_IN_A_BUILD = 12


@pytest.mark.parametrize("first_seed", [0, MODELS_IN_A_BUILD])
def test_random_models_agree_with_onnx_runtime(first_seed):
    models = {seed: random_model(seed) for seed in range(first_seed, first_seed + MODELS_IN_A_BUILD)}
    graphs = {seed: (read_onnx(model, SizeRequest(), pytest.fail), feeds) for seed, (model, feeds, _) in models.items()}
    outputs = run_compiled(*side_by_side(graphs))
    for seed, (model, feeds, exact) in models.items():
        for name, wanted in in_onnx_runtime(model, feeds).items():
            allowed = 0 if exact else 2e-5 * max(abs(wanted).max(), 1)
            context = f"{name} of seed {seed}:\n" + "\n".join(map(onnx.printer.to_text, model.graph.node))
            np.testing.assert_allclose(outputs[f"{seed}/{name}"], wanted, 0, allowed, err_msg=context, strict=True)
