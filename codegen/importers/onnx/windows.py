"""ONNX's convolutions and poolings. Their images are channels first, and a 1-D one is an image of one row."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Abs
from opkiln.codegen.ops.logic import Pow
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.windows import Pair, Sliding

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _channels_last(call: Call, x: Tensor) -> Tensor:
    if x.rank not in (3, 4):
        raise Unsupported(f"it slides over {x.rank - 2} axes", "export the model with 1-D or 2-D windows")
    return call.transpose(call.reshape(x, (*x.shape[:2], *_pair(x.shape[2:], 1))), (0, 2, 3, 1))


def _channels_first(call: Call, image: Tensor) -> Tensor:
    return call.without_axes(call.transpose(image, (0, 3, 1, 2)), [2] if call.input().rank == 3 else [])


def _pair(values: Sequence[int] | None, neutral: int) -> Pair:
    first, second = [*[neutral] * (2 - len(values or ())), *(values or ())]
    return first, second


def _stated_sliding(call: Call) -> Sliding:
    stated = call.get("pads", [])
    pads = stated if _auto_pad(call) == "NOTSET" else []
    (top, left), (bottom, right) = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    return Sliding(_pair(call.get("strides"), 1), _pair(call.get("dilations"), 1), ((top, bottom), (left, right)))


def _auto_pad(call: Call) -> str:
    return call.choice("auto_pad", _AUTO_PADS, "NOTSET") if call.get("auto_pad") else "NOTSET"


def _halves(call: Call, total: int) -> Pair:
    """The odd pixel goes to the end only with SAME_UPPER. So does all of a total below 0."""
    before = (max(total, 0) + (_auto_pad(call) != "SAME_UPPER")) // 2
    return before, total - before


def _span(sliding: Sliding, size: Sequence[int], i: int) -> int:
    return (size[i] - 1) * sliding.dilations[i] + 1


def _sliding(call: Call, image: Tensor, size: Sequence[int]) -> Sliding:
    sliding = _stated_sliding(call)
    if not _auto_pad(call).startswith("SAME"):
        return sliding
    last_starts = [(image.shape[1 + i] - 1) // sliding.strides[i] * sliding.strides[i] for i in range(2)]
    rows, columns = (max(last_starts[i] + _span(sliding, size, i) - image.shape[1 + i], 0) for i in range(2))
    return replace(sliding, pads=(_halves(call, rows), _halves(call, columns)))


def _rounded_up(call: Call, sliding: Sliding, image: Tensor, size: Pair) -> Sliding:
    """`ceil_mode` as more padding. It adds no window that would start beyond the image."""
    if not call.get("ceil_mode"):
        return sliding
    pads = []
    for i, (before, after) in enumerate(sliding.pads):
        end, stride, span = before + image.shape[1 + i], sliding.strides[i], _span(sliding, size, i)
        last_start = -(-(end + after - span) // stride) * stride
        pads.append((before, max(last_start - stride * (last_start >= end) + span - end, 0)))
    return replace(sliding, pads=(pads[0], pads[1]))


def _check_kernel_shape(call: Call, w: Tensor) -> None:
    stated = tuple(call.get("kernel_shape") or w.shape[2:])
    require(stated == w.shape[2:], f"its kernel_shape {stated} is not that of its weights {w.shape}")


def conv(call: Call) -> Tensor:
    x, w, *bias = call.inputs
    _check_kernel_shape(call, w)
    image, weights = _channels_last(call, x), _channels_last(call, w)
    op = Conv(_sliding(call, image, weights.shape[1:3]), call.get("group", 1))
    return _channels_first(call, call.add(op, image, weights, *bias))


def _conv_transpose(call: Call) -> Tensor:
    (x, w, *bias), groups = call.inputs, call.get("group", 1)
    _check_kernel_shape(call, w)
    image, size = _channels_last(call, x), _pair(w.shape[2:], 1)
    by_group = call.transpose(call.reshape(w, (groups, -1, w.shape[1], *size)), (0, 2, 3, 4, 1))
    weights = call.reshape(by_group, (groups * w.shape[1], *size, -1))
    sliding, extra = _stated_sliding(call), _pair(call.get("output_padding"), 0)
    wanted = call.get("output_shape", [])[2 - x.rank :]
    if not wanted and _auto_pad(call).startswith("SAME"):
        wanted = [image.shape[1 + i] * sliding.strides[i] for i in range(2)]
    if wanted:
        reach = [(image.shape[1 + i] - 1) * sliding.strides[i] + _span(sliding, size, i) + extra[i] for i in range(2)]
        rows, columns = (reach[i] - _pair(wanted, 1)[i] for i in range(2))
        sliding = replace(sliding, pads=(_halves(call, rows), _halves(call, columns)))
    return _channels_first(call, call.add(ConvTranspose(sliding, groups, extra), image, weights, *bias))


def _pooling(call: Call) -> tuple[Tensor, Pair, Sliding]:
    image, size = _channels_last(call, call.input()), _pair(call.get("kernel_shape"), 1)
    return image, size, _rounded_up(call, _sliding(call, image, size), image, size)


def _max_pool(call: Call) -> Tensor:
    image, size, sliding = _pooling(call)
    return _channels_first(call, call.add(Pool("max", size, sliding), image))


def average_pool(call: Call) -> Tensor:
    image, size, sliding = _pooling(call)
    counted = _sliding(call, image, size) if call.get("count_include_pad") else Sliding()
    return _channels_first(call, call.add(AveragePool(size, sliding, counted.pads), image))


def _lp_pool(call: Call) -> Tensor:
    (image, size, sliding), p = _pooling(call), call.get("p")
    total = call.add(Pool("sum", size, sliding), call.add(Pow(), call.add(Abs(), image), p))
    return _channels_first(call, call.add(Pow(), total, 1 / p))


def _local_response_normalization(call: Call) -> Tensor:
    """The channels stand in for the rows of an image, so that a pooling sums each one's neighbours."""
    x, size = call.input(), call.get("size")
    require(x.rank >= 2, f"{x.shape} has no channels")
    squares = call.reshape(call.add(Mul(), x, x), (*x.shape[:2], 1, -1))
    near = call.add(Pool("sum", (size, 1), Sliding(pads=(((size - 1) // 2, size // 2), (0, 0)))), squares)
    level = call.add(Add(), call.add(Mul(), call.reshape(near, x.shape), call.get("alpha") / size), call.get("bias"))
    return call.add(Mul(), x, call.add(Pow(), level, -call.get("beta")))


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "LRN": _local_response_normalization,
    "MaxPool": _max_pool,
}
