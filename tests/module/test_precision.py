"""--precision allows narrower float products, and changes nothing where a machine has none."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.lowered import lowered
from support.networks import convolutions
from support.onnx_models import model_of, random_feeds, weights

import opkiln
from opkiln.checking.drift import reference_mismatch
from opkiln.checking.precision import allowing, with_narrow_operands
from opkiln.cli import main
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.runtime.module import contents_of, manifest_of
from opkiln.schedules.problems import Product
from opkiln.targets.table import resolve_target
from opkiln.tuning_file.records import kernel_key


def network():
    text = """(float[1,16,6,7] x) => (float[1,3,40] y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, taps)  r = Relu(c)  f = Reshape(r, rows)  y = MatMul(f, w) }"""
    return model_of(text, taps=weights(32, 16, 3, 3), rows=[1, 3, 128], w=weights(128, 40))


def test_a_machine_without_the_instructions_keeps_float32_and_says_so():
    with pytest.warns(UserWarning, match="bf16 has no instructions on x86-sse2, where products stay float32"):
        allowed = opkiln.build(convolutions(), "x86-sse2", precision="bf16")
    assert contents_of(allowed) == contents_of(opkiln.build(convolutions(), "x86-sse2"))


@pytest.mark.parametrize("precision", ["int8", "", None, ["f16"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(opkiln.Error, match="choose one of f32, tf32, bf16, f16"):
        opkiln.build(convolutions(), precision=precision)


def test_narrow_products_are_tuned_apart():
    (machine,) = resolve_target("arm64-bf16", precision="bf16").cpus
    calls = lowered(read_model(network(), SizeRequest(), print), machine).calls
    kernels = [call.kernel for call in calls if isinstance(call.kernel.workload.problem, Product)]
    assert [kernel.workload.problem.precision for kernel in kernels] == ["bf16", "bf16"]
    plain = replace(kernels[0].workload, problem=replace(kernels[0].workload.problem, precision="f32"))
    assert kernel_key(kernels[0]) != kernel_key(replace(kernels[0], workload=plain))


@pytest.mark.parametrize(("target", "precision", "most"), [("arm64-bf16", "bf16", 1e-2), ("arm64-fp16", "f16", 2e-3)])
def test_verify_allows_the_precision_and_reports_its_cost(target, precision, most, tmp_path, capsys):
    onnx.save(network(), path := tmp_path / "net.onnx")
    assert main(["verify", str(path), "--target", target, "--precision", precision]) == 0
    cost = re.search(rf"cost of --precision {precision}: 'y' moves by (\S+) of its rms", capsys.readouterr().out)
    assert most / 20 < float(cost[1]) < most


def test_a_precision_excuses_its_own_errors_and_no_larger_ones():
    graph = read_model(network(), SizeRequest(), print)
    feeds = random_feeds(network())
    right, coarse = graph.reference(feeds), with_narrow_operands(allowing(graph, "bf16")).reference(feeds)

    def passes(precision, outputs):
        return reference_mismatch(allowing(graph, precision), feeds, outputs, right) is None

    assert passes("bf16", coarse) and not passes("tf32", coarse) and not passes("f32", coarse)
    assert not passes("bf16", {"y": right["y"] * np.float32(1.03)})


@pytest.mark.needs("arm64")
def test_a_library_holds_only_the_variants_that_differ():
    def manifest(model, **keywords):
        return manifest_of(opkiln.build(model, "arm64", **keywords))

    plain = manifest(network())
    assert (plain.variants, plain.precision) == (("arm64-dotprod", "arm64-neon"), None)  # ordered for an A55 and an A53
    with pytest.warns(UserWarning, match="no instructions on arm64-i8mm, arm64-dotprod, arm64-neon"):
        narrow = manifest(network(), precision="f16")
    assert (narrow.variants, narrow.precision) == (("arm64-fp16", "arm64-dotprod", "arm64-neon"), "f16")
