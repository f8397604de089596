"""Users' own operators."""

from support.custom_operators import CASES
from support.gpu import build_graphs, run_poisoned


def test_kernels_match_numpy(device):
    module = build_graphs({name: case.graph() for name, case in CASES.items()})
    for name, case in CASES.items():
        case.check(run_poisoned(module, case.feeds, name))
