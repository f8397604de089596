"""Each kind of step as the elementwise operators that models use too, with their vector code and their NaN."""

import math

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops import functions, logic
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.bits import Bitwise, Shift
from opkiln.codegen.ops.custom.stages import Step
from opkiln.codegen.ops.logic import Compare, Div, Mod, Where

_PLAIN: dict[str, Op] = {
    **{"Add": Add(), "Sub": Sub(), "Mul": Mul(), "Div": Div(), "Min": logic.Minimum(), "Max": logic.Maximum()},
    **{"FloorMod": Mod(), "Mod": Mod(truncated=True), "fmod": Mod(truncated=True), "pow": logic.Pow()},
    **{"EQ": Compare("eq"), "NE": Compare("ne"), "LT": Compare("lt"), "LE": Compare("le")},
    **{"GT": Compare("gt"), "GE": Compare("ge"), "Select": Where()},
    **{"And": logic.And(), "Or": logic.Or(), "Not": logic.Not(), "LShift": Shift(left=True)},
    **{"BitwiseAnd": Bitwise("and_"), "BitwiseOr": Bitwise("or_"), "BitwiseXor": Bitwise("xor")},
    **{"RShift": Shift(left=False), "fabs": functions.Abs(), "nearbyint": functions.Round()},
    **{name: getattr(functions, name.title())() for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh")},
    **{name: getattr(functions, name.title())() for name in ("sigmoid", "erf", "floor", "ceil", "round")},
    "log1p": functions.Log1p(),
}
_ON_FLAGS = {"BitwiseAnd": logic.And(), "BitwiseOr": logic.Or(), "BitwiseXor": logic.Xor(), "BitwiseNot": logic.Not()}


def add_step(graph: Graph, step: Step, *given: Tensor) -> Tensor:
    add, x = graph.add, given[0]
    if x.dtype == "bool" and step.kind in _ON_FLAGS:
        return add(_ON_FLAGS[step.kind], *given)
    match step.kind:
        case "Cast":
            return add(Cast(step.dtype), x)
        case "isnan":
            return add(Compare("ne"), x, x)
        case "BitwiseNot":
            return add(Bitwise("xor"), x, constant(sum(x.dtype.limits), x.dtype))
        case "FloorDiv":
            lies_between = add(Compare("ne"), add(Mod(), *given), add(Mod(truncated=True), *given))
            return add(Sub(), add(Div(), *given), add(Cast(x.dtype), lies_between))
        case "trunc":
            is_negative = add(Compare("lt"), x, constant(0, x.dtype))
            return add(Where(), is_negative, add(functions.Ceil(), x), add(functions.Floor(), x))
        case "tan":
            return add(Div(), add(functions.Sin(), x), add(functions.Cos(), x))
        case "exp2":
            return add(functions.Exp(), add(Mul(), x, constant(math.log(2), x.dtype)))
        case "log2" | "log10":
            return add(Div(), add(functions.Log(), x), constant(math.log(int(step.kind[3:])), x.dtype))
    return add(_PLAIN[step.kind], *given)
