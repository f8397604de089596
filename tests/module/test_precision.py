"""--precision allows narrower float products, and changes nothing where a machine has none."""

from dataclasses import replace

import pytest
from support.networks import convolutions

import opkiln
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.passes import optimize
from opkiln.runtime.module import contents_of
from opkiln.schedules.problems import Product
from opkiln.targets.machines import X86_SSE2
from opkiln.tuning_file.records import kernel_key


def test_a_machine_without_the_instructions_keeps_float32_and_says_so():
    with pytest.warns(UserWarning, match="bf16 has no instructions on x86-sse2, where products stay float32"):
        allowed = opkiln.build(convolutions(), "x86-sse2", precision="bf16")
    assert contents_of(allowed) == contents_of(opkiln.build(convolutions(), "x86-sse2"))


@pytest.mark.parametrize("precision", ["int8", "", None, ["f16"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(opkiln.Error, match="choose one of f32, tf32, bf16, f16"):
        opkiln.build(convolutions(), precision=precision)


def test_products_carry_the_precision_and_are_tuned_apart():
    graph = optimize(read_model(convolutions(), SizeRequest(), print))
    kernels = [step.kernel for step in lower(graph, replace(X86_SSE2, precision="tf32")).steps]
    kernel = next(each for each in kernels if isinstance(each.workload.problem, Product))
    assert kernel.workload.problem.precision == "tf32"
    plain = replace(kernel.workload, problem=replace(kernel.workload.problem, precision="f32"))
    assert kernel_key(kernel) != kernel_key(replace(kernel, workload=plain))
