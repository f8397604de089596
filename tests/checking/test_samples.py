import numpy as np
import onnx
import pytest
from support.onnx_models import model_of

from opkiln import Error
from opkiln.checking.samples import case_shapes, model_inputs, telling_inputs
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest


def test_a_case_file_gives_shapes_as_an_editor_saves_it(tmp_path):
    assert case_shapes(tmp_path / "model.onnx") == {}
    (tmp_path / "case.json").write_text('{"shapes":\r\n{"x": [2, 3]}}', encoding="utf-8-sig")
    assert case_shapes(tmp_path / "model.onnx") == {"x": (2, 3)}


@pytest.mark.parametrize("text", ["", "[]", '{"shapes": [1, 3]}', '{"shapes": {"x": "1x3"}}', '{"shapes": {"x": 3}}'])
def test_a_faulty_case_file_is_named(tmp_path, text):
    (tmp_path / "case.json").write_text(text, encoding="utf-8")
    with pytest.raises(Error, match=r"case\.json.*write them as"):
        case_shapes(tmp_path / "model.onnx")


def imported(folder, text, **constants):
    onnx.save(model_of(text, **constants), folder / "m.onnx")
    return read_model(folder / "m.onnx", SizeRequest(), pytest.fail)


@pytest.mark.parametrize("seed", range(3))
def test_random_indices_are_in_range_and_random_divisors_are_not_zero(tmp_path, seed):
    text = """(float[1, 3] row, int64[40] i, uint8[40] b, int64[1, 40] e, int64[40, 2] pairs, int32[40] n, int32[40] d,
               int8[2000] small, int32[40] p, int32[40] q, float[40] f)
           => (float[40, 3] y1, float[1, 40] y2, float[40] y3, int32[40] y4, int8[2000] y5, int32[40] y6,
               int32[40] y7, float[1, 40] y8) {
        y1 = Gather(row, i)
        wide = Cast<to = 7>(b)
        y2 = Gather<axis = 1>(row, wide)
        y3 = GatherND(row, pairs)
        y4 = Div(n, d)
        y5 = Mod(small, small)
        difference = Sub(p, q)
        y6 = Div(n, difference)
        whole = Cast<to = 6>(f)
        y7 = Div(n, whole)
        y8 = GatherElements<axis = 1>(row, e)
    }"""
    feeds = model_inputs(imported(tmp_path, text), [], seed)
    assert not feeds["i"].any() and feeds["b"].max() < 3 and not feeds["pairs"][:, 0].any()
    assert feeds["d"].all() and feeds["small"].all() and (feeds["p"] != feeds["q"]).all() and (feeds["f"] >= 1).all()
    assert len(np.unique(feeds["d"])) > 2 and len(np.unique(feeds["e"])) == 2


def test_a_model_that_takes_no_random_inputs_asks_for_real_ones(tmp_path):
    text = "(int64[4] i) => (float[4] y) { j = Sub(i, first) [lookup] y = Gather(table, j) }"
    graph = imported(tmp_path, text, first=np.int64(5000), table=np.ones(3, np.float32))
    with pytest.raises(Error, match=r"'lookup' an invalid index or divisor; pass --inputs"):
        model_inputs(graph, [])


def test_inputs_are_drawn_wider_if_they_give_only_zeros(tmp_path):
    graph = imported(tmp_path, "(float[20] x) => (int32[20] y) { y = Cast<to = 6>(x) }")
    assert not graph.reference(model_inputs(graph, []))["y"].any()
    assert graph.reference(telling_inputs(graph, 0))["y"].any()
