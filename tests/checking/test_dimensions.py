"""Functions with run-time dimensions are tried at drawn sizes, at odd ones and at their bounds."""

from pathlib import Path

import numpy as np
import pytest
from support.compiled import settings_for

from opkiln.checking import testbed
from opkiln.checking.dimensions import drawn_dims, extreme_dims
from opkiln.checking.functions import ListFunction, ModelFunction
from opkiln.checking.verifying import Verification
from opkiln.codegen.graph import Calling, Graph, Tensor
from opkiln.codegen.importers.core import Clamp, Split
from opkiln.codegen.ops.functions import Neg, Tanh
from opkiln.schedules.sizes import dimension, dimensions


class OpenModel(ModelFunction):
    """It has no file that a peer could read."""

    def __init__(self):
        x = Tensor("x", (dimension("rows", 2, 40), 24), "float32")
        graph = Graph([x], layer="squash", calling=Calling(dims=("rows",)))
        graph.outputs["y"] = graph.add(Neg(), graph.add(Tanh(), x))
        super().__init__(Path("open.onnx"), graph)

    def check_peers(self, *_):
        return iter(())


def findings_of(function):
    with testbed.Testbed(settings_for()) as bed:
        return list(Verification(bed, (), (), 0, 1, None).findings([function]))


@pytest.mark.parametrize("seed", range(5))
def test_samples_take_both_bounds_and_odd_sizes_between(seed):
    drawn, *odd, least, most = (sample.feeds["x"].shape[0] for sample in OpenModel().thorough_samples(seed))
    assert (least, most) == (2, 40) and 2 < drawn <= 40
    assert len(odd) == 2 and all(size % 2 and 2 < size < 40 for size in odd)


def test_drawn_sizes_keep_to_the_limits():
    rng, shape = np.random.default_rng(0), dimensions("rows", "columns")
    narrow, thirds = Clamp(shape=shape, input_stride=2).graph(), Split(shape=shape, axis=1, num_splits=3).graph()
    assert extreme_dims(thirds)[0] == {"rows": 1, "columns": 3} and extreme_dims(narrow)[1]["columns"] == 2
    for odd in (False, True) * 5:
        assert drawn_dims(narrow, rng, odd)["columns"] <= 2 and drawn_dims(thirds, rng, odd)["columns"] % 3 == 0


def test_a_model_with_an_open_dimension_is_verified():
    assert [finding.verdict for finding in findings_of(OpenModel())] == ["ok", "ok"]


@pytest.mark.parametrize("rows", [2, 40])
def test_a_fault_at_one_bound_is_found_and_placed(monkeypatch, rows):
    run = testbed.Testbed.run

    def run_wrongly(self, module, invocations, repeat=1):
        pairs = zip(invocations, run(self, module, invocations, repeat), strict=True)
        return [{name: y + (call.dims == {"rows": rows}) for name, y in outputs.items()} for call, outputs in pairs]

    monkeypatch.setattr(testbed.Testbed, "run", run_wrongly)
    kernels, whole = findings_of(OpenModel())
    assert (kernels.verdict, whole.verdict) == ("FAIL", "FAIL")
    assert f"at rows={rows}, " in kernels.detail and whole.detail.startswith(f"at rows={rows}, ")


def test_an_empty_input_proves_nothing(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((0, 4), np.float32))
    function = ListFunction(Clamp(name="relu", shape=(dimension("rows"), 4), min=0.0))
    with testbed.Testbed(settings_for()) as bed:
        findings = Verification(bed, [str(tmp_path / "x.npy")], (), 0, 1, None).findings([function])
        assert any((finding.verdict, finding.check) == ("WEAK", "inputs of relu") for finding in findings)
