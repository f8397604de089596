"""Small layers that reach every CUDA family and each of its forms, for `opkiln gpu-check`.

Their floats are small whole numbers, so a product is exact in any order and any precision.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from opkiln.codegen.graph import Calling, Graph, Quant, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.movement import Concat
from opkiln.codegen.ops.normalization import Normalize, Softmax
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cuda.fragments import NARROW_FLOATS
from opkiln.schedules.cuda.tiled_products import TiledProduct
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import encoded_floats, encoded_levels
from opkiln.schedules.kernel import Knobs, Tunable
from opkiln.schedules.problems import Workload
from opkiln.targets.machines import Gpu

LARGEST = 3  # of the floats
_TALL = 125  # rows, with which a product gets the tiles of a large batch
_PADDED = Sliding(pads=((1, 1), (1, 1)))


class Layer:
    """A graph of floats or of bytes, with its inputs."""

    def __init__(self, name: str, kind: str, build: Callable[["Layer"], Tensor]) -> None:
        """`kind` is int8 or a precision."""
        self.dtype, precision = (DType.int8, "f32") if kind == "int8" else (DType.float32, kind)
        self.graph = Graph(calling=Calling(name, is_main=False, precision=precision))
        self.rng = np.random.default_rng(0)
        self.feeds: dict[str, np.ndarray] = {}
        self.graph.outputs["y"] = build(self)

    def values(self, *shape: int) -> np.ndarray:
        largest = LARGEST if self.dtype == "float32" else 127
        return self.rng.integers(-largest, largest, shape, endpoint=True).astype(self.dtype)

    def _quant(self, scale: float, zero_point: int) -> Quant | None:
        return None if self.dtype == "float32" else Quant.of(scale, zero_point)

    def input(self, *shape: int) -> Tensor:
        self.graph.inputs.append(x := Tensor(f"x{len(self.feeds)}", shape, self.dtype, self._quant(1, -3)))
        self.feeds[x.name] = self.values(*shape)
        return x

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        return self.graph.add(op, *inputs)

    def product(self, op: Conv | MatMul, x: Tensor, *shape: int) -> Tensor:
        """Few bytes saturate, since the weights' scale shrinks with the depth."""
        depth = np.prod(shape) / shape[op.outputs_axis]
        return self.add(op, x, constant(self.values(*shape), quant=self._quant(0.007 / depth**0.5, 0)))

    def attention(self, queries: int, keys: int) -> Tensor:
        operands = (self.input(2, count, 64) for count in (queries, keys, keys))
        scoring = Attention(((Mul(), (0, 1)), (Add(), (3, 2))))
        return self.add(scoring, *operands, constant(1 / 16, "float32"), self.input(queries, keys))


def _separable(s: Layer) -> Tensor:
    return s.product(Conv(), _depthwise(s), 24, 1, 1, 32)


def _depthwise(s: Layer) -> Tensor:
    return s.product(Conv(_PADDED, 32), s.input(1, 7, 7, 32), 32, 3, 3, 1)


def _branches(s: Layer) -> Tensor:
    x = s.input(1, 6, 6, 8)
    return s.add(Concat(3), s.product(Conv(), x, 8, 1, 1, 8), s.product(Conv(_PADDED), x, 12, 3, 3, 8))


def _with_levels(s: Layer, rows: int) -> Tensor:
    levels, scales, zero_points = (s.rng.integers(1, 16, (depth, 72), np.uint8) for depth in (128, 4, 4))
    return s.add(MatMul(), s.input(rows, 128), constant(encoded_levels(levels, scales, zero_points, (32, 1))))


def _with_halves(s: Layer) -> Tensor:
    return s.add(MatMul(), s.input(1, 100), constant(encoded_floats(s.values(100, 72).astype(np.float16))))


_PRODUCTS: dict[str, Callable[[Layer], Tensor]] = {
    "large_tiles": lambda s: s.product(Conv(), s.input(1, 2, _TALL, 208), 128, 2, 1, 208),
    "deep_convolution": lambda s: s.product(Conv(_PADDED), s.input(1, 4, 5, 96), 20, 3, 3, 96),
    "first_convolution": lambda s: s.product(Conv(Sliding((2, 2))), s.input(1, 11, 11, 3), 16, 3, 3, 3),
}
_ROUNDED: dict[str, Callable[[Layer], Tensor]] = _PRODUCTS | {
    "two_inputs": lambda s: s.add(MatMul(), s.input(2, 19, 72), s.input(2, 72, 28)),
    "attention": lambda s: s.attention(21, 70),
}
_BYTES: dict[str, Callable[[Layer], Tensor]] = _PRODUCTS | {
    "few_columns": lambda s: s.product(Conv(), s.input(1, 6, 6, 16), 4, 2, 2, 16),
    "depthwise": _depthwise,
    "separable": _separable,
}
_FLOATS: dict[str, Callable[[Layer], Tensor]] = _ROUNDED | {
    "separable": _separable,
    "branches": _branches,
    "softmax": lambda s: s.add(Softmax(1), s.input(3, 1000)),
    "spread_pool": lambda s: s.add(Mean((1, 2)), s.input(1, 96, 96, 4)),
    "normalization": lambda s: s.add(Normalize((1,), 1e-5), s.input(5, 384)),
    "attention_of_a_token": lambda s: s.attention(1, 300),
    "levels_of_a_token": lambda s: _with_levels(s, 1),
    "levels": lambda s: _with_levels(s, _TALL),
    "rounded_blocks": lambda s: s.add(RoundInBlocks(32), s.input(3, 96)),
    "halves_of_a_token": _with_halves,
}


def layers() -> list[Layer]:
    """Each is a function with a name and a precision of its own."""
    kinds = {"f32": _FLOATS, "int8": _BYTES, **dict.fromkeys(NARROW_FLOATS, _ROUNDED)}
    return [Layer(f"{name}_{kind}", kind, build) for kind, each in kinds.items() for name, build in each.items()]


def with_large_tiles(kernel: Tunable) -> Knobs | None:
    family, workload = kernel.family(), cast(Workload, kernel.workload)
    if not (isinstance(family, TiledProduct) and workload.shape[1] == _TALL):
        return None
    return family.default_knobs(replace(workload, shape=(1, 2**16, workload.shape[-1])), cast(Gpu, kernel.machine))
