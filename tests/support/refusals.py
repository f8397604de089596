"""Models with run-time indices and divisors, feeds that they take, and single values that make those errors."""

import numpy as np
from support.onnx_models import model_of, weights
from support.tflite_files import TfliteFile

from opkiln.codegen.status import Status

INDEX, ZERO = Status.BAD_INDEX, Status.DIVISION_BY_ZERO
_INT32, _INT64 = np.iinfo("int32"), np.iinfo("int64")


def onnx_case():
    """`early` is an output that could be written before any check, and `sum` is one that a check reads."""
    model = model_of("""(float[3, 5] x, int64[70] rows, int32 one, int64[3, 2] picks, int64[4, 2] points,
                         int32[9] a, int32[9] b, uint8[9] c)
        => (float[3, 5] early, float[70, 5] gathered, float[3] column, float[3, 2] picked, float[4] found,
            int32[9] sum, int32[9] quotient, uint8[9] rest) {
        early = Relu(x)  gathered = Gather(x, rows)  column = Gather<axis=1>(x, one)
        picked = GatherElements<axis=1>(x, picks)  found = GatherND(x, points)
        sum = Add(a, b)  quotient = Div(a, sum)  bytes = Cast<to=2>(a)  rest = Mod(bytes, c) }""")
    feeds = {
        "x": weights(3, 5),
        "rows": np.arange(70) % 6 - 3,
        "one": np.array(-5, np.int32),
        "picks": np.int64([[4, -5], [0, 1], [-1, 3]]),
        "points": np.int64([[2, 4], [-3, -5], [0, 0], [1, -1]]),
        "a": np.arange(1, 10, dtype=np.int32),
        "b": np.full(9, 2, np.int32),
        "c": np.arange(1, 10, dtype=np.uint8),
    }
    faults = [
        *(("rows", at, value, INDEX) for at, value in ((0, 3), (33, -4), (69, 2**32), (68, _INT64.min))),
        *(("one", 0, value, INDEX) for value in (5, -6, _INT32.max)),
        *(("picks", 0, value, INDEX) for value in (5, -6)),
        *(("points", at, value, INDEX) for at, value in ((4, 3), (5, 5), (7, -6))),
        ("b", 8, -9, ZERO),
        ("c", 3, 0, ZERO),
    ]
    return model, feeds, faults


def tflite_case():
    file = TfliteFile()
    shapes = {"rows": (4,), "batched": (3, 2), "points": (2, 2), "tokens": (3,), **dict.fromkeys("abcd", (5,))}
    x = file.input((3, 5), name="x")
    rows, batched, points, tokens, a, *divisors = (file.input(shape, "int32", name=n) for n, shape in shapes.items())
    file.add("GATHER", [x, rows], "GatherOptions", Axis=0)
    file.add("GATHER", [x, batched], "GatherOptions", Axis=1, BatchDims=1)
    file.add("GATHER_ND", [x, points])
    file.add("EMBEDDING_LOOKUP", [tokens, x], dtype="float32")
    for kind, divisor in zip(("DIV", "FLOOR_DIV", "FLOOR_MOD"), divisors, strict=True):
        file.add(kind, [a, divisor])
    feeds = {"x": weights(3, 5), **{name: np.full(shape, 2, np.int32) for name, shape in shapes.items()}}
    feeds["batched"][0] = 0, 4
    faults = [
        *((name, 0, value, INDEX) for name in ("rows", "points", "tokens") for value in (-1, 3)),
        ("batched", 0, 5, INDEX),  # these three would still lie inside x
        ("batched", 2, -1, INDEX),
        ("points", 1, 5, INDEX),
        *((name, 4, 0, ZERO) for name in "bcd"),
    ]
    return file, feeds, faults


def with_value(feeds, name, at, value):
    changed = feeds[name].copy()
    changed.flat[at] = value
    return feeds | {name: changed}
