"""Graphs whose results change if NaN is forgotten, or if arithmetic is simplified as on real numbers."""

import itertools

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, HardSigmoid, HardSwish, Mul, Sub
from opkiln.codegen.ops.functions import Abs, LeakyRelu, Neg, Sign
from opkiln.codegen.ops.logic import Compare, Div, Maximum, Minimum, Mod, Not, Or, PRelu, Where
from opkiln.codegen.ops.movement import Concat
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.windows import Sliding

RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _graph_of(**feeds):
    return Graph([Tensor(name, x.shape, x.dtype.name) for name, x in feeds.items()]), feeds


def _pairs(values):
    a, b = np.array(list(itertools.product(values, repeat=2)), values.dtype).T.copy()
    return _graph_of(a=a, b=b)


def nan_in_every_place():
    """Row i has its NaN in column i, and the last row has none."""
    rng = np.random.default_rng(0)
    rows, image = rng.normal(size=(44, 43)).astype(np.float32), rng.normal(size=(1, 5, 7, 37)).astype(np.float32)
    np.fill_diagonal(rows, np.nan)
    np.fill_diagonal(image.reshape(35, 37), np.nan)
    graph, feeds = _graph_of(rows=rows, columns=rows.T.copy(), doubles=rows.astype(np.float64), image=image)
    *matrices, pixels = graph.inputs
    for end, (x, axis) in itertools.product(("max", "min"), zip(matrices, (1, 0, 1), strict=True)):
        graph.outputs[f"{end} of {x.name}"] = graph.add(Reduce(end, (axis,)), x)
    graph.outputs["pool"] = graph.add(Pool("max", (3, 3), Sliding((2, 2), pads=((1, 1), (1, 1)))), pixels)
    return graph, feeds


def float_identities():
    graph, feeds = _pairs(np.float32([np.nan, -np.inf, -1, 0, 2, 2**30, np.inf]))
    (a, b), add = graph.inputs, graph.add
    total = add(Add(), a, b)
    graph.outputs = {
        "a - a": add(Sub(), a, a),
        "a / a": add(Div(), a, a),
        "t - t": add(Sub(), total, total),
        "(b + a) - b": add(Sub(), add(Add(), b, a), b),
        "(a * b) / b": add(Div(), add(Mul(), a, b), b),
        "a + -a": add(Add(), a, add(Neg(), a)),
        "trichotomy": add(Or(), add(Compare("lt"), a, b), add(Compare("ge"), a, b)),
        "nested": add(Where(), add(Compare("le"), a, b), a, add(Where(), add(Not(), add(Compare("gt"), a, b)), b, a)),
        **{f"a {relation} a": add(Compare(relation), a, a) for relation in RELATIONS},
        **{repr(op): add(op, a) for op in (LeakyRelu(0), HardSigmoid(0, 0.5), HardSwish(0, 0.5))},
        **{repr(op): add(op, a, b) for op in (Maximum(), Minimum())},
    }
    return graph, feeds


def overflows(dtype):
    limits = np.iinfo(dtype)
    small = [-7, -1, limits.min] if limits.min else [5]
    graph, feeds = _pairs(np.array([*small, 1, 3, 2 ** (limits.bits // 2) - 1, limits.max], dtype))
    (a, b), add = graph.inputs, graph.add
    graph.outputs = {
        "a + b > a": add(Compare("gt"), add(Add(), a, b), a),
        "a - b < a": add(Compare("lt"), add(Sub(), a, b), a),
        "a * b / b": add(Div(), add(Mul(), b, a), b),
        "b * a % a": add(Mod(), add(Mul(), a, b), a),
        "sign(a * a)": add(Sign(), add(Mul(), a, a)),
        "max(b + a, b)": add(Maximum(), add(Add(), b, a), b),
        "relu(prelu)": add(Clamp(0), add(PRelu(), a, b)),
        "float(b - a)": add(Cast("float64"), add(Sub(), b, a)),
    }
    if limits.min:
        graph.outputs |= {f"sign({op.label})": add(Sign(), add(op, b)) for op in (Abs(), Neg())}
        graph.outputs["sign(sum)"] = add(Sign(), add(Reduce("sum", (0,)), add(Concat(0), a, b)))
    return graph, feeds


CASES = {
    "nan_in_every_place": nan_in_every_place(),
    "float_identities": float_identities(),
    **{f"{dtype}_overflows": overflows(dtype) for dtype in ("int32", "int64", "uint32")},
}


def wrong_outputs(outputs, graph, feeds):
    expected = graph.reference(feeds)
    return [name for name in expected if not np.array_equal(outputs[name], expected[name], equal_nan=True)]
