"""Kernels compute IEEE floats and wrapping integers, whatever algebra would allow."""

import pytest
from support.compiled import run_compiled
from support.exact_arithmetic import CASES, wrong_outputs

_FLOATS = ("nan_in_every_place", "float_identities")
_OTHER_TARGETS = [(target, name) for target in ("arm64-neon", "armv7-neon") for name in _FLOATS]
_OTHER_TARGETS += [("wasm32-relaxed", name) for name in CASES]


@pytest.mark.parametrize(("target", "name"), [*(("host", name) for name in CASES), *_OTHER_TARGETS])
def test_results_are_numpys(target, name):
    graph, feeds = CASES[name]
    assert wrong_outputs(run_compiled(graph, feeds, target), graph, feeds) == []
