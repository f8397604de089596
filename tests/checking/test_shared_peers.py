"""On real models, the comparison with the peers raises no false alarm. The reference stands in for compiled code."""

import os
from pathlib import Path

import pytest

from opkiln.checking.against_peers import check_against_peers
from opkiln.checking.samples import case_shapes, model_inputs
from opkiln.codegen.importers import read_model

MODELS = sorted(Path(os.environ["OPKILN_SHARED"]).glob("*/*/model.*"))


@pytest.mark.parametrize(
    "path", [path for path in MODELS if path.suffix in (".onnx", ".tflite")], ids=lambda path: path.parent.name
)
def test_the_reference_agrees_with_a_peer_on_random_inputs(path):
    graph = read_model(path, case_shapes(path), print)
    feeds = model_inputs(graph, [], seed=1)
    findings = list(check_against_peers(path, graph, feeds, graph.reference(feeds)))
    verdicts = [finding.verdict for finding in findings]
    assert verdicts in (["ok"], ["ok", "ok"], ["ok", "skip"]), findings  # the layers decide where outputs scatter
