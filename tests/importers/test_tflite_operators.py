"""Every supported TFLite operator, imported and evaluated, against LiteRT."""

import numpy as np
import pytest
from support.tflite_cases import CASES, make
from support.tflite_files import run_litert

from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite import TRANSLATORS, control, read_tflite, recurrent

EXACT = ("reshapes", "joins_and_splits", "slices", "paddings", "blocks", "gathers", "comparisons")


@pytest.mark.parametrize("name", CASES)
def test_the_imported_graph_agrees_with_litert(name, tmp_path):
    file = make(name)
    feeds = file.random_inputs(np.random.default_rng(1))
    expected = run_litert(file.bytes(), feeds, "XNNPACK" if "mediapipe" in name else "optimized")  # only it knows that
    actual = read_tflite(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail).reference(feeds)
    assert list(actual) == list(expected)
    kinds = {file.tensors[index].name: operator.kind for operator in file.operators for index in operator.outputs}
    for output, want in expected.items():
        got, label = actual[output], f"{kinds[output]} {output}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), label
        if want.dtype == np.float32:
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, err_msg=label)
        else:
            steps = int(want.dtype in (np.int8, np.uint8) and not name.startswith(EXACT))
            np.testing.assert_allclose(got.astype(int), want.astype(int), rtol=0, atol=steps, err_msg=label)


def test_the_cases_hold_every_supported_operator():
    tested = {operator.kind for name in CASES for operator in make(name).operators}
    tested |= {*control.TRANSLATORS, *recurrent.TRANSLATORS, "UNIQUE", "WHERE"}  # which have tests of their own
    assert {*sorted(TRANSLATORS)} - tested == {"DENSIFY", "FlexErf"}  # which test_tflite_files.py has
