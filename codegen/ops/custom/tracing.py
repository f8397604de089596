"""Calls a user's function on placeholders, and reads the tensor expressions that it returns into stages."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from opkiln.codegen.graph import MAX_RANK, Tensor
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.evaluation import FUNCTIONS
from opkiln.codegen.ops.custom.stages import Stage, Step
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.problems import Combiner, Expr, identity
from opkiln.schedules.sizes import Size, is_open, maximum, minimum, most

_COMBINERS: dict[str, Combiner] = {"Add": "sum", "Mul": "prod", "Max": "max", "Min": "min"}
_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Max": maximum, "Min": minimum},
    **{"FloorDiv": operator.floordiv, "FloorMod": operator.mod},
}
_TYPES = [dtype for dtype in DType if not dtype.is_float or dtype.bits >= 32]

# Without it, TVM prints a warning for each read in an expression that one of its errors shows.
tvm.ir.register_op_attr("te.tensor_load", "TScriptPrinterName", "read")


def _checked_type(name: Any) -> DType:
    require(str(name) in _TYPES, f"the type {name} is not supported; use one of {', '.join(_TYPES)}")
    return DType(str(name))


def _parts(expression: Expr) -> tuple[str, list[Expr]]:
    """Its kind and its arguments."""
    kind = type(expression).__name__
    if kind == "Call":
        name = expression.op.name.rpartition(".")[2]
        return "Select" if name == "if_then_else" else name, list(expression.args)
    if kind == "Select":
        return kind, [expression.condition, expression.true_value, expression.false_value]
    names = ["value"] if kind == "Cast" else ["a", "b"]
    return kind, [getattr(expression, name) for name in names if hasattr(expression, name)]


class Tracer:
    def __init__(self, names: Sequence[str], inputs: Sequence[Tensor]) -> None:
        variables = {size: tirx.Var(str(size), "int32") for x in inputs for size in x.shape if is_open(size)}
        self._sizes = {variable: size for size, variable in variables.items()}
        self.placeholders = [
            te.placeholder([variables.get(size, size) for size in x.shape], str(_checked_type(x.dtype)), name)
            for name, x in zip(names, inputs, strict=True)
        ]
        self._numbers = {(x.op, 0): number for number, x in enumerate(self.placeholders)}
        self.stages: list[Stage] = []

    def number_of(self, x: Any) -> int:
        """Of a tensor, whose stages are read first if they are new."""
        require(isinstance(x, te.Tensor), f"it returns a {type(x).__name__}; return te.compute tensors")
        if (key := (x.op, int(x.value_index))) not in self._numbers:
            known = isinstance(x.op, te.ComputeOp)
            require(known, f"{x.op.name!r} is a {type(x.op).__name__}; use only the inputs and te.compute")
            for source in x.op.input_tensors:
                self.number_of(source)
            try:
                self.stages.append(_StageReader(self).read(x))
            except InvalidArgument as error:
                raise InvalidArgument(f"in the stage {x.op.name!r}, {error}") from None
            self._numbers[key] = len(self._numbers)
        return self._numbers[key]

    def size_of(self, expression: Expr) -> Size | None:
        """If it follows from the inputs' shapes alone."""
        if isinstance(expression, tirx.IntImm):
            return int(expression)
        if isinstance(expression, tirx.Var):
            return self._sizes.get(expression)
        kind, arguments = _parts(expression)
        if kind not in (*_ON_SIZES, "Cast") or dtype_of(expression) not in ("int32", "int64"):
            return None
        sizes = []
        for argument in arguments:
            if (size := self.size_of(argument)) is None:
                return None
            sizes.append(size)
        if kind.startswith("Floor") and is_open(sizes[1]):
            return None
        return sizes[0] if kind == "Cast" else _ON_SIZES[kind](*sizes)


class _StageReader:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._steps: dict[Step, int] = {}
        self._axes: dict[Expr, tuple[int, Expr]] = {}  # each variable's axis, and where that starts
        self._seen: dict[Expr, int] = {}  # Python code that reuses a value makes no tree

    def read(self, x: Any) -> Stage:
        body, axes = x.op.body[int(x.value_index)], [*x.op.axis, *x.op.reduce_axis]
        require(x.ndim <= MAX_RANK, f"the rank is {x.ndim}; the limit is {MAX_RANK}")
        space = tuple(self._extent(axis) for axis in axes)
        self._axes = {axis.var: (number, axis.dom.min) for number, axis in enumerate(axes)}
        combiner: Combiner = "max"
        if isinstance(body, tirx.Reduce):
            combiner, (term,) = _combiner(body), body.source
            nothing = tirx.const(identity(combiner, dtype := _checked_type(x.dtype)), str(dtype))
            body = tirx.if_then_else(body.condition, term, nothing)
        self._step(body)
        return Stage(x.op.name, space[: x.ndim], tuple(self._steps), space[x.ndim :], combiner)

    def _extent(self, axis: Any) -> Size:
        if (extent := self._tracer.size_of(axis.dom.extent)) is None:
            raise InvalidArgument(
                f"the extent of the axis {axis.var.name!r} does not follow from the inputs' shapes; "
                "give it the whole range, and leave terms out with where="
            )
        require(most(extent) >= 0, f"the axis {axis.var.name!r} has the extent {extent}; check the inputs' shapes")
        return extent

    def _add(self, step: Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def _step(self, expression: Expr) -> int:
        if isinstance(expression, tirx.IntImm | tirx.FloatImm):  # as keys, equal numbers of two types would be one
            return self._new_step(expression)
        if expression not in self._seen:
            self._seen[expression] = self._new_step(expression)
        return self._seen[expression]

    def _new_step(self, expression: Expr) -> int:
        dtype = _checked_type(dtype_of(expression))
        if dtype in ("int32", "int64") and (size := self._tracer.size_of(expression)) is not None:
            return self._add(Step("size", dtype, (), size))
        if isinstance(expression, tirx.IntImm | tirx.FloatImm):  # as bytes, NaN equals itself and -0 is not 0
            return self._add(Step("number", dtype, (), np.array(expression.value).astype(dtype).tobytes()))
        if isinstance(expression, tirx.Var):
            require(expression in self._axes, f"{expression.name!r} is none of its axes; list it in the reduction")
            number, start = self._axes[expression]
            position = self._add(Step("axis", dtype, (), number))
            if self._tracer.size_of(start) == 0:
                return position
            return self._add(Step("Add", dtype, (position, self._step(start.astype(str(dtype))))))
        kind, arguments = _parts(expression)
        if kind == "likely":
            return self._step(arguments[0])
        if kind == "tensor_load":
            index = tuple(map(self._step, arguments[1:]))
            require(all(DType.of(i).is_integer for i in arguments[1:]), "an index is no integer; use astype('int32')")
            return self._add(Step("read", dtype, index, self._tracer.number_of(arguments[0])))
        require(kind != "Reduce", "a reduction is a part of a larger expression; give it a te.compute of its own")
        known = ", ".join(sorted(filter(str.islower, FUNCTIONS)))
        require(kind in (*FUNCTIONS, "Cast"), f"{kind} is not supported; write it with arithmetic and {known}")
        return self._add(Step(kind, dtype, tuple(map(self._step, arguments))))


def _combiner(reduction: Any) -> Combiner:
    reducer, problem = reduction.combiner, "only sums, products, minima and maxima of one value can be reductions"
    require(len(reducer.result) == 1 and not reduction.init, problem)
    (kind, arguments), (start,) = _parts(reducer.result[0]), reducer.identity_element
    require(kind in _COMBINERS and set(arguments) == {*reducer.lhs, *reducer.rhs}, problem)
    combiner, dtype = _COMBINERS[kind], _checked_type(dtype_of(start))
    nothing = identity(combiner, dtype)
    usual = (nothing, float(np.nan_to_num(np.array(nothing, dtype))))  # TVM starts from the largest finite floats
    require(getattr(start, "value", None) in usual, f"its reducer must start from {nothing}")
    return combiner
