"""ONNX's own node cases: each passes, by the numpy reference and compiled, or is refused by name."""

from pathlib import Path

import pytest
from support.compiled import run_compiled
from support.conformance import cases_with_computed_sizes, conformance_cases, side_by_side
from support.operator_page import operator_page

from opkiln.codegen.importers.onnx.table import BY_DEFINITION, GROUPS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
KINDS = {**GROUPS, "By definition": BY_DEFINITION}
del KINDS["Random numbers"], KINDS["ONNX Runtime's own"]


def accepted(kind):
    return [case for case in conformance_cases() if case.graph and case.operator in KINDS[kind]]


@pytest.mark.parametrize("kind", KINDS)
def test_every_standard_operator_has_cases_that_are_accepted(kind):
    assert {case.operator for case in accepted(kind)} == {name for name in KINDS[kind] if not name.startswith("com.")}


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_right(kind):
    assert [fault for case in accepted(kind) if (fault := case.fault(case.graph.reference(case.feeds)))] == []


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_code_is_right(kind):
    cases = accepted(kind)
    outputs = run_compiled(*side_by_side({case.name: (case.graph, case.feeds) for case in cases}))
    faults = [case.fault({name: outputs[f"{case.name}/{name}"] for name in case.expected}) for case in cases]
    assert list(filter(None, faults)) == []


def test_sizes_may_be_computed_wherever_they_may_be_constant():
    frozen = {case.name for case in conformance_cases() if case.graph}
    cases = [case for case in cases_with_computed_sizes() if case.name in frozen]
    assert len(cases) > 50 and {case.name: case.refusal for case in cases if case.refusal} == {}
    assert [fault for case in cases if (fault := case.fault(case.graph.reference(case.feeds)))] == []


def test_no_valid_case_is_taken_for_a_malformed_one():
    blockers = [blocker for case in conformance_cases() if case.refusal for blocker in case.refusal.blockers]
    assert [blocker for blocker in blockers if "check the input shapes" in blocker.remedy] == []


def test_the_page_of_operators_is_current(request):
    """It holds the counts, so a case that is newly refused fails here."""
    page = operator_page(conformance_cases())
    if request.config.getoption("--refresh-golden"):
        PAGE.write_text(page, encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page
