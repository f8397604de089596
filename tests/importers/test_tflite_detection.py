"""TFLite's suppression of boxes, compiled, beside LiteRT."""

import numpy as np
import pytest
from support.compiled import compile_graph, run_fenced
from support.tflite_cases import add_postprocess
from support.tflite_files import TfliteFile, run_litert

from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite import read_tflite
from opkiln.errors import UnsupportedModel


@pytest.mark.parametrize(("regular", "labels"), [(False, 1), (False, 2), (True, 1)])
def test_postprocessing_keeps_what_litert_keeps_and_fills_up_with_zeros(regular, labels, tmp_path):
    file = TfliteFile()
    inputs = file.input((1, 40, 4), name="boxes"), file.input((1, 40, 4), name="scores")
    add_postprocess(file, *inputs, use_regular_nms=regular, max_classes_per_detection=labels)
    module = compile_graph(read_tflite(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail))
    counts = set()
    for highest in (0.1, 0.205, 1):
        feeds = file.random_inputs(rng := np.random.default_rng(0))
        feeds["scores"] = rng.uniform(0, highest, (1, 40, 4)).astype(np.float32)
        (*found, count), (*wanted, expected) = (
            outputs.values() for outputs in (run_fenced(module, feeds), run_litert(file.bytes(), feeds))
        )
        assert count == expected
        counts.add(filled := int(count.item()) * labels)
        for ours, theirs in zip(found, wanted, strict=True):  # LiteRT leaves the rest as it was
            assert ours.shape == theirs.shape and not ours[:, filled:].any()
            np.testing.assert_allclose(ours[:, :filled], theirs[:, :filled], 1e-5, 1e-6)
    assert len(counts) == 3


@pytest.mark.parametrize("options", [b"", b"\xff" * 9, b"\x01\x04\x01"])
def test_damaged_options_are_refused(options, tmp_path):
    file = TfliteFile()
    inputs = [file.input((1, 4, 4)), file.input((1, 4, 2)), file.input((4, 4))]
    file.add("TFLite_Detection_PostProcess", inputs, custom=options, outputs=4)
    with pytest.raises(UnsupportedModel, match="options"):
        read_tflite(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail)


def test_an_overlap_that_equals_the_threshold_is_too_much(tmp_path):
    file = TfliteFile()
    inputs = [file.input((4, 4), name="boxes"), file.constant([4, 3, 2, 1], "float32"), file.constant(6)]
    inputs += [file.input((), name="overlap"), file.constant(1, "float32")]
    file.add("NON_MAX_SUPPRESSION_V4", inputs, dtype="int32", outputs=2)
    module = compile_graph(read_tflite(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail))
    boxes = np.float32([[0, 0, 2, 2], [2, 1, 0, 0], [5, 5, 6, 6], [8, 8, 9, 9]])
    for overlap in (0, 0.5, 0.50001):
        feeds = {"boxes": boxes, "overlap": np.array(overlap, np.float32)}
        found = run_fenced(module, feeds)
        for name, wanted in run_litert(file.bytes(), feeds).items():
            np.testing.assert_array_equal(found[name], wanted, strict=True)
