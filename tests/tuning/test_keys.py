"""Tuning files that users already have go on applying, whatever is renamed."""

import inspect
from collections import Counter
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.definitions import kinds_of
from support.networks import convolutions, model_of
from support.tuning import choice, saved, sites_in, tuning_file

from opkiln.codegen.ops.base import Elementwise, Indexed
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Problem
from opkiln.targets.table import resolve_target
from opkiln.tuning_file.choices import Tuning
from opkiln.tuning_file.records import kernel_key, read_records

# Written by the first release for `networks()`. Only a change of the kernel itself may take a line out.
RELEASED = Path(__file__).with_name("released.jsonl")


def quantized_network():
    """A convolution, a table, a residual sum and a softmax."""
    nodes, weights = [], np.random.default_rng(0).integers(-127, 128, (16, 16, 1, 1), np.int8)

    def layer(op, *inputs, name):
        nodes.append(helper.make_node(op, inputs, [f"{name}_real"]))
        nodes.append(helper.make_node("QuantizeLinear", [f"{name}_real", "scale", "zero"], [f"{name}_bytes"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}_bytes", "scale", "zero"], [name]))

    nodes.append(helper.make_node("DequantizeLinear", ["weights", "scale", "zero"], ["w"]))
    layer("Identity", "image", name="x")
    layer("Conv", "x", "w", name="mixed")
    layer("Tanh", "mixed", name="bent")
    layer("Add", "bent", "x", name="total")
    layer("Softmax", "total", name="y")
    model = model_of(nodes, {"image": (1, 16, 8, 32)}, {"y": (1, 16, 8, 32)}, {"scale": 0.01})
    model.graph.initializer.extend(map(numpy_helper.from_array, (weights, np.array(0, np.int8)), ("weights", "zero")))
    return model


def networks():
    node, images = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4), (1, 32, 32, 32)
    winograd = model_of([node], {"x": images}, {"y": images}, {"w": np.ones((32, 32, 3, 3))})
    return convolutions(), convolutions(128), winograd, quantized_network()


@pytest.mark.parametrize("target", ["x86-avx2", "arm64-dotprod"])
def test_every_released_record_applies(target, tmp_path):
    warnings = []
    tuning = Tuning(RELEASED, resolve_target(target), False, warnings.append)
    paths = (saved(model, tmp_path / "model.onnx") for model in networks())
    kernels = [site.kernel for path in paths for site in sites_in(path, target)]
    applied = {kernel_key(kernel): vars(knobs) for kernel in kernels if (knobs := tuning.knobs_for(kernel))}
    assert applied == {record.kernel: record.knobs for record in tuning.records} and len(applied) > 12


def test_records_of_a_family_that_is_gone_are_passed_over(sites, tmp_path):
    site, warnings = sites["mix"], []
    gone = [choice(site, kernel="0" * 16, family=name, knobs={}) for name in ("sized_vectors", "sized_column_sums")]
    path = tuning_file(tmp_path / "t.jsonl", choice(site), *gone)
    tuning = Tuning(path, resolve_target("host"), True, warnings.append)
    assert tuning.knobs_for(site.kernel) == site.untried[0]
    tuning.warn_of_unused()
    assert not warnings and read_records(path, warnings.append)[1:] == gone


def test_each_part_of_a_workload_has_a_key_of_its_own():
    parts = kinds_of(Elementwise) | kinds_of(Indexed) | kinds_of(Problem)
    assert len(parts) > 50 and not [kind for kind in parts if not (kind.key or inspect.isabstract(kind))]
    keyed = [kind for kind in kinds_of(Keyed) if kind.key]
    assert not [name for name, count in Counter(kind.key[0] for kind in keyed).items() if count > 1]
    for kind in keyed:
        needed = {field.name for field in fields(kind) if field.default is field.default_factory is MISSING}
        assert needed <= set(kind.key[1:]) <= {*dir(kind), *needed}, kind


def test_a_new_name_base_or_field_keeps_a_key_and_no_key_is_inherited(sites):
    @dataclass(frozen=True)
    class Renamed(Keyed, key="Workload(shape, problem, epilogue)"):
        epilogue: object
        problem: object
        shape: object
        added: int = 1

    class Derived(Renamed):
        pass

    kernel = sites["mix"].kernel
    parts = kernel.workload.epilogue, kernel.workload.problem, kernel.workload.shape
    assert kernel_key(replace(kernel, workload=Renamed(*parts))) == kernel_key(kernel)
    with pytest.raises(TypeError, match="Derived"):
        kernel_key(replace(kernel, workload=Derived(*parts)))
