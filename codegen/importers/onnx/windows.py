"""ONNX's convolutions and poolings. Their images are channels first, and a 1-D one is an image of one row."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator, halves, same_padded
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Abs
from opkiln.codegen.ops.logic import Pow
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.sizes import Shape, ceil_div, is_positive, maximum

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _channels_last(layer: OnnxLayer, x: Tensor) -> Tensor:
    if x.rank not in (3, 4):
        raise Unsupported(f"it slides over {x.rank - 2} axes", "export the model with 1-D or 2-D windows")
    return layer.transpose(layer.reshape(x, (*x.shape[:2], *_pair(x.shape[2:], 1))), (0, 2, 3, 1))


def _channels_first(layer: OnnxLayer, image: Tensor) -> Tensor:
    return layer.without_axes(layer.transpose(image, (0, 3, 1, 2)), [2] if layer.input().rank == 3 else [])


def _pair(values: Sequence[int] | None, neutral: int) -> Pair:
    first, second = [*[neutral] * (2 - len(values or ())), *(values or ())]
    return first, second


def _stated_sliding(layer: OnnxLayer) -> Sliding:
    stated = layer.get("pads", [])
    pads = stated if _auto_pad(layer) == "NOTSET" else []
    (top, left), (bottom, right) = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    return Sliding(_pair(layer.get("strides"), 1), _pair(layer.get("dilations"), 1), ((top, bottom), (left, right)))


def _auto_pad(layer: OnnxLayer) -> str:
    return layer.choice("auto_pad", _AUTO_PADS, "NOTSET") if layer.get("auto_pad") else "NOTSET"


def _span(sliding: Sliding, size: Shape, i: int) -> int:
    return (size[i] - 1) * sliding.dilations[i] + 1


def _sliding(layer: OnnxLayer, image: Tensor, size: Shape) -> Sliding:
    sliding, mode = _stated_sliding(layer), _auto_pad(layer)
    return same_padded(sliding, image.shape[1:3], size, mode == "SAME_LOWER") if mode.startswith("SAME") else sliding


def _rounded_up(layer: OnnxLayer, sliding: Sliding, image: Tensor, size: Pair) -> Sliding:
    """`ceil_mode` as more padding. It adds no window that would start beyond the image."""
    if not layer.get("ceil_mode"):
        return sliding
    pads = []
    for i, (before, after) in enumerate(sliding.pads):
        end, stride, span = before + image.shape[1 + i], sliding.strides[i], _span(sliding, size, i)
        last_start = ceil_div(end + after - span, stride) * stride
        pads.append((before, maximum(last_start - stride * is_positive(last_start - end + 1) + span - end, 0)))
    return replace(sliding, pads=(pads[0], pads[1]))


def _operands(layer: OnnxLayer) -> list[Tensor]:
    """The image, the weights as they are stored, and any bias."""
    x, w, *bias = layer.inputs
    stated = tuple(layer.get("kernel_shape") or w.shape[2:])
    require(stated == w.shape[2:], f"its kernel_shape {stated} is not that of its weights {w.shape}")
    return [_channels_last(layer, x), w, *bias]


def conv(layer: OnnxLayer) -> Tensor:
    image, w, *bias = _operands(layer)
    weights = _channels_last(layer, w)
    op = Conv(_sliding(layer, image, weights.shape[1:3]), layer.get("group", 1))
    return _channels_first(layer, layer.add(op, image, weights, *bias))


def _conv_transpose(layer: OnnxLayer) -> Tensor:
    (image, w, *bias), groups = _operands(layer), layer.get("group", 1)
    size = _pair(w.shape[2:], 1)
    weights = layer.regrouped(w, (groups, -1, w.shape[1], *size), (0, 2, 3, 4, 1), (groups * w.shape[1], *size, -1))
    sliding, extra = _stated_sliding(layer), _pair(layer.get("output_padding"), 0)
    wanted = layer.get("output_shape", [])[2 - layer.input().rank :]
    if not wanted and _auto_pad(layer).startswith("SAME"):
        wanted = [image.shape[1 + i] * sliding.strides[i] for i in range(2)]
    if wanted:
        reach = [(image.shape[1 + i] - 1) * sliding.strides[i] + _span(sliding, size, i) + extra[i] for i in range(2)]
        rows, columns = (halves(reach[i] - _pair(wanted, 1)[i], _auto_pad(layer) != "SAME_UPPER") for i in range(2))
        sliding = replace(sliding, pads=(rows, columns))
    return _channels_first(layer, layer.add(ConvTranspose(sliding, groups, extra), image, weights, *bias))


def _pooling(layer: OnnxLayer) -> tuple[Tensor, Pair, Sliding]:
    image, size = _channels_last(layer, layer.input()), _pair(layer.get("kernel_shape"), 1)
    return image, size, _rounded_up(layer, _sliding(layer, image, size), image, size)


def _max_pool(layer: OnnxLayer) -> Tensor:
    image, size, sliding = _pooling(layer)
    return _channels_first(layer, layer.add(Pool("max", size, sliding), image))


def _average_pool(layer: OnnxLayer) -> Tensor:
    image, size, sliding = _pooling(layer)
    counted = _sliding(layer, image, size) if layer.get("count_include_pad") else Sliding()
    return _channels_first(layer, layer.add(AveragePool(size, sliding, counted.pads), image))


def _lp_pool(layer: OnnxLayer) -> Tensor:
    (image, size, sliding), p = _pooling(layer), layer.get("p")
    total = layer.add(Pool("sum", size, sliding), layer.add(Pow(), layer.add(Abs(), image), p))
    return _channels_first(layer, layer.add(Pow(), total, 1 / p))


def _local_response_normalization(layer: OnnxLayer) -> Tensor:
    x, size = layer.input(), layer.get("size")
    require(x.rank >= 2, f"{x.shape} has no channels")
    return layer.local_response(x, 1, size, layer.get("alpha") / size, layer.get("beta"), layer.get("bias"))


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": _average_pool,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "LRN": _local_response_normalization,
    "MaxPool": _max_pool,
}
