"""Brings each bare product into the form that a machine's kernels take."""

from dataclasses import replace
from functools import reduce

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.forms import Depthwise, Stored
from opkiln.codegen.ops.arithmetic import Add, Cast
from opkiln.codegen.ops.movement import Gather, Pad, Reshape, Transpose
from opkiln.codegen.ops.products import LARGEST_CENTERED, Conv, MatMul
from opkiln.codegen.ops.quantized import Center, Uncenter
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Size, ceil_div, is_open, minimum, most
from opkiln.targets.machines import Cpu, Gpu, Machine

_EXACT_IN_FLOAT = 2**24
_MOST_OPEN_PARTS = 8  # of a depth; each is a kernel that runs even when it is empty


def dot_input_types(machine: Machine) -> tuple[DType, ...]:
    return instructions_of(machine).byte_input_types if isinstance(machine, Cpu) else (DType.int8,)


def sums_integers_as_floats(machine: Machine) -> bool:
    return isinstance(machine, Cpu) and instructions_of(machine).sums_integers_as_floats


def legalize_product(graph: Rewrite, node: Node, machine: Machine) -> Tensor | None:
    if not isinstance(op := node.op, Conv | MatMul):
        return None
    x, w = node.inputs
    if isinstance(op, Conv) and op.is_depthwise(w):
        return _depthwise(graph, op, x, w, machine)
    if isinstance(op, Conv) and isinstance(machine, Cpu) and _has_groups_within_vectors(node, op, machine):
        return _small_groups(graph, op, x, w)
    in_floats = isinstance(op, MatMul) and sums_integers_as_floats(machine) and _are_centered_activations(graph, x, w)
    if in_floats and (not is_open(x.shape[-1]) or _exact_parts(x.shape[-1]) <= _MOST_OPEN_PARTS):
        return _product_in_floats(graph, x, w)
    # A GPU rounds operands as it loads them. A constant on the left is a Fourier transform's, which needs all digits.
    if isinstance(machine, Gpu) and x.dtype.is_float and x.data is None:
        op = replace(op, precision=machine.precision)
    if w.data is not None and w.dtype == "int16" and fits_int8(w.data):
        w = constant(w.data, "int8", w.name)
    if isinstance(op, Conv):
        x, op = padded(graph, x, op, 0), without_pads(op)
    return graph.add(op, x, w, name=node.output.name)


def _are_centered_activations(graph: Rewrite, *tensors: Tensor) -> bool:
    return all((node := graph.producer(x)) and isinstance(node.op, Center) for x in tensors)


def _exact_parts(depth: Size) -> int:
    return ceil_div(most(depth), _EXACT_IN_FLOAT // LARGEST_CENTERED**2)


def _product_in_floats(graph: Rewrite, x: Tensor, w: Tensor) -> Tensor:
    """Attention's operands are not packed for a dot instruction. The depth is cut into parts whose sums are exact."""
    x, w = (graph.add(Cast("float32"), operand) for operand in (x, w))
    depth, totals = x.shape[-1], []
    length = ceil_div(most(depth), _exact_parts(depth))
    for start in (minimum(start, depth) for start in range(0, most(depth), length)):
        part = MatMul().part(graph, x, w, start, minimum(length, depth - start))
        totals.append(graph.add(Cast("int32", fits=True), part))
    return reduce(lambda total, part: graph.add(Add(), total, part), totals)


def fits_int8(values: np.ndarray) -> bool:
    return bool(values.min() >= -128 and values.max() <= 127)


def without_pads(op: Conv) -> Conv:
    return replace(op, sliding=replace(op.sliding, pads=((0, 0), (0, 0))))


def padded(graph: Rewrite, x: Tensor, op: Conv, value: int) -> Tensor:
    """A dense convolution does so much with each pixel that a border around its input is the cheapest padding."""
    pads = ((0, 0), *op.sliding.pads, (0, 0))
    return graph.add(Pad(pads, value), x) if any(map(any, pads)) else x


def channel_for_each(graph: Rewrite, x: Tensor, outputs: int) -> Tensor:
    """A depthwise convolution's input, with each channel repeated for the outputs that it feeds."""
    each = outputs // x.shape[3]
    return graph.add(Gather(3), x, constant(np.arange(outputs) // each, "int32")) if each > 1 else x


def _depthwise(graph: Rewrite, op: Conv, x: Tensor, w: Tensor, machine: Machine) -> Tensor:
    outputs, height, width, _ = w.shape
    x = channel_for_each(graph, x, outputs)
    w = graph.add(Transpose((1, 2, 0)), graph.add(Reshape((outputs, height, width)), w))
    if x.dtype.is_float:
        return graph.add(Depthwise(op.sliding, "float32"), x, w)
    if sums_integers_as_floats(machine) and height * width * LARGEST_CENTERED**2 < _EXACT_IN_FLOAT:
        total = graph.add(Depthwise(op.sliding, "float32"), x, graph.add(Cast("float32"), w))
        return graph.add(Cast("int32", fits=True), total)
    return graph.add(Depthwise(op.sliding, "int32"), x, w)


def _has_groups_within_vectors(node: Node, op: Conv, machine: Cpu) -> bool:
    """Such a group would leave most lanes of a product idle."""
    outputs, *_, group = (w := node.inputs[1]).shape
    fits = outputs == op.groups * group >= machine.lanes > group and machine.lanes % group == 0
    return fits and w.dtype == "float32" and w.data is not None


def _small_groups(graph: Rewrite, op: Conv, x: Tensor, w: Tensor) -> Tensor:
    channels, height, width, group = w.shape
    turns, inputs = np.ogrid[:group, :channels]
    taps = np.asarray(w.data)[inputs - inputs % group + (inputs - turns) % group, :, :, inputs % group]
    weights = constant(taps.transpose(2, 3, 0, 1).reshape(height, width, -1), name=w.name)
    return graph.add(Depthwise(op.sliding, "float32", group), x, weights)


def keep_transposes_for_the_product(graph: Rewrite, node: Node) -> Tensor | None:
    """Pad and convert an image in the layout that it has. A product reads any layout, and transposing is slow."""
    source = graph.producer(node.inputs[0]) if isinstance(node.op, Pad | Center | Uncenter | Stored) else None
    if not (source and isinstance(source.op, Transpose)) or any(t.rank for t in node.inputs[1:]):
        return None
    op, perm = node.op, source.op.perm
    if isinstance(op, Pad):
        op = replace(op, pads=tuple(op.pads[perm.index(axis)] for axis in range(len(perm))))
    return graph.add(source.op, graph.add(op, *source.inputs, *node.inputs[1:]), like=node.output)
