import pytest
from support.lowered import lowered
from support.needs import in_shared

from opkiln.checking.samples import case_shapes
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.memory import most_alive

pytestmark = pytest.mark.shared

MODELS = in_shared("models/*/model.*")


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
def test_the_workspace_is_within_a_quarter_of_the_most_bytes_alive(model):
    function = lowered(read_model(model, SizeRequest(case_shapes(model)), print))
    assert function.workspace_bytes + function.scratch_bytes <= 1.25 * most_alive(function.blocks)
