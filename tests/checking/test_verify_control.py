"""`verify` and `inspect` look into loops and branches."""

import onnx
from support.control_models import NESTED, doubling

from opkiln.codegen.ops.functions import Neg


def test_a_wrong_kernel_in_a_body_is_named(opkiln, tmp_path, monkeypatch):
    onnx.save(doubling("five", True), path := tmp_path / "doubling.onnx")
    assert opkiln("verify", path).status == 0
    monkeypatch.setattr(Neg, "expression", lambda self, x: x)
    outcome = opkiln("verify", path)
    assert outcome.status == 1 and "layer 'last/seen'" in outcome.line("FAIL  kernels")


def test_inspect_counts_the_operators_in_bodies(opkiln, tmp_path):
    onnx.save(NESTED, path := tmp_path / "nested.onnx")
    assert all(each in opkiln("inspect", path).line("operators") for each in ("2 Loop", "1 Branch", "1 Sub"))
