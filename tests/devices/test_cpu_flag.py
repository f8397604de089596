"""--cpu on compiled kernels."""

import numpy as np
import pytest
from support.compiled import run_fenced
from support.functions import add_ramp_twice, build_functions, ramp

from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import resolve_target


@pytest.mark.needs("qemu")
def test_code_scheduled_for_a_new_core_still_runs_on_an_old_one():
    module = build_functions(lambda machine: [add_ramp_twice(machine)], resolve_target("x86-sse2", "znver3"))
    outputs = run_fenced(module, {"x": ramp(64)}, runner=QemuRunner("Nehalem"))
    np.testing.assert_array_equal(outputs["y"], 3 * ramp(64))
