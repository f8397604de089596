"""Users' own operators of every kind, each with inputs and with its results by plain numpy."""

from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx, topi

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.custom.definition import Definition, ScheduleRequest
from opkiln.schedules.dtypes import DType
from opkiln.user_operator import UserOperator

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.uniform(-2, 2, shape).astype(np.float32)


class Case(NamedTuple):
    operator: Any
    inputs: list
    expected: list

    @property
    def feeds(self):
        return dict(zip(self.operator.definition.inputs, self.inputs, strict=True))

    def graph(self):
        graph = Graph([Tensor(name, x.shape, DType.of_array(x)) for name, x in self.feeds.items()], layer="custom")
        graph.outputs = {f"out{i}": y for i, y in enumerate(self.operator.definition.add_to(graph, graph.inputs, {}))}
        return graph

    def check(self, outputs):
        for (name, actual), wanted in zip(outputs.items(), self.expected, strict=True):
            label = f"{self.operator.__name__} {name}"
            assert actual.shape == np.shape(wanted), label
            if actual.dtype.kind == "f":
                np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5, err_msg=label)
            else:
                np.testing.assert_array_equal(actual, wanted, label)


CASES = {}


def case(*inputs, gives):
    def add(function):
        results = gives(*inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        CASES[function.__name__] = Case(
            operator := UserOperator(Definition(function.__name__, function)), list(inputs), results
        )
        return operator

    return add


def _snake(x, alpha):
    return x + np.sin(alpha[:, None] * x) ** 2 / alpha[:, None]


@case(floats(2, 5, 37), floats(5) + 3, gives=_snake)
def snake(x, alpha):
    return te.compute(x.shape, lambda n, c, t: x[n, c, t] + te.power(te.sin(alpha[c] * x[n, c, t]), 2.0) / alpha[c])


def _rms(x, gain):
    scale = 1 / np.sqrt(np.mean(x * x, 1) + 1e-3)
    return x * scale[:, None] * gain, scale


@case(floats(6, 70), floats(70), gives=_rms)
def rms_norm(x, gain, epsilon=1e-3):
    k = te.reduce_axis((0, x.shape[1]), "k")
    squares = te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    scale = te.compute(x.shape[:1], lambda i: te.rsqrt(squares[i] / x.shape[1] + epsilon), "scale")
    return te.compute(x.shape, lambda i, j: x[i, j] * scale[i] * gain[j], "y"), scale


@case(floats(9, 21), floats(21, 35), gives=lambda a, b: np.abs(a[:, :, None] - b).sum(1))
def distances(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(te.abs(a[i, k] - b[k, j]), k), "y")


def _dilate(x, w):
    padded = np.pad(x, 1, constant_values=-np.inf)
    return (np.lib.stride_tricks.sliding_window_view(padded, (3, 3)) + w).max((2, 3))


@case(floats(7, 19), floats(3, 3), gives=_dilate)
def dilate(x, w):
    r, s = te.reduce_axis((-1, 2), "r"), te.reduce_axis((-1, 2), "s")

    def element(i, j):
        inside = te.all(i + r >= 0, i + r < x.shape[0], j + s >= 0, j + s < x.shape[1])
        return te.max(x[i + r, j + s] + w[r + 1, s + 1], [r, s], where=inside)

    return te.compute(x.shape, element)


@case(floats(3, 20), gives=lambda x: (np.diff(x, prepend=0), x[::-1, 1::3].T, x.repeat(2, 1), np.diag(x), x[1, 2]))
def moves(x):
    return (
        te.compute(x.shape, lambda i, j: x[i, j] - te.if_then_else(j > 0, x[i, j - 1], 0.0)),
        te.compute((7, 3), lambda j, i: x[2 - i, 3 * j + 1]),
        te.compute((3, 40), lambda i, j: x[i, j // 2]),
        te.compute((3,), lambda i: x[i, i]),
        te.compute((), lambda: x[1, 2]),
    )


def _lookup(x, at):
    picked = np.where((at >= 0) & (at < 11), np.take_along_axis(x, at.clip(0, 10), 1), 0)
    return picked, picked.sum(1), picked[0, 7]


@case(floats(2, 11), np.array([[0, 10, 11, -1, 2**40, -(2**63), 2**32, *range(11)]] * 2), gives=_lookup)
def lookup(x, at):
    k = te.reduce_axis((0, at.shape[1]), "k")
    return (
        te.compute(at.shape, lambda i, j: x[i, at[i, j]]),
        te.compute(at.shape[:1], lambda i: te.sum(x[i, at[i, k]], k)),
        te.compute((), lambda: x[0, at[0, 7]]),
    )


def _integers(a, b):
    total = (a.astype(np.int32) * a).sum(1)
    return a // b, a % b, ~a ^ (b << 2) | (a >> b), (a > 0) & ~(b > 0), total, (a * b).sum(1).astype(np.int8)


@case(
    rng.integers(-128, 128, (3, 40), np.int8), rng.choice([-7, -1, 2, 3, 9], (3, 40)).astype(np.int8), gives=_integers
)
def integers(a, b):
    k, two = te.reduce_axis((0, 40), "k"), tirx.const(2, "int8")
    return (
        te.compute(a.shape, lambda *i: a[i] // b[i]),
        te.compute(a.shape, lambda *i: a[i] % b[i]),
        te.compute(a.shape, lambda *i: ~a(*i) ^ (b(*i) << two) | (a(*i) >> b(*i))),
        te.compute(a.shape, lambda *i: (a[i] > 0) & ~(b[i] > 0)),
        te.compute((3,), lambda i: te.sum(a[i, k].astype("int32") * a[i, k].astype("int32"), k)),
        te.compute((3,), lambda i: te.sum(a[i, k] * b[i, k], k)),
    )


@case(np.arange(18, dtype=np.uint8), gives=lambda x: x[1] + np.uint8(1) + x)
def equal_numbers(x):
    return te.compute(x.shape, lambda i: x[1] + tirx.const(1, "uint8") + x[i])


def _functions(x):
    y = np.log2(x * x + 1) + np.log10(x + 3) + np.exp2(x) + np.tan(x / 2) + np.trunc(x) + np.round(x) + np.tanh(x)
    return y + np.isnan(x) + np.arange(len(x)), np.exp(x).sum()


@case(floats(50), gives=_functions)
def functions(x):
    def element(i):
        v = x[i]
        y = te.log2(v * v + 1) + te.log10(v + 3) + tirx.exp2(v) + te.tan(v / 2) + te.trunc(v) + te.round(v) + te.tanh(v)
        return y + te.isnan(v).astype("float32") + i

    k = te.reduce_axis((0, x.shape[0]), "k")
    return te.compute(x.shape, element), te.compute((), lambda: te.sum(te.exp(x[k]), k))


def _with_nan(x):
    x[1, 30], x[2] = np.nan, -np.inf
    return x


@case(_with_nan(floats(3, 33)), gives=lambda x: (x.max(1), x.min(0), np.cumsum(x[0])))
def extremes(x):
    i, k = te.reduce_axis((0, 3), "i"), te.reduce_axis((0, 33), "k")
    return (
        te.compute((3,), lambda row: te.max(x[row, k], k)),
        te.compute((33,), lambda j: te.min(x[i, j], i)),
        te.compute((33,), lambda j: te.sum(x[0, k], k, where=k <= j)),
    )


@case(floats(4, 24), gives=lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True))
def from_topi(x):
    return topi.nn.softmax(x)


@case(floats(11, 13), floats(13, 21), gives=lambda a, b: np.maximum(a @ b, 0))
def tiled(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    sums = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), "sums")
    return te.compute(sums.shape, lambda i, j: te.max(sums[i, j], 0.0))


@tiled.schedule("arm64", tile=(4, 8), stage="sums")
@tiled.schedule("host", tile=(4, 8), stage="sums")
def in_registers(sch, block):
    i, j, k = sch.get_loops(block)
    sch.reorder(k, i, j)
    sch.unroll(i)
    sch.vectorize(j)
    sch.decompose_reduction(block, k)


def scheduled_product(machine, rows, columns, dtype):
    """With a tile of 3 by 8 for a machine that need be no target."""

    def product(a, b):
        k = te.reduce_axis((0, 5), "k")
        return te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k))

    definition = Definition(
        "product", product, schedules=[ScheduleRequest((machine.name,), (3, 8), None, in_registers)]
    )
    graph = Graph([Tensor("a", (rows, 5), dtype), Tensor("b", (5, columns), dtype)])
    (graph.outputs["y"],) = definition.add_to(graph, graph.inputs, {})
    return graph
