"""Operators with each axis open in turn: as when it is fixed at each size, or refused by the dimension's name."""

from collections import Counter

import numpy as np
from support.conformance import conformance_cases
from support.open_axes import assert_same, openings, outcome
from support.tflite_cases import CASES, make

from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.passes import optimize
from opkiln.targets.table import resolve_target

CASES_OF_AN_OPERATOR = 2
# Their bodies relate sizes only during a call, so the sizes that they take cannot be listed beforehand.
RELATED_LATE = ("LinearAttention", "ai.onnx.preview.FlexAttention")


def accepted_openings(label, source, feeds):
    """How many of them import. Each is checked as it is imported, and as primitives."""
    models = openings(source, feeds)
    for model in models:
        if model.refusal:
            assert any(name in model.refusal for name in model.request.dims), f"{label}: {model.refusal}"
            continue
        primitives = primitive_graph(optimize(model.graph), resolve_target("x86-avx2").variants[0])
        for sizes, resized in model.calls():
            wanted = outcome(model.fixed(sizes), resized)
            assert_same(outcome(model.graph, resized), wanted, f"{label} at {sizes}")
            assert_same(outcome(primitives, resized), wanted, f"the primitives of {label} at {sizes}", 2e-3)
    return sum(not model.refusal for model in models)


def test_onnx_operators():
    seen, accepted = Counter(), Counter()
    for case in (case for case in conformance_cases() if case.operator not in RELATED_LATE):
        if case.graph and seen[case.operator] < CASES_OF_AN_OPERATOR and sum(map(np.size, case.feeds.values())) < 2000:
            seen[case.operator] += 1
            accepted[case.operator] += accepted_openings(case.name, case.model, case.feeds)
    assert len(+accepted) > 0.85 * len(seen)


def test_tflite_operators(tmp_path):
    """A file holds many operators, and is refused if one of them needs the axis fixed."""
    accepted = []
    for name in (name for name in CASES if name.endswith("float32") or name == "reductions-int8"):
        file = make(name)
        feeds = file.random_inputs(np.random.default_rng(1))
        accepted.append(accepted_openings(name, file.save(tmp_path / "model.tflite"), feeds))
    assert np.count_nonzero(accepted) > 0.7 * len(accepted)
