"""The 16-bit forms that x86 uses for an add or a hardswish of stored bytes have the reference's bits."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import run_compiled
from support.core_operators import BYTE_TYPES, assert_same_bits

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.core import HardSwish, ScaledAdd
from opkiln.codegen.lowering.digit_sums import DigitSum
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.short_hardswish import GatedProduct
from opkiln.codegen.ops.quantized import every_byte
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.targets.machines import X86_AVX2, X86_AVX512

# Scales of a, b and the sum: unrelated ones, ones that give exact ties, and very unequal ones.
SCALES = [(0.0213, 0.0377, 0.0461), (0.5, 0.25, 1), (0.02, 0.03, 0.04), (3.1, 0.002, 0.11), (0.001, 0.0023, 0.09)]


def add_of(rng, dtype, scales, shape=(256, 256), b_shape=(256,)):
    zero_points = rng.choice(every_byte(dtype), 3).tolist()
    keywords = {}
    for tensor, scale, zero_point in zip(("a", "b", "output"), scales, zero_points, strict=True):
        keywords |= {f"{tensor}_scale": scale, f"{tensor}_zero_point": zero_point}
    return ScaledAdd(dtype=dtype, shape=shape, b_shape=b_shape, **keywords)


def hardswish_of(rng, dtype):
    """With the output's range fitted to the input's, as a converter would."""
    least, scale, zero_point = np.iinfo(dtype).min, rng.uniform(0.03, 0.3), int(rng.integers(70, 190))
    output_scale = ((255 - zero_point) * scale + 0.375) / 255
    output = {"output_scale": output_scale, "output_zero_point": least + round(0.375 / output_scale)}
    return HardSwish(
        dtype=dtype, shape=(256,), alpha=1 / 6, input_scale=scale, input_zero_point=least + zero_point, **output
    )


def joined(operators):
    """One graph, with inputs in which every byte meets every other."""
    graph, feeds = Graph(), {}
    for number, operator in enumerate(operators):
        inputs = [replace(x, name=f"{x.name}{number}") for x in operator.operands]
        for x in inputs:
            values = every_byte(x.dtype)
            feeds[x.name] = np.resize(values.repeat(256) if x.size > 256 else values[::-1], x.shape)
        graph.inputs += inputs
        (graph.outputs[f"y{number}"],) = operator.add_nodes(graph, *inputs)
    return graph, feeds


@pytest.mark.parametrize("dtype", BYTE_TYPES)
def test_every_pair_of_bytes(rng, dtype):
    operators = [add_of(rng, dtype, scales) for scales in SCALES] + [hardswish_of(rng, dtype) for _ in range(3)]
    operators += [
        add_of(rng, dtype, SCALES[0], *shapes) for shapes in [((256,), ()), ((), (77,)), ((19,), (19,)), ((7,), (7,))]
    ]
    graph, feeds = joined(operators)
    ops = [node.op for node in primitive_graph(graph, X86_AVX2).nodes]
    assert {op.has_ties for op in ops if isinstance(op, DigitSum)} == {False, True}
    assert any(isinstance(op, GatedProduct) for op in ops)
    assert_same_bits(run_compiled(graph, feeds), graph.reference(feeds), dtype)


def test_most_scales_have_a_short_form(rng):
    operators = [add_of(rng, "int8", rng.uniform(0.01, 0.1, 3)) for _ in range(20)]
    graph, _ = joined(operators + [hardswish_of(rng, "uint8") for _ in range(20)])
    kinds = Counter(type(node.op) for node in primitive_graph(graph, X86_AVX2).nodes)
    assert kinds[DigitSum] >= 15 and kinds[GatedProduct] >= 15


@pytest.mark.parametrize(("machine", "register"), [(X86_AVX2, "%ymm"), (X86_AVX512, "%zmm")])
@pytest.mark.parametrize(("dtype", "b_shape"), [("int8", (256,)), ("uint8", ())])
def test_the_add_multiplies_bytes_in_pairs(rng, machine, register, dtype, b_shape):
    (call,) = lower(add_of(rng, dtype, SCALES[0], b_shape=b_shape).graph(), machine).steps
    lines = compile_kernel(call.kernel, "kernel", listings=True).assembly.splitlines()
    assert sum("vpmaddubsw" in line and register in line for line in lines) >= 6
