"""Faster forms of a product need more weights, so they go to the layers that gain most for each byte."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from opkiln.codegen.graph import Graph, Node, Rule, Tensor
from opkiln.codegen.ops.products import Product
from opkiln.schedules.cpu.product import is_bound_by_weights
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.sizes import typical

# A library may hold this many times the model's weights, and a little more.
_MOST_GROWTH, _SPARE_BYTES = 2.1, 128 << 10
_MOST_ENCODED_GROWTH, _ENCODED_SPARE_BYTES = 1.1, 512 << 10  # where the model has kept its weights narrow
_BYTE_COST = 2.5  # multiply-adds that take as long as fetching one byte of weights from beyond the second cache


@dataclass(frozen=True)
class Form:
    """One way to compute a bare product with constant weights."""

    steps: float  # its time in multiply-adds, once the weights are there
    read_bytes: int  # of weights, in each call
    stored_bytes: int
    rewrite: Rule
    is_safe: Callable[[], bool] = lambda: True  # asked last, since it reads the weights

    @property
    def cost(self) -> float:
        return self.steps + _BYTE_COST * self.read_bytes


Offer = Callable[[Node], Iterable[Form]]


def _direct(node: Node) -> Form:
    assert isinstance(node.op, Product)
    x, w = node.inputs
    is_narrow = is_bound_by_weights(math.prod(node.output.shape[:-1]), w.size)
    size = w.nbytes if is_narrow else x.dtype.bytes * w.size
    size = w.data.stored_bytes if isinstance(w.data, EncodedArray) else size
    return Form(typical(node.op.multiply_adds(node)), size, size, lambda graph, node: None)


def _allowed_bytes(weights: Sequence[Tensor]) -> float:
    encoded = {w: cast(EncodedArray, w.data).stored_bytes for w in weights if isinstance(w.data, EncodedArray)}
    shares = (_MOST_ENCODED_GROWTH * encoded[w] if w in encoded else _MOST_GROWTH * w.nbytes for w in weights)
    return sum(shares) + (_ENCODED_SPARE_BYTES if encoded else _SPARE_BYTES)


def _ladder(node: Node, offers: Sequence[Offer]) -> list[Form]:
    """The direct form, and then ever larger and faster ones."""
    ladder = [_direct(node)]
    for form in sorted((form for offer in offers for form in offer(node)), key=lambda f: (f.stored_bytes, f.cost)):
        if form.cost < ladder[-1].cost and form.stored_bytes > ladder[-1].stored_bytes:
            ladder.append(form)
    return ladder


def use_faster_forms(graph: Graph, offers: Sequence[Offer]) -> Graph:
    products = [node for node in graph.nodes if isinstance(node.op, Product) and node.inputs[1].data is not None]
    ladders = {node.output: _ladder(node, offers) for node in products}
    chosen = {y: ladder[0] for y, ladder in ladders.items()}
    spare = _allowed_bytes([node.inputs[1] for node in products]) - sum(form.stored_bytes for form in chosen.values())
    steps_up = [
        ((before.cost - form.cost) / (form.stored_bytes - before.stored_bytes), y, form)
        for y, ladder in ladders.items()
        for before, form in pairwise(ladder)
    ]
    for _, y, form in sorted(steps_up, key=lambda step: -step[0]):
        if 0 < (growth := form.stored_bytes - chosen[y].stored_bytes) <= spare and form.is_safe():
            chosen[y], spare = form, spare - growth
    return graph.rewritten(lambda new, node: chosen[node.output].rewrite(new, node) if node.output in chosen else None)
