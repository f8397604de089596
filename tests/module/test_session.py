"""`opkiln.InferenceSession` against ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import model_of, weights

import opkiln
from opkiln import session as sessions


@pytest.fixture
def builds(monkeypatch):
    """The `dims` of each build that is tried."""
    tried = []
    monkeypatch.setattr(sessions, "build", lambda *a, **k: tried.append(k.get("dims")) or opkiln.build(*a, **k))
    return tried


def assert_alike(ours, theirs, names, feeds):
    for actual, expected in zip(ours.run(names, feeds), theirs.run(names, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("rows", ["3", "batch"])
def test_a_script_changes_one_import(tmp_path, rows):
    text = (
        f"(float[{rows},4] x) => (float[{rows},4] y, int64[{rows},1] top) {{ y = Mul(x, w) top = ArgMax<axis=1>(y) }}"
    )
    onnx.save(model_of(text, w=weights(4)), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options = onnxruntime.SessionOptions()
    ours, theirs = (
        engine.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        for engine in (opkiln, onnxruntime)
    )
    for file in tmp_path.iterdir():
        file.unlink()
    ports = [[(x.name, x.type, x.shape) for x in (*each.get_inputs(), *each.get_outputs())] for each in (ours, theirs)]
    assert ports[0] == ports[1]
    for names in (None, ["top", "y"], ["top"]):
        assert_alike(ours, theirs, names, {"x": weights(3, 4)})
    for names, feeds in ((["z"], {"x": weights(3, 4)}), (None, {}), (None, {"x": weights(3, 5)})):
        with pytest.raises(opkiln.Error):
            ours.run(names, feeds)


def test_an_axis_that_varies_is_opened_with_room_to_grow(builds):
    model = model_of("(float[batch,?] x) => (float[batch,?] y) { y = Neg(x) }").SerializeToString()
    ours, theirs = opkiln.InferenceSession(model), onnxruntime.InferenceSession(model)
    for length in (3, 3, 4, 1, 16, 9, 17, 100):
        assert_alike(ours, theirs, None, {"x": weights(2, length)})
    assert builds == [None, {"input0_axis1": (1, 16)}, {"input0_axis1": (1, 128)}]


def test_an_axis_that_cannot_be_open_gets_a_build_for_each_size(builds):
    text = "(float[1,c,2,2] x, float[1,c,1,1] w) => (float[1,1,2,2] y) { y = Conv(x, w) }"
    model = model_of(text).SerializeToString()
    ours, theirs = opkiln.InferenceSession(model), onnxruntime.InferenceSession(model)
    for channels in (2, 3, 2, 3):
        assert_alike(ours, theirs, None, {"x": weights(1, channels, 2, 2), "w": weights(1, channels, 1, 1)})
    assert builds == [None, {"c": (1, 16)}, None]
