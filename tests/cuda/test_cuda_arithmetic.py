"""Kernels compute IEEE floats and wrapping integers, whatever algebra would allow."""

from support.exact_arithmetic import CASES, wrong_outputs
from support.gpu import build_graphs, run_poisoned


def test_results_are_numpys(device):
    module = build_graphs({name: graph for name, (graph, _) in CASES.items()})
    wrong = {name: wrong_outputs(run_poisoned(module, case[1], name), *case) for name, case in CASES.items()}
    assert wrong == {name: [] for name in CASES}
