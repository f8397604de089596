"""The WebAssembly of typical layers: the intended instructions, and none that is slow or that engines differ on."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.layers import BYTES, FLOATS, activations, convolution, kernel_of, layer
from support.lowered import lowered

from opkiln.codegen.emit.stack import deepest_frame
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Cast, Clamp
from opkiln.codegen.ops.functions import Exp
from opkiln.codegen.ops.logic import Compare, Where
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.quantized import Dequantize, Quantize
from opkiln.schedules.cpu.attention import AttentionTiles
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.cpu.window import WindowTiles
from opkiln.targets.machines import WASM32, WASM32_RELAXED, WASM32_SIMD128


def _larger():
    graph = Graph([Tensor("a", (64,), "int32"), Tensor("b", (64,), "float32")])
    a, b = graph.add(Cast("float32"), graph.inputs[0]), graph.inputs[1]
    graph.outputs["y"] = graph.add(Where(), graph.add(Compare("ge"), b, a), b, a)
    return graph


_rng = np.random.default_rng(0)
LAYERS = {
    "float product": (ProductTiles, convolution(_rng, (28, 28), 96, 96, FLOATS), "f32x4.relaxed_madd"),
    "int8 product": (ProductTiles, convolution(_rng, (28, 28), 96, 96, BYTES), "i32x4.dot_i16x8_s"),
    "int8 depthwise": (WindowTiles, convolution(_rng, (28, 28), 64, 64, BYTES, size=3, groups=64), "relaxed_madd"),
    "clamp": (Vectors, layer(Clamp(0, 6), activations((4096,), FLOATS)), "f32x4.pmax"),
    "quantize": (Vectors, layer(Quantize("int8", BYTES.quant(3)), activations((4096,), FLOATS)), "narrow_i16x8_s"),
    "dequantize": (Vectors, layer(Dequantize(), activations((4096,), BYTES)), "f32x4.convert_i32x4_s"),
    "a choice": (Vectors, _larger(), "v128.bitselect"),
    "one value": (Vectors, layer(Exp(), activations((1,), FLOATS)), "f32x4.pmin"),
}


def listing(name, machine=WASM32_RELAXED, **knobs):
    family, graph, _ = LAYERS[name]
    kernel = kernel_of(graph, machine, family)
    return compile_kernel(replace(kernel, knobs=replace(kernel.knobs, **knobs)), "kernel", listings=True).assembly


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_intended_instructions(name):
    text = listing(name)
    assert LAYERS[name][2] in text
    assert set(re.findall(r"relaxed_[a-z]+", text)) <= {"relaxed_madd", "relaxed_nmadd"}
    assert name == "one value" or not re.search(r"extract_lane|replace_lane|trunc_sat|f32x4\.m(in|ax)|\tcall", text)


def test_the_least_variant_has_no_relaxed_instruction():
    assert "relaxed" not in listing("float product", WASM32_SIMD128)


@pytest.mark.parametrize("name", ["float product", "int8 product"])
def test_a_tile_loads_each_row_by_an_offset_just_before_its_products(name):
    loop = listing(name, rows=4, vectors=2, unroll=2).rpartition("\tloop")[2].partition("end_loop")[0]
    steps = re.findall(r"(?<=load32_splat\t)\d+|madd|dot", loop)
    offsets = sorted(map(int, steps[::3]))
    row = 96 * (4 if name == "float product" else 2)
    assert offsets == [start + step for start in range(0, 4 * row, row) for step in (0, 4)]
    assert loop.count("i32.add") <= 4


def test_a_kernels_own_arrays_count_as_stack():
    q, k, v = (Tensor(name, (2, 64, 64), "float32") for name in "qkv")
    graph = Graph([q, k, v])
    graph.outputs["y"] = graph.add(MatMul(), graph.add(Softmax(2), graph.add(MatMul(), q, k)), v)
    (kernel,) = (call.kernel for call in lowered(graph, WASM32_SIMD128).calls if call.kernel.family is AttentionTiles)
    text = compile_kernel(kernel, "kernel", listings=True).assembly
    assert deepest_frame(text, WASM32) > deepest_frame("", WASM32) + 64 * 4
