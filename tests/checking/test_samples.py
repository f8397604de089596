import pytest

from opkiln import Error
from opkiln.checking.samples import case_shapes


def test_a_case_file_gives_shapes_as_an_editor_saves_it(tmp_path):
    assert case_shapes(tmp_path / "model.onnx") == {}
    (tmp_path / "case.json").write_text('{"shapes":\r\n{"x": [2, 3]}}', encoding="utf-8-sig")
    assert case_shapes(tmp_path / "model.onnx") == {"x": (2, 3)}


@pytest.mark.parametrize("text", ["", "[]", '{"shapes": [1, 3]}', '{"shapes": {"x": "1x3"}}', '{"shapes": {"x": 3}}'])
def test_a_faulty_case_file_is_named(tmp_path, text):
    (tmp_path / "case.json").write_text(text, encoding="utf-8")
    with pytest.raises(Error, match=r"case\.json.*write them as"):
        case_shapes(tmp_path / "model.onnx")
