"""ONNX models with loops and branches."""

import numpy as np
import pytest
from support.onnx_models import model_of, weights

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest


def imported(model, data_limit=None, **dims):
    return read_model(model, SizeRequest(dims=dims, data_limit=data_limit), pytest.fail)


DOUBLING = """(float[3] x, int64 count, bool start) => (last {stack}) {{
    last {stack} = Loop({count}, start, x) <body = b (int64 i, bool go, float[3] h) =>
        (bool on, float[3] next {row}) {{
        next = Add(h, h)  top = ReduceMax<keepdims=0>(next)  on = Less(top, high)  seen = Neg(h) }}> }}"""


def doubling(count, stacks):
    text = DOUBLING.format(count=count, stack=", rows" * stacks, row=", float[3] seen" * stacks)
    return model_of(text, high=np.float32(100), five=5)


def doubling_feeds(top, count=9, start=True):
    return {"x": np.float32([top, 0, -1]), "count": np.array(count), "start": np.array(start)}


_NESTED = """(float[5,4] x, int64[3] picks) => (sums) {
    sums = Loop(three, yes) <body = outer (int64 i, bool go) => (bool on, float[4] total) {
        on = Identity(go)  pick = Gather(picks, i)  row = Gather(x, pick)
        total = Loop(i, , row) <body = inner (int64 j, bool go2, float[4] h) => (bool on2, float[4] next) {
            on2 = Identity(go2)  top = ReduceSum<keepdims=0>(h)  is_low = Less(top, nought)  other = Gather(x, j)
            next = If(is_low) <
                then_branch = t () => (float[4] p) { p = Sub(other, h) },
                else_branch = e () => (float[4] q) { q = Mul(row, h) }> }> }> }"""
NESTED = model_of(_NESTED, three=3, yes=True, nought=np.float32(0))

_MERGED_DECODER = """(float[1,new,64] x, float[1,past,64] cache, float[1,heard,64] sound, bool[1] use_cache_branch) =>
    (y, present, cross) {
    y, present, cross = If(use_cache_branch) <
        then_branch = t () => (float[] y1, float[] k1, float[] c1) {
            n1 = MatMul(x, w)  k1 = Concat<axis=1>(cache, n1)  t1 = Transpose<perm=[0,2,1]>(k1)
            s1 = MatMul(x, t1)  a1 = Softmax(s1)  y1 = MatMul(a1, k1)  c1 = Identity(nothing) },
        else_branch = e () => (float[] y2, float[] k2, float[] c2) {
            k2 = MatMul(x, w)  t2 = Transpose<perm=[0,2,1]>(k2)
            s2 = MatMul(x, t2)  a2 = Softmax(s2)  y2 = MatMul(a2, k2)  c2 = Relu(sound) }> }"""
MERGED_DECODER = model_of(_MERGED_DECODER, w=weights(64, 64) / 8, nothing=np.zeros((0, 1, 64), np.float32))
