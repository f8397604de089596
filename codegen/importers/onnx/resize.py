"""ONNX's Resize and Upsample. Every source coordinate is worked out in float32, as ONNX Runtime does it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.common import check_folded_size
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.layer import OnnxLayer, checked_axes
from opkiln.codegen.ops.arithmetic import Add, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Ceil, Floor
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.resampling import Interpolate, Resize, Sampling, Step


class _Axis(NamedTuple):
    old: int
    new: int
    scale: np.float32
    stretched: np.float32  # the new extent before it was rounded


def _half_pixel(axis: _Axis) -> list[Step]:
    return [(Add(), 0.5), (Div(), axis.scale), (Sub(), 0.5)]


_COORDINATES: dict[str, Callable[[_Axis], list[Step]]] = {
    "align_corners": lambda axis: [(Mul(), axis.old - 1), (Div(), axis.new - 1)] if axis.new > 1 else [],
    "asymmetric": lambda axis: [(Div(), axis.scale)],
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda axis: [*_half_pixel(axis), (Add(), axis.old / 2 * (1 - axis.new / axis.stretched))],
    "pytorch_half_pixel": lambda axis: _half_pixel(axis) if axis.new > 1 else [],
    "tf_half_pixel_for_nn": lambda axis: [(Add(), 0.5), (Div(), axis.scale)],
}
_ROUNDINGS: dict[str, list[Step]] = {
    "ceil": [(Ceil(),)],
    "floor": [(Floor(),)],
    "round_prefer_ceil": [(Add(), 0.5), (Floor(),)],
    "round_prefer_floor": [(Sub(), 0.5), (Ceil(),)],
}


def _axes(layer: OnnxLayer, x: Tensor) -> dict[int, _Axis]:
    """The axes that change."""
    axes = checked_axes(layer.get("axes") or range(x.rank), x.rank)
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes := layer.parameter("sizes", 3):
        scales, stretched = np.array(sizes, np.float32) / old, np.array(sizes, np.float32)
        policy = layer.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            stretched = np.floor(old * scales + 0.5)
    else:
        scales = np.array(layer.required("scales", 2 if layer.opset >= 11 else 1), np.float32)
        require(len(scales) == len(axes), f"it needs sizes or scales for {len(axes)} axes")
        stretched = old * scales
    require(np.all(stretched >= 1), f"the scales {scales.tolist()} leave nothing of {x.shape}")
    check_folded_size(int(stretched.max()) * 64)
    changes = zip(axes, scales, stretched, strict=True)
    return {i: _Axis(x.shape[i], int(extent), scale, extent) for i, scale, extent in changes if scale != 1}


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, np.where(distance < 2, a * (distance - 1) * (distance - 2) ** 2, 0))


def _filtered(layer: OnnxLayer, x: Tensor, index: int, axis: _Axis, coordinates: np.ndarray) -> Tensor:
    """Cubic and antialiased resizing, which blend more than two neighbours."""
    cubic, narrowing = layer.get("mode") == "cubic", min(float(axis.scale), 1) if layer.get("antialias") else 1
    reach = int(np.ceil((2 if cubic else 1) / narrowing))
    taps = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
    distance = abs(taps - coordinates) * narrowing
    weights = _cubic(distance, layer.get("cubic_coeff_a")) if cubic else np.maximum(1 - distance, 0)
    if layer.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < axis.old)
    sources = constant(taps.clip(0, axis.old - 1), "int32")
    return layer.add(Interpolate(index), x, sources, constant(weights / weights.sum(0), "float32"))


def _resize(layer: OnnxLayer) -> Tensor:
    mode = layer.choice("mode", ("nearest", "linear", "bilinear", "cubic"))
    locate = _COORDINATES[layer.choice("coordinate_transformation_mode", _COORDINATES, "asymmetric")]
    x = layer.input()
    samplings: list[Sampling | None] = [None] * x.rank
    for index, axis in _axes(layer, x).items():
        steps = locate(axis)
        if mode == "nearest":
            rounding = layer.choice("nearest_mode", _ROUNDINGS, "ceil" if axis.scale < 1 else "floor")
            samplings[index] = Sampling.by_steps(axis.new, steps + _ROUNDINGS[rounding])
        elif mode == "cubic" or (layer.get("antialias") and axis.scale < 1):
            require(x.dtype == "float32", f"cubic and antialiased resizing take float32, not {x.dtype}")
            x = _filtered(layer, x, index, axis, Sampling.by_steps(axis.new, steps).coordinates)
        else:
            samplings[index] = Sampling.by_steps(axis.new, steps, linear=True)
    if mode != "nearest" and x.dtype.is_byte and x.quant is None:
        x = layer.graph.labelled(x, Quant.of(1, 0))
    return layer.add(Resize(tuple(samplings)), x) if any(samplings) else x


TRANSLATORS: dict[str, Translator] = {
    "Resize": _resize,
    "Upsample": lambda layer: _resize(layer.on(layer.input(), scales=layer.required("scales", 1))),
}
