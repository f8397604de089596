"""Stages as primitives. A read is a view where its indices are lines, and a `Pick` otherwise.

A plain stage becomes elementwise nodes, which passes and fusion treat as any others. A reduction, or a stage that has
a schedule of the user's, becomes one `Contract`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Elementwise, broadcast_shapes
from opkiln.codegen.ops.custom.arithmetic import add_step
from opkiln.codegen.ops.custom.indices import Line, lines_of, unconditional_reads
from opkiln.codegen.ops.custom.primitives import Contract, Lines, Pick, Restrided
from opkiln.codegen.ops.custom.stages import Stage, Step
from opkiln.codegen.ops.movement import Broadcast, Pad, Reshape, Transpose
from opkiln.codegen.ops.positions import Positions
from opkiln.codegen.ops.run_time_sizes import size_tensor
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import identity
from opkiln.schedules.sizes import Shape, is_open, least, maximum, most

_LEAVES = ("axis", "size", "number", "read")
_MOST_PADDING = 16  # times the larger of the tensor and the stage; beyond that, elements are picked one by one


def add_stages(graph: Graph, stages: Sequence[Stage], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, and then each stage's result."""
    tensors, subject = list(inputs), next((x for x in inputs if x.data is None and x.size), inputs[0])
    for stage in stages:
        tensors.append(_Translator(graph, stage, tensors, subject).result())
    return tensors


class _Translator:
    """Each value is a scalar, or has the rank of the stage's space with 1 for the axes that it does not depend on."""

    def __init__(self, graph: Graph, stage: Stage, tensors: Sequence[Tensor], subject: Tensor) -> None:
        self._graph, self._stage, self._tensors, self._subject = graph, stage, tensors, subject
        self._lines, self._space = lines_of(stage), stage.space
        self._values: dict[int, Tensor] = {}
        self._views: dict[Step, tuple[Tensor, Lines]] = {}

    def result(self) -> Tensor:
        stage = self._stage
        if not all(self._space):
            return self._spread(constant(identity(stage.combiner, stage.dtype), stage.dtype))
        self._find_views()
        if stage.extents or stage.schedules:
            return self._contraction()
        return self._spread(self._value(len(stage.steps) - 1))

    def _spread(self, y: Tensor) -> Tensor:
        return y if y.shape == self._stage.shape else self._graph.add(Broadcast(self._stage.shape), y)

    def _find_views(self) -> None:
        """Guarded reads may reach outside, so each tensor is padded once for all of them."""
        certain, guarded = unconditional_reads(self._stage), dict[int, dict[Step, Lines]]()
        for step in (step for step in self._stage.steps if step.kind == "read"):
            lines = tuple(filter(None, (self._lines[i] for i in step.arguments)))
            if len(lines) == len(step.arguments) and step in certain:
                self._views[step] = self._tensors[step.value], lines
            elif len(lines) == len(step.arguments):
                guarded.setdefault(step.value, {})[step] = lines
        for number, reads in guarded.items():
            x, pads = self._tensors[number], []
            for axis, extent in enumerate(x.shape):
                lows, highs = zip(*(lines[axis].ends(self._space) for lines in reads.values()), strict=True)
                pads.append((maximum(0, *(-n for n in lows)), maximum(0, *(n + 1 - extent for n in highs))))
            padded = math.prod(extent + sum(pad) for extent, pad in zip(x.shape, pads, strict=True))
            fits = most(padded) <= _MOST_PADDING * max(most(x.size), most(math.prod(self._space)))
            if fits or is_open(*x.shape):
                x = self._graph.add(Pad(tuple(pads)), x) if any(map(any, pads)) else x
                for step, lines in reads.items():
                    moved = (replace(line, start=line.start + pad[0]) for line, pad in zip(lines, pads, strict=True))
                    self._views[step] = x, tuple(moved)

    def _in_order(self, last: int, reads: Callable[[Step], Iterable[int]]) -> list[int]:
        """The steps that lead to this one."""
        needed = {last}
        for number in range(last, -1, -1):
            if number in needed:
                needed.update(reads(self._stage.steps[number]))
        return sorted(needed)

    def _value(self, last: int) -> Tensor:
        for number in self._in_order(last, lambda step: () if step.kind == "read" else step.arguments):
            if number not in self._values:
                self._values[number] = self._new_value(self._stage.steps[number])
        return self._values[last]

    def _new_value(self, step: Step) -> Tensor:
        match step.kind:
            case "number":
                return constant(np.frombuffer(step.value, step.dtype).reshape(()))
            case "size":
                return size_tensor(self._graph, step.value, step.dtype)
            case "axis":
                slopes = tuple(int(axis == step.value) for axis in range(len(self._space)))
                return self._cast(self._graph.add(Positions(self._moved(slopes), slopes), self._subject), step.dtype)
            case "read":
                return self._viewed(*self._views[step]) if step in self._views else self._picked(step)
        return add_step(self._graph, step, *(self._values[i] for i in step.arguments))

    def _cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self._graph.add(Cast(dtype), x)

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self._graph.add(Reshape(shape), x)

    def _moved(self, *slopes: Shape) -> Shape:
        """The shape of a value that changes by these."""
        return tuple(extent if any(each[axis] for each in slopes) else 1 for axis, extent in enumerate(self._space))

    def _own_axis(self, line: Line | None) -> int | None:
        """If the line is just that."""
        is_plain = line and line.start == 0 and [slope for slope in line.slopes if slope] == [1]
        return line.slopes.index(1) if line and is_plain else None

    def _viewed(self, x: Tensor, lines: Lines) -> Tensor:
        """By the views that passes know, where they will do."""
        shape = self._moved(*(line.slopes for line in lines))
        long = [(self._own_axis(line), extent) for line, extent in zip(lines, x.shape, strict=True) if extent != 1]
        axes = [axis for axis, extent in long if axis is not None and shape[axis] == extent]
        if len(set(axes)) != len(long) or math.prod(shape) != x.size:
            return self._graph.add(Restrided(shape, lines), x)
        if axes != sorted(axes):
            order = tuple(map(axes.index, sorted(axes)))
            x = self._graph.add(Transpose(order), self._reshaped(x, tuple(extent for _, extent in long)))
        return self._reshaped(x, shape)

    def _picked(self, step: Step) -> Tensor:
        x, axes, indices, shapes = self._tensors[step.value], list[int | None](), [], []
        if not x.size:
            return constant(0, x.dtype)
        if not self._space:  # a kernel needs an axis
            return self._reshaped(self._picked_in(x, (1,), [None] * x.rank, map(self._value, step.arguments)), ())
        for i, extent in zip(step.arguments, x.shape, strict=True):
            line, axis = self._lines[i], self._own_axis(self._lines[i])
            if line and axis is not None and least(extent - self._space[axis]) >= 0:
                axes.append(axis)
                shapes.append(self._moved(line.slopes))
            else:
                axes.append(None)
                indices.append(self._value(i))
        shape = broadcast_shapes(self._moved(), *shapes, *(index.shape for index in indices))
        return self._picked_in(x, shape, axes, indices)

    def _picked_in(self, x: Tensor, shape: Shape, axes: Sequence[int | None], indices: Iterable[Tensor]) -> Tensor:
        wide = (self._cast(i, DType.int32 if i.dtype.bits < 32 or i.dtype == "int32" else DType.int64) for i in indices)
        ranked = [self._reshaped(i, i.shape or (1,) * len(shape)) for i in wide]
        return self._graph.add(Pick(shape, tuple(axes)), x, *ranked)

    def _operand(self, number: int) -> tuple[Tensor, Lines]:
        if (step := self._stage.steps[number]) in self._views:
            return self._views[step]
        x = self._value(number)
        slopes = ([int(each == axis and n != 1) for each in range(x.rank)] for axis, n in enumerate(x.shape))
        return x, tuple(Line(0, tuple(each)) for each in slopes)

    def _contraction(self) -> Tensor:
        """The formula is first made as a graph of scalars, whose inputs and constants become the operands."""
        stage, formula, values = self._stage, Graph(), dict[int, Tensor]()
        operands: dict[Tensor, tuple[Tensor, Lines]] = {}
        for number in self._in_order(len(stage.steps) - 1, lambda step: () if step.kind == "read" else step.arguments):
            step = stage.steps[number]
            if step.kind not in _LEAVES:
                values[number] = add_step(formula, step, *(values[i] for i in step.arguments))
                continue
            x, _ = operand = self._operand(number)
            values[number] = x if x.data is not None and not x.shape else Tensor("operand", (), x.dtype)
            operands[values[number]] = operand
        term = values[len(stage.steps) - 1]
        if stage.extents and term.dtype.bits < 32:  # the narrow result has the same low bits
            term = formula.add(Cast(DType.int32), term)
        formula.outputs["term"] = term
        formula = _with_primitives(formula)
        made = [node.output for node in formula.nodes]
        read = [x for node in formula.nodes for x in node.inputs if x not in made] or [term]
        numbers = {x: number for number, x in enumerate(dict.fromkeys([*read, *made]))}
        steps = tuple(
            (op, tuple(map(numbers.__getitem__, node.inputs)))
            for node in formula.nodes
            if isinstance(op := node.op, Elementwise)
        )
        assert len(steps) == len(made), "a function expands into more than elementwise operators"
        tensors, reads = zip(*(operands.get(x, (x, ())) for x in dict.fromkeys(read)), strict=True)
        op = Contract(stage.combiner, stage.shape, stage.extents, reads, steps, term.dtype, stage.schedules)
        return self._cast(self._graph.add(op, *tensors), stage.dtype)


def _with_primitives(formula: Graph) -> Graph:
    """Small powers become products, for one."""
    expanded = formula.rewritten(lambda graph, node: node.op.expand(graph, node))
    is_same = [node.output for node in expanded.nodes] == [node.output for node in formula.nodes]
    return formula if is_same else _with_primitives(expanded)
