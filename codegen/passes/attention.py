"""Finds attention: a product, elementwise work on its scores, a softmax, and a product with the shares."""

import math
from dataclasses import replace
from itertools import pairwise
from types import UnionType

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.arithmetic import Additive, Cast, Clamp, Mul
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Elementwise, Steps, with_extent
from opkiln.codegen.ops.functions import Neg, Tanh
from opkiln.codegen.ops.logic import Compare, Div, Extreme, Logical, Where
from opkiln.codegen.ops.movement import Broadcast, Reshape, Transpose
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes.operands import is_mild_factor
from opkiln.codegen.passes.rewriting import apply, made_by, made_only_for_this, scalar
from opkiln.codegen.passes.scaling import as_affine
from opkiln.codegen.passes.views import reshaped, transposed
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, is_open

_MOST_STEPS = 12  # between the product and the softmax, and as many again for the masks
_CHEAP = Additive | Mul | Where | Compare | Logical | Cast | Extreme | Clamp | Neg


def _is_bare_product(node: Node | None) -> bool:
    if node is None or not isinstance(node.op, MatMul) or len(node.inputs) != 2:
        return False
    return all(x.dtype == "float32" and x.data is None and x.size != 0 for x in node.inputs)


def _behind_reshapes(graph: Rewrite, x: Tensor, kind: type | UnionType) -> Node | None:
    """The node of that kind which makes these rows, and nothing else."""
    while (node := made_only_for_this(graph, x, Reshape)) and node.inputs[0].shape[-1:] == x.shape[-1:]:
        x = node.inputs[0]
    return made_only_for_this(graph, x, kind)


def _softmax_before(graph: Rewrite, shares: Tensor) -> tuple[Node | None, bool, Tensor | None]:
    """Also whether some of its rows become zeros, and which: those that are NaN, unless a tensor flags them."""
    node = _behind_reshapes(graph, shares, Softmax | Where)
    if node is None or isinstance(node.op, Softmax):
        return node, False, None
    condition, zero, shares = node.inputs
    softmax = made_by(graph, shares, Softmax) if scalar(zero) == 0 and shares.shape == node.output.shape else None
    test = made_only_for_this(graph, condition, Compare)
    if test and test.op == Compare("ne") and test.inputs == (shares, shares):
        return softmax if graph.reader_count(shares) == 2 else None, True, None
    return softmax if condition.shape[-1:] in ((), (1,)) and not graph.is_shared(shares) else None, True, condition


def _monotone_inputs(node: Node) -> tuple[Tensor, ...]:
    match node.op:
        case Additive() | Mul() | Extreme() | Clamp() | Neg() | Tanh():
            return node.inputs
        case Where():
            return node.inputs[1:]
        case Div():
            return node.inputs[:1]
        case Cast(dtype) if dtype in (DType.float16, DType.float32):
            return node.inputs
    return ()


def _scoring(graph: Rewrite, scores: Tensor, room: int = _MOST_STEPS) -> list[tuple[Node, Tensor]] | None:
    """The nodes from a product up to the scores, each with its input that the one before it has made."""
    node = _behind_reshapes(graph, scores, MatMul | Elementwise) if room else None
    if node is None or node.output.quant:
        return None
    if isinstance(node.op, MatMul):
        return [(node, node.inputs[0])] if _is_bare_product(node) else None
    for x in _monotone_inputs(node):
        is_whole = x.shape == node.output.shape and node.inputs.count(x) == 1
        if is_whole and (before := _scoring(graph, x, room - 1)):
            return [*before, (node, x)]
    return None


def _pairs_up(x: Tensor) -> bool:
    """Whether it has an element for each query and key."""
    return x.rank >= 2 and 1 not in x.shape[-2:]


def _mask_nodes(graph: Rewrite, mask: Tensor, room: int = _MOST_STEPS) -> list[Node] | None:
    """In order, cheap nodes that make it of tensors which follow only the queries or only the keys."""
    if not _pairs_up(mask):
        return []
    node = made_by(graph, mask, _CHEAP | Broadcast | Reshape) if room else None
    if node is None or any(x.quant or x.dtype == DType.bfloat16 for x in (*node.inputs, mask)):
        return None
    if isinstance(node.op, Reshape) and (1,) * (mask.rank - node.inputs[0].rank) + node.inputs[0].shape != mask.shape:
        return None
    nodes: list[Node] = []
    for x in node.inputs:
        if (before := _mask_nodes(graph, x, room - 1 - len(nodes))) is None:
            return None
        nodes += [each for each in before if each not in nodes]
    return [*nodes, node] if len(nodes) < room else None


def _formula(graph: Rewrite, chain: list[tuple[Node, Tensor]], last: Tensor | None) -> tuple[Steps, list[Tensor]]:
    """With its sides, which end with `last`."""
    same: dict[Tensor, Tensor] = {}  # views, which the broadcasting of an elementwise step replaces
    nodes: list[Node] = []
    for (before, _), (node, scores) in pairwise(chain):
        for mask in (x for x in node.inputs if x is not scores):
            nodes += [each for each in _mask_nodes(graph, mask) or [] if each not in nodes]
        if isinstance(node.op, Div) and (affine := as_affine(node)):  # the softmax rounds more than a reciprocal does
            node = replace(node, op=Mul(), inputs=(scores, constant(affine.scale, "float32")))
        nodes.append(replace(node, inputs=tuple(before.output if x is scores else x for x in node.inputs)))
    for node in nodes:
        if not isinstance(node.op, Elementwise):
            same[node.output] = same.get(node.inputs[0], node.inputs[0])
    steps = [(n.op, [same.get(x, x) for x in n.inputs], n.output) for n in nodes if isinstance(n.op, Elementwise)]
    product, results = chain[0][0].output, [y for *_, y in steps]
    sides = list(dict.fromkeys(x for _, inputs, _ in steps for x in inputs if x not in (product, *results)))
    sides.sort(key=lambda x: x is last)
    values = [product, *sides, *results]
    return tuple((op, tuple(map(values.index, inputs))) for op, inputs, _ in steps), sides


def _unrepeated(graph: Rewrite, x: Tensor) -> tuple[Tensor, int]:
    """Without the copies that grouped heads make of each head, and their number."""
    reshape = made_by(graph, x, Reshape)
    repeat = made_by(graph, reshape.inputs[0], Broadcast) if reshape else made_by(graph, x, Broadcast)
    if repeat and not reshape and repeat.inputs[0].shape == with_extent(x.shape, x.rank - 3, 1):
        return (x, 1) if is_open(x.shape[-3]) else (repeat.inputs[0], x.shape[-3])
    if not (repeat and reshape) or repeat.output.rank != x.rank + 1 or x.rank < 3:
        return x, 1
    (source,), (*outer, groups, copies, rows, columns) = repeat.inputs, repeat.output.shape
    if is_open(groups, copies) or source.shape != (*outer, groups, 1, rows, columns):
        return x, 1
    if x.shape != (*outer, groups * copies, rows, columns):
        return x, 1
    return reshaped(graph, source, (*outer, groups, rows, columns)), copies


def _without_factor(graph: Rewrite, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """Keys as they are stored, and the factor that the queries can take in their place."""
    if turn := made_only_for_this(graph, k, Transpose):
        source, factor = _without_factor(graph, turn.inputs[0])
        assert isinstance(turn.op, Transpose)
        return (transposed(graph, source, turn.op.perm), factor) if factor else (k, None)
    if scaling := made_only_for_this(graph, k, Mul):
        for source, factor in (scaling.inputs, scaling.inputs[::-1]):
            if source.shape == k.shape and is_mild_factor(factor):
                return source, reshaped(graph, factor, ())
    return k, None


def _turned(graph: Rewrite, x: Tensor) -> Tensor:
    """With its last two axes swapped. Some exporters merge the others for their own swap, and part them again."""
    merged = parting.inputs[0] if (parting := made_by(graph, x, Reshape)) else x
    source = merged if merged.shape[-2:] == x.shape[-2:] else x
    turned = transposed(graph, source, (*range(source.rank - 2), source.rank - 1, source.rank - 2))
    return reshaped(graph, turned, (*x.shape[:-2], *turned.shape[-2:]))


def _batch_of(graph: Rewrite, chain: list[tuple[Node, Tensor]]) -> Shape | None:
    """The leading axes to work in. Some models merge batch and heads for the products, and part them for the mask."""
    product = chain[0][0]
    masked = {n.output.shape for n, scores in chain[1:] if any(x.size != 1 for x in n.inputs if x is not scores)}
    if not masked and (merging := made_by(graph, product.inputs[0], Reshape)):
        parted = merging.inputs[0].shape
        if len(parted) > product.output.rank and parted[-2:] == product.inputs[0].shape[-2:]:
            return parted[:-2] if product.inputs[0].shape[:-2] == product.output.shape[:-2] else None
    shape, *others = masked or [product.output.shape]
    return None if others or shape[-2:] != product.output.shape[-2:] else shape[:-2]


def _step(op: Elementwise, scores: Tensor, *inputs: Tensor) -> Node:
    return Node(scores.name, op, inputs, replace(scores))


def _attention(graph: Rewrite, node: Node) -> Tensor | None:
    if not _is_bare_product(node):
        return None
    softmax, zeroes_nan, flags = _softmax_before(graph, node.inputs[0])
    if not (softmax and isinstance(softmax.op, Softmax)) or softmax.op.axis != softmax.output.rank - 1:
        return None
    if not 0 < softmax.op.beta <= 1:  # it multiplies differences, which overflow later than the scores would
        return None
    if not (chain := _scoring(graph, x := softmax.inputs[0])):
        return None
    if softmax.op.beta != 1:
        chain.append((_step(Mul(), x, x, constant(softmax.op.beta, x.dtype)), x))
    if flags:  # flagged rows are masked whole, so that they are NaN
        chain.append((_step(Where(), x, flags, constant(-math.inf, x.dtype), x), x))
    if (batch := _batch_of(graph, chain)) is None:
        return None
    product, v = chain[0][0], node.inputs[1]
    q, (k, factor), scores = product.inputs[0], _without_factor(graph, product.inputs[1]), product.output.shape
    if node.inputs[0].shape[-2:] != scores[-2:] or node.inputs[0].shape[:-2] != node.output.shape[:-2]:
        return None
    q = graph.add(Mul(), q, factor) if factor else q
    k = _turned(graph, k)
    operands = []
    for x, whole in ((q, scores[:-2]), (k, scores[:-2]), (v, node.output.shape[:-2])):
        if whole != batch and x.shape[:-2] != whole:
            return None
        leading = batch if whole != batch else (1,) * (len(batch) + 2 - x.rank) + x.shape[:-2]
        operands.append(reshaped(graph, x, (*leading, *x.shape[-2:])))
    q, k, v = operands
    (keys, copies), (values, copies_of_values) = _unrepeated(graph, k), _unrepeated(graph, v)
    if copies != copies_of_values or q.shape[-3:-2] != k.shape[-3:-2] or k.shape[-3:-2] != v.shape[-3:-2]:
        keys, values, copies = k, v, 1
    steps, sides = _formula(graph, chain, flags)
    sides = [reshaped(graph, x, ()) if x.size == 1 else x for x in sides]
    y = graph.add(Attention(steps, copies, zeroes_nan, bool(flags)), q, keys, values, *sides)
    return reshaped(graph, y, node.output.shape)


def find_attention(graph: Graph) -> Graph:
    return apply(graph, _attention)
