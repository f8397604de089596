"""Real models and hard cases from outside the project, in the folder that OPKILN_SHARED names, on this machine."""

import json

import numpy as np
import pytest
from support.compiled import run_fenced
from support.needs import SHARED, in_shared

import opkiln

pytestmark = pytest.mark.shared

GROUPS = ("cases", "models", "wanted/faults", "wanted/operators", "wanted/sizes")
CASES = [path.parent for path in in_shared(*(f"{group}/*/case.json" for group in GROUPS))]


def test_the_folder_holds_every_group_of_cases():
    assert {case.parent for case in CASES} == {SHARED / group for group in GROUPS}


@pytest.mark.filterwarnings("ignore::UserWarning")  # notes on what was assumed
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_outputs_match_between_guard_pages_and_on_threads(case):
    facts = json.loads((case / "case.json").read_text(encoding="utf-8"))
    (model,) = [*case.glob("model.onnx"), *case.glob("model.tflite")]
    module = opkiln.build(model, shapes=facts.get("shapes"), dims=facts.get("dims"))
    (signature,) = module.functions

    for suffix in ["", *(f"_{number + 2}" for number, _ in enumerate(case.glob("inputs_*.npz")))]:
        inputs, expected = (dict(np.load(case / f"{name}{suffix}.npz")) for name in ("inputs", "expected"))
        threaded = module.run(inputs, threads=3)
        outputs = threaded if signature.states else run_fenced(module, inputs)  # only the module has the state
        for name, wanted in expected.items():
            found = outputs[name]
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
            np.testing.assert_allclose(
                found.astype(float), wanted.astype(float), facts["rtol"], facts["atol"], err_msg=name
            )
            assert not facts.get("top1") or found.argmax() == wanted.argmax(), name
            assert threaded[name].tobytes() == found.tobytes(), name
