"""Dense 3x3 float convolutions by Winograd: 16 products for 4 outputs, or 36 for 16, in place of 9 for each."""

from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.base import Op, Type
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.winograd import basis, tile_starts

_MOST_GROWTH = 2.1  # of all the model's weights together
_TRANSFORM_COST = 8  # multiply-adds that take as long as transforming one point of one channel, in or out
_WEIGHT_COST = 10  # and as long as fetching one weight from beyond the second cache


@dataclass(frozen=True)
class ToTiles(Op):
    """A padded image to [batch, tiles down, tiles across, points * channels]."""

    size: int
    image: Pair  # of the convolution's output

    def infer(self, x: Tensor) -> Type:
        tiles = (len(tile_starts(extent, self.size)) for extent in self.image)
        return Type((x.shape[0], *tiles, (self.size + 2) ** 2 * x.shape[3]), "float32")

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        rows, columns = (np.add.outer(tile_starts(n, self.size), np.arange(self.size + 2)) for n in self.image)
        matrix, patches = basis(self.size).inputs, x[:, rows][:, :, :, columns]
        return np.einsum("ia,nyaxbc,jb->nyxijc", matrix, patches, matrix, optimize=True).reshape(node.output.shape)


@dataclass(frozen=True)
class FromTiles(Op):
    size: int
    image: Pair

    def infer(self, x: Tensor) -> Type:
        return Type((x.shape[0], *self.image, x.shape[3] // (self.size + 2) ** 2), "float32")

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        matrix, points = basis(self.size).outputs, x.reshape(*x.shape[:3], self.size + 2, self.size + 2, -1)
        patches = np.einsum("ai,nyxijc,bj->nyaxbc", matrix, points, matrix, optimize=True)
        rows, columns = (np.add.outer(tile_starts(n, self.size), np.arange(self.size)) for n in self.image)
        y = np.empty(node.output.shape)
        y[:, rows[:, :, None, None], columns] = patches
        return y


def _cost(node: Node, size: int) -> float:
    """In multiply-adds. Size 0 is the direct method."""
    (images, *image, outputs), channels = node.output.shape, node.inputs[1].shape[3]
    if size == 0:
        return 9 * channels * outputs * (images * image[0] * image[1] + _WEIGHT_COST)
    if min(image) < size:
        return np.inf
    tiles = images * len(tile_starts(image[0], size)) * len(tile_starts(image[1], size))
    per_point = channels * outputs * (tiles + _WEIGHT_COST) + _TRANSFORM_COST * tiles * (channels + outputs)
    return (size + 2) ** 2 * per_point


def _is_candidate(node: Node) -> bool:
    if not (isinstance(node.op, Conv) and node.op == Conv(Sliding()) and node.output.dtype == "float32"):
        return False
    return node.inputs[1].shape[1:3] == (3, 3) and node.inputs[1].data is not None


def _tile_sizes(graph: Graph) -> dict[Tensor, int]:
    """For each convolution's output. Larger tiles need more weights, so they go to the layers that gain most a byte."""
    spare = (_MOST_GROWTH - 1) * sum(t.nbytes for t in {t for n in graph.nodes for t in n.inputs if t.data is not None})
    sizes = dict.fromkeys(filter(_is_candidate, graph.nodes), 0)
    for size in (2, 4):
        gains = {node: _cost(node, old) - _cost(node, size) for node, old in sizes.items()}
        for node in sorted(sizes, key=lambda node: -gains[node] / node.inputs[1].size):
            growth = node.inputs[1].nbytes * ((size + 2) ** 2 - ((sizes[node] + 2) ** 2 if sizes[node] else 9)) / 9
            if gains[node] > 0 and growth <= spare:
                sizes[node], spare = size, spare - growth
    return {node.output: size for node, size in sizes.items()}


def use_where_it_pays(graph: Graph) -> Graph:
    sizes = _tile_sizes(graph)

    def rewrite(new: Rewrite, node: Node) -> Tensor | None:
        if not (size := sizes.get(node.output)):
            return None
        (x, w), image, matrix = node.inputs, (node.output.shape[1], node.output.shape[2]), basis(size).weights
        transformed = np.einsum("ia,oabc,jb->ijoc", matrix, np.asarray(w.data), matrix, optimize=True)
        weights = constant(transformed.reshape(-1, 1, 1, w.shape[3]), "float32", w.name)
        products = new.add(Conv(groups=(size + 2) ** 2), new.add(ToTiles(size, image), x), weights)
        return new.add(FromTiles(size, image), products, like=node.output)

    return graph.rewritten(rewrite)
