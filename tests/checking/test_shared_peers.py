"""On real models, the comparison with the peers raises no false alarm. The reference stands in for compiled code."""

import pytest
from support.needs import in_shared

from opkiln.checking.against_peers import check_against_peers
from opkiln.checking.samples import case_shapes, model_inputs
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest

pytestmark = pytest.mark.shared

MODELS = in_shared("*/*/model.onnx", "*/*/model.tflite")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
def test_the_reference_agrees_with_a_peer_on_random_inputs(path):
    graph = read_model(path, SizeRequest(case_shapes(path)), print)
    feeds = model_inputs(graph, [], seed=1)
    findings = list(check_against_peers(path, graph, feeds, graph.reference(feeds)))
    verdicts = [finding.verdict for finding in findings]
    assert verdicts in (["ok"], ["ok", "ok"], ["ok", "skip"]), findings  # the layers decide where outputs scatter
