"""Rewrites assume nothing about the data: each of these results is what plain float32 arithmetic gives."""

import numpy as np
from support.compiled import run_compiled
from support.random_graphs import Sketch

from opkiln.codegen.graph import constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.functions import Floor, Sqrt
from opkiln.codegen.ops.logic import Compare, Div
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool
from opkiln.codegen.ops.products import Conv, MatMul

WHOLE = np.arange(1.0, 201).reshape(-1, 1)


class Cases(Sketch):
    """Many small graphs in one build."""

    def __init__(self):
        super().__init__()
        self.wanted = []

    def given(self, values):
        x = self.input(*np.shape(values))
        self.values[x] = np.asarray(values, np.float32)
        return x

    def chain(self, values, *steps):
        """Each step is an operator, followed by the values of its other operands."""
        x = self.given(values)
        for op, *others in steps:
            x = self.add(op, x, *(constant(other, "float32") for other in others))
        return x

    def expect(self, y, values, rtol=0):
        self.wanted.append((y, values, rtol))

    def check(self):
        results = run_compiled(*self.finish(*(y for y, _, _ in self.wanted)))
        for number, (found, (_, values, rtol)) in enumerate(zip(results.values(), self.wanted, strict=True)):
            np.testing.assert_allclose(found, np.broadcast_to(values, found.shape), rtol, err_msg=f"case {number}")


def test_folded_constants_keep_their_range_and_their_digits():
    s, near = Cases(), np.float32(50 + WHOLE * 1e-5)
    s.expect(s.chain(near, (Sub(), 50), (MatMul(), [[0.3]])), (near - 50) * 0.3, 1e-6)
    s.expect(s.chain([[1e30, 1]], (MatMul(), [[5e-31, 0], [0, 1]])), [0.5, 1], 1e-6)
    s.expect(s.chain([[1e-30]], (MatMul(), [[1e36]]), (Mul(), 1e4)), 1e10, 1e-6)
    s.expect(s.chain([[1e-30]], (Mul(), 1e4), (MatMul(), [[1e36]])), 1e10, 1e-6)
    s.expect(s.chain([[1e30]], (MatMul(), [[1e-30]]), (Mul(), 1e-14)), 1e-14, 1e-6)
    s.expect(s.chain([[1e30]], (Mul(), 1e-14), (MatMul(), [[1e-30]])), 1e-14, 1e-6)
    s.expect(s.chain([1e20], (Mul(), 2.0**80), (Mul(), 2.0**-80)), np.inf)
    s.expect(s.chain([[2.3]], (MatMul(), [[1]]), (Add(), 1.5 * 2**23), (Sub(), 1.5 * 2**23)), 2)
    s.expect(s.add(Div(), s.given([1]), s.chain([-0.0], (Add(), 0))), np.inf)
    s.check()


def test_whole_numbers_stay_whole():
    s = Cases()
    s.expect(s.chain(41 * WHOLE, (Div(), 41)), WHOLE)
    s.expect(s.chain(41 * WHOLE, (MatMul(), [[1]]), (Div(), 41), (Floor(),)), WHOLE)
    s.expect(s.chain(41 * WHOLE, (Div(), 41), (MatMul(), [[1]]), (Cast("int32"),)), WHOLE)
    pooled = s.chain([[[[41]]]], (Conv(), [[[[1]]]]), (Div(), 41), (Pool("max", (1, 1)),), (Compare("eq"), 1))
    s.expect(pooled, True)
    for count in (41, 47, 64):
        s.expect(s.chain(np.ones((2, count)), (Mean((1,)),)), 1)
        s.expect(s.chain(np.ones((1, 2, count, 3)), (AveragePool((1, count)),)), 1)
    s.check()


def test_spelled_out_operators_keep_their_digits():
    s, near = Cases(), np.float32(5000 + WHOLE / 100)
    x = s.given(near)

    def gated(x, shift, high):
        return s.add(Mul(), x, s.add(Clamp(0, high), s.add(Add(), x, constant(shift, "float32"))))

    s.expect(gated(x, -5000, 3), near * (near - 5000), 1e-6)
    s.expect(s.add(Floor(), gated(s.given(WHOLE), 3, 41)), WHOLE * np.minimum(WHOLE + 3, 41))
    x = s.given(WHOLE * [-1, 1])
    deviation = s.add(Sub(), x, s.add(Mean((1,)), x))
    spread = s.add(Sqrt(), s.add(Mean((1,)), s.add(Mul(), deviation, deviation)))
    s.expect(s.add(Cast("int32"), s.add(Div(), deviation, spread)), [-1, 1])
    s.check()


def test_an_infinite_weight_meets_explicit_padding():
    s, weights = Cases(), np.ones((2, 1, 3, 1))
    weights[0, 0, 0] = np.inf
    y = s.chain(np.ones((1, 1, 1, 2)), (Pad(((0, 0), (0, 0), (1, 1), (0, 0))),), (Conv(groups=2), weights))
    s.expect(y, [np.nan, 1])
    s.check()
