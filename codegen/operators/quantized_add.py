"""TensorFlow's QuantizedAdd: uint8 + uint8 to int32, with the operands' real ranges as run-time inputs.

A set-up gives the codes of the bytes 0 and 1, and every other byte lies on the line through them. An operand of one
element is converted directly instead, which can round differently; if both are, only x is.
"""

from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.operators.base import Arrays, Operator, port
from opkiln.codegen.operators.broadcast import Broadcast, broadcast
from opkiln.codegen.operators.formulas import Applied
from opkiln.codegen.operators.launches import GeneralCall, Launch
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Reshape, Slice
from opkiln.codegen.ops.quantized import Lookup, every_byte
from opkiln.codegen.ops.ranges import END_NAMES, RangeCodes, RangeEnd, checked_ends
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Function, Pointer, Port, Scalar, SetupCall
from opkiln.codegen.settings import KnobsFor
from opkiln.codegen.sizes import Sizes, c_expression, product
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import Operand, SizedElementwise
from opkiln.targets.machines import Machine

_ENDS = tuple(Pointer("input", 2 + i) for i in range(4))
_CODES = tuple(Pointer("workspace", offset=4 * i) for i in range(4))  # x's two, then y's two

# Between them, these shapes of x and y serve every call.
_GENERAL_SHAPES: tuple[tuple[Sizes, Sizes], ...] = (
    (("rows", "columns"), ("columns",)),
    (("rows", "columns"), ()),
    (("columns",), ("rows", "columns")),
    ((), ("rows", "columns")),
)


def _coded_sum(x: Expr, y: Expr, x0: Expr, x1: Expr, y0: Expr, y1: Expr) -> Expr:
    return x.astype("int32") * (x1 - x0) + (y.astype("int32") * (y1 - y0) + (x0 + y0))


def _direct_term(graph: Graph, side: str, q: Tensor, ends: tuple[Tensor, ...]) -> Tensor:
    if q.data is not None or q in graph.inputs:
        return graph.add(RangeCodes(side, 1), q, *ends)
    # Set-ups run before the kernel that makes q.
    return graph.add(Lookup(), q, graph.add(RangeCodes(side, 256), constant(every_byte("uint8")), *ends))


def _linear_term(graph: Graph, side: str, q: Tensor, ends: tuple[Tensor, ...]) -> Tensor:
    codes = graph.add(RangeCodes(side, 2), constant([0, 1], "uint8"), *ends)
    zero, one = (graph.add(Reshape(()), graph.add(Slice(0, byte, 1), codes)) for byte in range(2))
    return graph.add(Add(), graph.add(Mul(), graph.add(Cast("int32"), q), graph.add(Sub(), one, zero)), zero)


@dataclass(frozen=True, kw_only=True)
class QuantizedAdd(Operator):
    op = "quantized_add"
    dtypes = ("uint8",)
    workspace_bytes = WORKSPACE_ALIGNMENT

    dtype: str = "uint8"
    y_shape: Sizes | None = None  # `shape` is x's, and by default y's too

    def check(self) -> None:
        broadcast(*self._shapes_of_inputs)

    @property
    def _shapes_of_inputs(self) -> tuple[Sizes, Sizes]:
        return self.shape, self.shape if self.y_shape is None else self.y_shape

    @property
    def _broadcast(self) -> Broadcast:
        return broadcast(*self._shapes_of_inputs)

    @property
    def inputs(self) -> list[Port]:
        operands = (port(side, "uint8", shape) for side, shape in zip("xy", self._shapes_of_inputs, strict=True))
        return [*operands, *(port(name, "float32", ()) for name in END_NAMES)]

    @property
    def outputs(self) -> list[Port]:
        return [port("z", "int32", self._broadcast.shape), port("min_z", "float32", ()), port("max_z", "float32", ())]

    def sample_inputs(self, rng: np.random.Generator) -> Arrays:
        lows = rng.uniform(-10, 1, 2)
        ends = np.stack([lows, lows + rng.uniform(1, 20, 2)], 1).ravel()
        return super().sample_inputs(rng) | {n: np.array(e, np.float32) for n, e in zip(END_NAMES, ends, strict=True)}

    def add_nodes(self, graph: Graph, x: Tensor, y: Tensor, *ends: Tensor) -> list[Tensor]:
        for name, end in zip(END_NAMES, ends, strict=True):
            require(end.data is not None or end in graph.inputs, f"{name} must be a number, a constant or an input")
        if all(end.data is not None for end in ends):
            checked_ends(*(end.data for end in ends))
        x_term = (_direct_term if x.size == 1 else _linear_term)(graph, "x", x, ends)
        y_term = (_direct_term if y.size == 1 and x.size != 1 else _linear_term)(graph, "y", y, ends)
        return [graph.add(Add(), x_term, y_term), graph.add(RangeEnd(-1), *ends), graph.add(RangeEnd(1), *ends)]

    def launches(self) -> list[Launch]:
        shapes = self._broadcast
        operands = (*(Operand("uint8", kind) for kind in shapes.kinds), *[Operand("int32", "uniform")] * len(_CODES))
        pointers = (Pointer("input", 0), Pointer("input", 1), *_CODES, Pointer("output", 0))
        return [Launch(SizedElementwise(Applied(_coded_sum), operands, "int32"), pointers, shapes.sizes)]

    def function(self, machine: Machine, knobs_for: KnobsFor | None = None) -> Function:
        function = super().function(machine, knobs_for)
        return replace(function, steps=[*self._setups(), *function.steps])

    def _setups(self) -> list[SetupCall]:
        layers, setups = (self.name or self.op,), []
        x_size, y_size = (c_expression(product(shape), self.dims) for shape in self._shapes_of_inputs)
        for i, is_direct in enumerate([f"{x_size} == 1", f"{y_size} == 1 && {x_size} != 1"]):
            # Twice the code of a direct operand's own byte makes a level line.
            parameters, body = RangeCodes("xy"[i], 2).c_function_of("is_direct ? *q : i")
            pointers, flag = (Pointer("input", i), *_ENDS, _CODES[2 * i]), Scalar("int32_t", is_direct)
            setups.append(SetupCall(layers, f"{parameters}, int32_t is_direct", body, (*pointers, flag)))
        for output, sign in ((1, -1), (2, 1)):
            setups.append(SetupCall(layers, *RangeEnd(sign).c_function(), (*_ENDS, Pointer("output", output))))
        return setups

    def general_functions(self, machine: Machine) -> list[Function]:
        forms = (QuantizedAdd(name=f"form{i}", shape=x, y_shape=y) for i, (x, y) in enumerate(_GENERAL_SHAPES))
        return [form.function(machine) for form in forms]

    def general_calls(self) -> list[GeneralCall]:
        shapes = self._broadcast
        rows, columns, _offset, x_stride, *_ = shapes.sizes
        if shapes.kinds == ("rows", "rows"):
            form = 0 if x_stride == columns else 2
        else:
            form = 1 if shapes.kinds[0] == "rows" else 3
        pointers = (*(Pointer("input", i) for i in range(6)), *(Pointer("output", i) for i in range(3)))
        return [GeneralCall(form, pointers, (columns, rows) if form == 2 else (rows, columns))]
