import json
import os
from pathlib import Path

import pytest
from support.lowered import lowered

from opkiln.codegen.importers import read_model
from opkiln.codegen.lowering.memory import most_alive

MODELS = sorted(Path(os.environ["OPKILN_SHARED"]).glob("models/*/model.*"))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
def test_the_workspace_is_within_a_quarter_of_the_most_bytes_alive(model):
    shapes = json.loads(model.with_name("case.json").read_text(encoding="utf-8")).get("shapes", {})
    function = lowered(read_model(model, {name: tuple(shape) for name, shape in shapes.items()}, print))
    assert function.workspace_bytes + function.scratch_bytes <= 1.25 * most_alive(function.blocks)
