"""The machine code of typical layers on a Cortex-M, and the arithmetic that only its schedules have."""

import re

import numpy as np
import pytest
from support.compiled import run_compiled
from support.layers import BYTES, FLOATS, activations, convolution, layer

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.arithmetic import Add, Cast
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.quantized import Quantize
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.targets.machines import CORTEX_M4
from opkiln.targets.table import TARGETS

BOTH = ["cortex-m4", "cortex-m55"]
HELPER = r"\tblx?\t"  # these cores divide 64 bits, and compute with doubles, only in the compiler's library
_rng = np.random.default_rng(0)
_pixels = activations((1, 9, 9, 16), BYTES)
LAYERS = {  # with the instruction that its hottest loop has on each target
    "int8 product": (convolution(_rng, (9, 9), 192, 16, BYTES, size=3), "smlad", r"vmlava?\.s8"),
    "int8 depthwise": (convolution(_rng, (9, 16), 16, 16, BYTES, size=3, stride=2, groups=16), "smlad", r"vmul\.i32"),
    "float product": (convolution(_rng, (9, 9), 32, 32, FLOATS), r"vmul\.f32\s+s", r"vfma\.f32\s+q"),
    "add": (layer(Add(), _pixels, activations(_pixels.shape, BYTES, "other"), like=_pixels), "vcvtr", "vcvtn"),
    "quantize": (layer(Quantize("int8", BYTES.quant(3)), activations((64,), FLOATS)), "vcvtr", "vcvtn"),
    "mean": (layer(Mean((1, 2)), _pixels), "vcvtr", "vcvtn"),
    "softmax": (layer(Softmax(1), activations((3, 40), BYTES)), "vcvtr", "vcvtn"),
}


def assembly_of(graph, machine):
    kernels = dict.fromkeys(call.kernel for call in lower(graph, machine).calls)
    return "\n".join(compile_kernel(kernel, "kernel", listings=True).assembly for kernel in kernels)


@pytest.mark.builds_nothing
@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_use_the_cores_instructions_and_call_no_helper(name, target):
    graph, *patterns = LAYERS[name]
    assembly = assembly_of(graph, TARGETS[target].cpus[0])
    assert re.search(patterns[BOTH.index(target)], assembly)
    assert not re.search(HELPER, re.sub(r"\tbl\t(__aeabi_)?mem(set|clr|cpy)", "", assembly))


def test_a_helper_would_be_seen():
    assert re.search(HELPER, assembly_of(layer(Cast("float64"), Tensor("x", (8,), "float32")), CORTEX_M4))


@pytest.mark.parametrize("target", BOTH)
def test_int64_converts_to_the_nearest_float(target):
    ties = [(2**24 + odd << shift) + past for shift in (0, 7, 8, 20, 38) for odd in (1, 3) for past in (-1, 0, 1)]
    x = np.array([0, 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), *ties, *(-each for each in ties)], np.int64)
    found = run_compiled(layer(Cast("float32"), Tensor("x", x.shape, "int64")), {"x": x}, target)["y"]
    assert found.tobytes() == x.astype(np.float32).tobytes()


@pytest.mark.needs("cortex-m4")
@pytest.mark.parametrize(("depth", "is_paired"), [(259, True), (260, False)])
def test_weights_are_paired_up_to_the_last_sum_that_24_bits_hold(depth, is_paired):
    weights = constant(np.tile(np.int8([-127, 127, 127, -127]), (depth, 1)), quant=Quant.of(1, 0))
    graph = layer(MatMul(), Tensor("x", (2, depth), "uint8", Quant.of(1, 0)), weights, like=Tensor("y", (), "int32"))
    assert lower(graph, CORTEX_M4).calls[-1].kernel.knobs.paired == is_paired
    found = run_compiled(graph, {"x": np.full((2, depth), 255, np.uint8)}, "cortex-m4")["y"]
    np.testing.assert_array_equal(found, [weights.data[0].astype(int) * 255 * depth] * 2)


@pytest.mark.needs("cortex-m4")
def test_helpers_for_doubles_are_called_by_their_own_convention():
    x, graph = np.array([1.5, -2.25e100, 3e-200]), layer(Add(), *[Tensor(name, (3,), "float64") for name in "xz"])
    np.testing.assert_array_equal(run_compiled(graph, {"x": x, "z": x[::-1].copy()}, "cortex-m4")["y"], x + x[::-1])
