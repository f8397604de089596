"""PyTorch's and CuPy's tensors on a GPU."""

import numpy as np
import pytest
from support.core_operators import build_operators

from opkiln.codegen.importers.core import Clamp

X = np.arange(-500, 503, dtype=np.float32)


@pytest.fixture(scope="module")
def module(gpu):
    return build_operators([Clamp(name="relu", shape=("n",), min=0.0)], "cuda")


def test_pytorch(module):
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(module(torch.from_numpy(X).cuda()[1:]).cpu(), X[1:].clip(0))


def test_cupy(module):
    cupy = pytest.importorskip("cupy")
    np.testing.assert_array_equal(module(cupy.asarray(X)[1:]).get(), X[1:].clip(0))
