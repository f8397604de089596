"""Dense 3x3 convolutions by Winograd's method: 16 products for 4 outputs, or 36 for 16, in place of 9 for each.

On int16 it is exact. The transforms are whole numbers, and the result is a known multiple of the true sum.
In floats every pixel of a tile takes rounding errors from the whole tile, so tiles with an outlier are summed directly.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.rationing import Form
from opkiln.codegen.ops.base import Elementwise, Op, Type
from opkiln.codegen.ops.products import LARGEST_CENTERED, Conv
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.cpu.winograd import LARGEST_ENERGY_RATIO, filter_taps, tile_starts, watched_points
from opkiln.schedules.cpu.winograd_bases import basis
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div, least, typical

_TYPES = ("float32", "int16")
_TRANSFORM_COST = 8  # multiply-adds that take as long as transforming one point of one channel, in or out


def _indices(image: Pair, size: int, reach: int) -> list[np.ndarray]:
    return [np.add.outer(tile_starts(extent, size), np.arange(reach)) for extent in image]


def along(axis: int, matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The matrix times that axis. Like the kernels it leaves out zero factors, which would spread a NaN."""
    rows = [np.tensordot(row[row != 0], x.compress(row != 0, axis), (0, axis)) for row in matrix]
    return np.stack(rows, axis)


class ToTiles(Op):
    """A padded image to [batch, tiles down, tiles across, points * channels]."""

    size: int
    image: Pair  # of the convolution's output

    def infer(self, x: Tensor) -> Type:
        tiles = (ceil_div(extent, self.size) for extent in self.image)
        return Type((x.shape[0], *tiles, (self.size + 2) ** 2 * x.shape[3]), x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        rows, columns = _indices(self.image, self.size, self.size + 2)
        matrix, patches = basis(self.size, x.dtype.name).inputs, x[:, rows][:, :, :, columns]
        return along(4, matrix, along(2, matrix, patches)).swapaxes(2, 3).reshape(node.output.shape)


class FromTiles(Op):
    """(products), in which integers wrap around, or (products, padded image, transformed weights) for floats."""

    size: int
    image: Pair

    def infer(self, x: Tensor, *sources: Tensor) -> Type:
        return Type((x.shape[0], *self.image, x.shape[3] // (self.size + 2) ** 2), x.dtype)

    def reference(self, node: Node, x: np.ndarray, *sources: np.ndarray) -> np.ndarray:
        rows, columns = _indices(self.image, self.size, self.size)
        y = np.empty(node.output.shape, np.float64 if x.dtype.kind == "f" else np.int64)
        patches = self._patches(x)
        if sources and (spoiled := self.spoiled(x)).any():
            direct = self._summed_directly(*sources)[:, rows][:, :, :, columns]
            patches = np.where(spoiled[:, :, None, :, None, None], direct, patches)
        y[:, rows[::-1, :, None, None], columns] = patches[:, ::-1]  # a row in two tiles is the upper one's
        return y

    def _by_point(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:3], self.size + 2, self.size + 2, -1)

    def _patches(self, x: np.ndarray) -> np.ndarray:
        matrix = basis(self.size, x.dtype.name).outputs
        return along(4, matrix, along(3, matrix, self._by_point(x))).swapaxes(2, 3)

    def spoiled(self, x: np.ndarray) -> np.ndarray:
        """For each tile of the products, whether it is summed directly."""
        points = self._by_point(x).astype(np.float64)
        watched = watched_points(self.size).items()
        energy = sum(np.square(gain * points[:, :, :, i, j]) for gain, each in watched for i, j in each)
        smallest = np.abs(self._patches(x)).min((2, 4))
        return ~np.isfinite(x).all(3) | ((LARGEST_ENERGY_RATIO * np.square(smallest) - energy).sum(3) < 0)

    def _summed_directly(self, image: np.ndarray, transformed: np.ndarray) -> np.ndarray:
        points = transformed.astype(np.float64).reshape(self.size + 2, self.size + 2, -1, image.shape[3])
        for axis in (0, 1):
            taps = [
                (points.take(first, axis) + sign * points.take(second, axis)) * factor
                for first, second, sign, factor in filter_taps(self.size)
            ]
            points = np.stack(taps, axis)
        return Conv().multiply(image.astype(np.float64), points.transpose(2, 0, 1, 3))


class DivideExactly(Elementwise, key="DivideExactly(divisor)"):
    """An int32 that is a multiple of `divisor`, and may have wrapped around.

    An odd factor has an inverse modulo 2^32, so only the factors of two cost the quotient any of its range.
    """

    divisor: int

    @property
    def twos(self) -> int:
        return self.divisor & -self.divisor

    @property
    def inverse(self) -> np.int32:
        return np.uint32(pow(self.divisor // self.twos, -1, 2**32)).view(np.int32)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x * self.inverse // self.twos

    def expression(self, x: Expr) -> Expr:
        wrapped = tirx.reinterpret("uint32", x) * tirx.const(int(self.inverse.view(np.uint32)), "uint32")
        return tirx.reinterpret("int32", wrapped) >> self.twos.bit_length() - 1


def _transformed(node: Node, size: int) -> np.ndarray:
    matrix = basis(size, node.inputs[0].dtype).weights
    return np.einsum("ia,oabc,jb->ijoc", matrix, np.asarray(node.inputs[1].data), matrix, optimize=True)


def _is_exact(node: Node, size: int) -> bool:
    """Whether integer weights stay within 16 bits, and every possible sum within what `DivideExactly` recovers."""
    largest_sum = LARGEST_CENTERED * np.abs(np.asarray(node.inputs[1].data, np.int64)).sum((1, 2, 3)).max()
    twos = DivideExactly(basis(size, "int16").gain ** 2).twos
    return bool(largest_sum * twos < 2**31 and np.abs(_transformed(node, size)).max() < 2**15)


def keeps_its_digits(node: Node) -> bool:
    """Whether float weights are finite, and not so small that the transform's denominators make them subnormal."""
    largest = np.abs(np.asarray(node.inputs[1].data)).max()
    return bool(2.0**-64 < largest < 2.0**64)


def _rewrite(size: int, graph: Rewrite, node: Node) -> Tensor:
    (x, w), image = node.inputs, (node.output.shape[1], node.output.shape[2])
    weights = constant(_transformed(node, size).reshape(-1, 1, 1, w.shape[3]), x.dtype, w.name)
    products = graph.add(Conv(groups=(size + 2) ** 2), graph.add(ToTiles(size, image), x), weights)
    if x.dtype.is_float:
        return graph.add(FromTiles(size, image), products, x, weights, like=node.output)
    total = graph.add(FromTiles(size, image), products, like=node.output)
    return graph.add(DivideExactly(basis(size, x.dtype).gain ** 2), total)


def tile_forms(node: Node) -> Iterator[Form]:
    """For a bare product with constant weights."""
    x, w = node.inputs
    if node.op != Conv(Sliding()) or w.shape[1:3] != (3, 3) or x.dtype not in _TYPES or w.shape[3] < 8:
        return
    (images, *image, outputs), channels = node.output.shape, w.shape[3]
    for size in (size for size in (2, 4) if size <= min(map(least, image))):
        points = typical(images * ceil_div(image[0], size) * ceil_div(image[1], size)) * (size + 2) ** 2
        steps = points * (channels * outputs + _TRANSFORM_COST * (channels + outputs))
        stored = x.dtype.bytes * w.size // 9 * (size + 2) ** 2
        is_safe = partial(keeps_its_digits, node) if x.dtype.is_float else partial(_is_exact, node, size)
        yield Form(steps, stored, stored, partial(_rewrite, size), is_safe)
