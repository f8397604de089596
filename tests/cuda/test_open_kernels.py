"""Open sizes in the fast families, at sizes that reach each of the launcher's choices."""

import numpy as np
import pytest
from support.compiled import settings_for
from support.gpu import run_poisoned
from support.onnx_models import in_onnx_runtime, model_of, weights

from opkiln.building import build_source
from opkiln.codegen.importers.request import SizeRequest
from opkiln.schedules.cuda import Streams
from opkiln.schedules.problems import Elementwise
from opkiln.targets.table import resolve_target

IMAGES = model_of(
    """(float[1, 3, h, w] x) => (float[1, 8, p, q] y) {
        dense = Conv<pads = [1, 1, 1, 1]>(x, first)
        y = Conv<group = 8, strides = [2, 2], auto_pad = "SAME_UPPER">(dense, second)
    }""",
    first=weights(8, 3, 3, 3),
    second=weights(8, 1, 3, 3),
)
SEQUENCES = model_of(
    """(float[n, 24] x) => (float[n, n] scores, float[n, 20] y) {
        q = MatMul(x, project)
        k = Transpose(q)
        scores = MatMul(q, k)
        shares = Softmax(scores)
        y = MatMul(shares, q)
    }""",
    project=weights(24, 20) / 4,
)


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 2e-5), ("f16", 5e-3)])
@pytest.mark.parametrize(
    ("model", "dims", "shapes"),
    [
        (IMAGES, {"h": (1, 40), "w": (1, 40)}, [(1, 3, 1, 2), (1, 3, 6, 5), (1, 3, 21, 18)]),
        (SEQUENCES, {"n": (1, 300)}, [(1, 24), (7, 24), (20, 24), (72, 24)]),
    ],
    ids=["images", "sequences"],
)
def test_open_products_windows_and_rows(device, model, dims, shapes, precision, tolerance):
    kernels = []
    settings = settings_for(resolve_target("cuda", precision=precision), knobs_for=kernels.append)
    module = build_source(model, SizeRequest(dims=dims), settings, print)
    assert all(isinstance(k.workload.problem, Elementwise) for k in kernels if k.family is Streams)
    for shape in shapes:
        found = run_poisoned(module, feeds := {"x": weights(*shape)})
        for name, y in in_onnx_runtime(model, feeds).items():
            np.testing.assert_allclose(found[name], y, atol=tolerance * np.abs(y).max(), err_msg=f"{name} of {shape}")
