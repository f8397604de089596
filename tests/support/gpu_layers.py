"""Single layers whose sizes lie below, on and past the tiles of the CUDA families."""

import numpy as np
from support.narrow_weights import narrow_weights
from support.random_graphs import Sketch

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, HardSwish
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.logic import Compare, Where
from opkiln.codegen.ops.movement import Slice, Transpose
from opkiln.codegen.ops.normalization import Normalize, Softmax
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool, Reduce
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.windows import Sliding


def _residual(s):
    x = s.input(1, 7, 7, 48)
    return s.compute(Add(), s.conv(x, 48), x)


def _four_bits(s, depth, columns):
    return constant(narrow_weights(s.numbers, "4 bits", columns, depth).transpose())


_LAYERS = {
    "stem": (("float32", "int8"), lambda s: s.conv(s.input(1, 13, 11, 3), 10, size=3, stride=2, pad=1)),
    "residual": (("float32", "int8"), _residual),
    "deep": (("float32", "int8", "uint8"), lambda s: s.conv(s.input(1, 3, 4, 136), 21, size=3, pad=1)),
    "grouped": (("int8",), lambda s: s.conv(s.input(2, 5, 5, 18), 24, groups=3)),
    "few_columns": (("int8",), lambda s: s.conv(s.input(1, 5, 6, 44), 6, size=2)),
    "sliced": (("float32", "int8"), lambda s: s.conv(s.add(Slice(3, 2, 16), s.conv(s.input(1, 3, 5, 4), 32)), 8)),
    "one_row": (("float32", "int8"), lambda s: s.dense(s.input(1, 530), 37)),
    "two_inputs": (("float32", "uint8"), lambda s: s.compute(MatMul(), s.input(2, 9, 22), s.input(2, 22, 12))),
    "depthwise": (("float32", "int8"), lambda s: s.conv(s.input(2, 6, 7, 12), 12, size=3, groups=12, pad=1)),
    "strided": (("float32", "uint8"), lambda s: s.conv(s.input(1, 9, 10, 6), 6, size=5, groups=6, stride=2, pad=2)),
    "max_pool": (("int8",), lambda s: s.add(Pool("max", (3, 2), Sliding((2, 1), (1, 2))), s.input(1, 7, 9, 8))),
    "wide_pool": (("float32",), lambda s: s.compute(AveragePool((2, 9), Sliding((1, 3))), s.input(1, 4, 16, 5))),
    "softmax": (("float32", "int8"), lambda s: s.add(Softmax(1), s.input(5, 1004))),
    "short_rows": (("float32",), lambda s: s.add(Reduce("min", (0, 2)), s.input(3, 70, 6))),
    "mean": (("float32", "int8"), lambda s: s.compute(Mean((1, 2)), s.input(2, 13, 11, 20))),
    "ordered_mean": (("float32",), lambda s: s.compute(Mean((1,), ordered=True), s.input(2, 70, 12))),
    "layer_norm": (
        ("float32",),
        lambda s: s.compute(Add(), s.add(Normalize((1,), 1e-5), s.input(5, 300)), s.input(300)),
    ),
    "rms_norm": (("float32",), lambda s: s.add(Normalize((2,), 1e-3, centered=False), s.input(3, 3, 18))),
    "attention": (("float32",), lambda s: s.add(Attention(), s.input(2, 19, 8), s.input(2, 37, 8), s.input(2, 37, 12))),
    "separable": (("float32",), lambda s: s.conv(s.conv(s.input(1, 5, 4, 8), 8, size=3, groups=8), 6)),
    "narrow": (("float32",), lambda s: s.add(MatMul(), s.input(2, 96), _four_bits(s, 96, 44))),
    "rounded_blocks": (("float32",), lambda s: s.add(RoundInBlocks(48), s.input(5, 96))),
    "tail": (("float32", "int8"), lambda s: s.compute(HardSwish(), s.input(4111))),
    "broadcast": (("float32", "uint8"), lambda s: s.compute(Add(), s.input(7, 5, 48), s.input(5, 1))),
    "transpose": (("int8",), lambda s: s.add(Transpose((2, 0, 1)), s.input(6, 8, 5))),
}


def layers():
    """(graph, feeds) by name."""
    made = {}
    for name, (dtypes, build) in _LAYERS.items():
        for dtype in dtypes:
            sketch = Sketch(dtype, seed=len(made))
            made[f"{name}_{dtype}"] = sketch.finish(build(sketch))
    return made | {"other_types": _other_types()}


def _other_types():
    graph = Graph([x := Tensor("x", (3, 16), "float32"), half := Tensor("half", (3, 16), "float16")])
    wide, whole = graph.add(Cast("float64"), half), graph.add(Cast("int64"), x)
    bytes_ = graph.add(Cast("int8"), whole)
    graph.outputs = {
        "less": (less := graph.add(Compare("lt"), x, graph.add(Cast("float32"), wide))),
        "wide": wide,
        "narrow": graph.add(Cast("float16"), x),
        "chosen": graph.add(Where(), less, whole, graph.add(Cast("int64"), half)),
        "wrapped": graph.add(Cast("int32"), graph.add(Add(), bytes_, bytes_)),
    }
    values = np.random.default_rng(0).uniform(-120, 120, (2, 3, 16))
    return graph, {"x": values[0].astype(np.float32), "half": values[1].astype(np.float16)}
