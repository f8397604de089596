from contextlib import contextmanager

import pytest
from support.cuda_shim import Shim

from opkiln.targets import cuda_driver


@pytest.fixture(scope="session")
def built_shim(tmp_path_factory):
    return Shim(tmp_path_factory.mktemp("shim"))


@contextmanager
def _in_place_of_a_gpu(shim):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDACXX", str(shim.nvcc))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr(cuda_driver, "LIBRARY", str(shim.library))
        yield shim


@pytest.fixture(scope="module")
def shim(built_shim):
    """Builds and runs in this module use fibers on the CPU."""
    with _in_place_of_a_gpu(built_shim):
        yield built_shim


@pytest.fixture(scope="module")
def gpu():
    try:
        return cuda_driver.open_device()
    except cuda_driver.NoGpu:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", params=["shim", "gpu"])
def device(request):
    """Each test runs on the fibers, and again on a GPU where there is one."""
    if request.param == "gpu":
        yield request.getfixturevalue("gpu")
    else:
        with _in_place_of_a_gpu(request.getfixturevalue("built_shim")) as shim:
            yield shim
