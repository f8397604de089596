"""ONNX Runtime's normalisations, with the sums and look-ups that its optimizer puts into them."""

from functools import partial

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx import reductions
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.functions import Rsqrt
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.movement import Broadcast, Gather

_EPSILON = 1e-12  # BERT's, which is the default of the fused forms


def _root_mean_square(layer: OnnxLayer) -> list[Tensor]:
    layer.precision("stash_type")
    x = layer.input()
    power = layer.mean(layer.add(Mul(), x, x), tuple(range(layer.axis(x, -1), x.rank)))
    factor = layer.add(Rsqrt(), layer.add(Add(), power, layer.get("epsilon", 1e-5)))
    return [layer.add(Mul(), layer.add(Mul(), x, factor), layer.input(1)), factor]


def _on_last_axis(layer: OnnxLayer, *operands: Tensor | None) -> OnnxLayer:
    return layer.on(*operands, axis=-1, epsilon=layer.get("epsilon", _EPSILON))


def _with_skip(is_centered: bool, layer: OnnxLayer) -> list[Tensor]:
    """The result, the mean, the inverse deviation, and the sum that was normalised."""
    x, bias = layer.input(), layer.optional(4 if is_centered else 3)
    # The bias comes first, so that it joins the product that made the input.
    total = layer.add(Add(), layer.add(Add(), x, bias) if bias else x, layer.input(1))
    if is_centered:
        inner = _on_last_axis(layer, total, layer.input(2), layer.optional(3))
        return [*inner.translated(reductions.TRANSLATORS["LayerNormalization"]), total]
    y, factor = _root_mean_square(_on_last_axis(layer, total, layer.input(2)))
    return [y, layer.add(Broadcast(factor.shape), constant(0, factor.dtype)), factor, total]


def looked_up(layer: OnnxLayer, table: Tensor, indices: Tensor) -> Tensor:
    """Rows of a table, for operators in which a negative index is an error."""
    return layer.add(Gather(0), table, layer.in_range(indices, table.shape[0], from_end=False))


def _embedding(layer: OnnxLayer) -> list[Tensor]:
    """The result, the number of tokens that each row of the mask keeps, and the sum that was normalised."""
    layer.choice("mask_index_type", (0, 1), 1)
    words, segments, mask, positions = layer.input(), layer.optional(1), layer.optional(7), layer.optional(8)
    (batch, length), places = words.shape, layer.input(3)
    placed = looked_up(layer, places, positions) if positions else layer.stretch(places, 0, 0, length)
    total = layer.add(Add(), looked_up(layer, layer.input(2), words), placed)
    if segments:
        total = layer.add(Add(), total, looked_up(layer, layer.input(4), segments))
    inner = _on_last_axis(layer, total, layer.input(5), layer.input(6))
    y = inner.translated(reductions.TRANSLATORS["LayerNormalization"])[0]
    if not mask:
        return [y, layer.add(Broadcast((batch,)), constant(0, "int32")), total]
    kept = layer.combine(layer.cast(layer.add(Compare("eq"), mask, 1), "int32"), (1,), "sum")
    return [y, layer.reshape(layer.cast(kept, "int32"), (batch,)), total]


TRANSLATORS: dict[str, Translator] = {
    "SimplifiedLayerNormalization": _root_mean_square,
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.SkipLayerNormalization": partial(_with_skip, True),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_with_skip, False),
}
