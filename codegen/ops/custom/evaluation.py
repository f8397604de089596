"""Stages in numpy: the reference of an operator that has none of its own. No kernel shares this code."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.codegen.ops.arithmetic import widened
from opkiln.codegen.ops.custom.stages import Stage, Step
from opkiln.schedules.problems import Combiner, identity
from opkiln.schedules.sizes import Shape

_MOST_TERMS = 2**20  # at once, unless the output alone has more

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum},
    **{"FloorDiv": np.floor_divide, "FloorMod": np.mod, "Mod": np.fmod, "fmod": np.fmod, "pow": np.power},
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    **{"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal},
    **{"GT": np.greater, "GE": np.greater_equal, "Select": np.where, "isnan": np.isnan},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not, "BitwiseNot": np.invert},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    **{"LShift": np.left_shift, "RShift": np.right_shift, "fabs": np.abs, "round": np.rint, "nearbyint": np.rint},
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "floor", "ceil", "trunc")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def combined(combiner: Combiner, shape: Shape, extents: Shape, dtype: str, terms: Callable[..., Any]) -> np.ndarray:
    """`terms(*index)` over the extents, a part at a time. The arrays of the index broadcast against each other."""
    total, axes = np.full(shape, identity(combiner, dtype), dtype), tuple(range(len(shape), len(shape) + len(extents)))
    for ranges in _parts(math.prod(shape), extents):
        index = np.ix_(*map(np.arange, shape), *ranges)
        values = np.broadcast_to(terms(*index), (*shape, *map(len, ranges)))
        join = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[combiner]
        total = join(total, join.reduce(widened(values), axes))
    return np.asarray(total).astype(dtype)


def _parts(size: int, extents: Shape) -> Iterator[list[np.ndarray]]:
    if not extents:
        yield []
    elif size and all(extents):
        count = max(1, _MOST_TERMS // (size * math.prod(extents[1:])))
        for start in range(0, extents[0], count):
            first = np.arange(start, min(start + count, extents[0]))
            yield from ([first, *rest] for rest in _parts(size * len(first), extents[1:]))


def element_or_zero(x: np.ndarray, index: Sequence[np.ndarray]) -> np.ndarray:
    inside = np.array(x.size > 0)
    for i, extent in zip(index, x.shape, strict=True):
        inside = inside & (i >= 0) & (i < extent)
    held = tuple(np.where(inside, i, 0) for i in index) if not inside.all() else tuple(index)
    return np.where(inside, x[held] if x.size else 0, 0).astype(x.dtype)


def _cast(x: np.ndarray, step: Step) -> np.ndarray:
    """A float that an integer cannot hold gives the nearest limit, and NaN the largest."""
    if not (x.dtype.kind == "f" and step.dtype.is_integer):
        return x
    least, most = step.dtype.limits
    fits = widened(x) < float(most + 1)
    return np.where(fits, np.where(fits, np.maximum(widened(x), least), 0).astype(step.dtype), most)


def _value(step: Step, given: Sequence[np.ndarray], tensors: Sequence[np.ndarray], index: Sequence[np.ndarray]) -> Any:
    match step.kind:
        case "axis":
            return index[step.value]
        case "size":
            return step.value
        case "number":
            return np.frombuffer(step.value, step.dtype)[0]
        case "read":
            return element_or_zero(tensors[step.value], given)
        case "Cast":
            return _cast(given[0], step)
    return FUNCTIONS[step.kind](*map(widened, given))


def _stage(stage: Stage, tensors: Sequence[np.ndarray]) -> np.ndarray:
    """Each step is rounded to its type, so that an index that follows from floats is the kernel's."""
    last_reader = {argument: number for number, step in enumerate(stage.steps) for argument in step.arguments}

    def terms(*index: np.ndarray) -> np.ndarray:
        values: dict[int, np.ndarray] = {}
        for number, step in enumerate(stage.steps):
            value = _value(step, [values[i] for i in step.arguments], tensors, index)
            values = {i: kept for i, kept in values.items() if last_reader[i] > number}
            values[number] = np.asarray(value).astype(step.dtype, copy=False)
        return values[len(stage.steps) - 1]

    return combined(stage.combiner, stage.shape, stage.extents, stage.dtype, terms)


def evaluated(stages: Sequence[Stage], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The inputs, and then each stage's result."""
    tensors = list(inputs)
    for stage in stages:
        tensors.append(_stage(stage, tensors))
    return tensors
