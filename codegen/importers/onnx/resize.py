"""ONNX's Resize and Upsample. Every source coordinate is worked out in float32, as ONNX Runtime does it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_folded_size
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.layer import OnnxLayer, checked_axes
from opkiln.codegen.importers.shape_tensors import tabulated
from opkiln.codegen.ops.arithmetic import Add, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Ceil, Floor
from opkiln.codegen.ops.logic import Div, Where
from opkiln.codegen.ops.resampling import Interpolate, Ratio, Resize, Sampling, Step, ratio
from opkiln.schedules.sizes import Size, is_open, is_positive, maximum, most, require_fixed

_CROPPING = "tf_crop_and_resize"


class _Axis(NamedTuple):
    old: Size
    new: Size
    scale: Any  # float32, or a `Ratio`
    stretched: Any  # the new extent before it was rounded
    crop: tuple[Any, ...] = (0, 1)  # where the first and the last output lie, as shares of the axis

    def require_fixed(self, purpose: str) -> None:
        require_fixed(purpose, self.old, self.new)


def _half_pixel(axis: _Axis) -> list[Step]:
    return [(Add(), 0.5), (Div(), axis.scale), (Sub(), 0.5)]


def _half_pixel_symmetric(axis: _Axis) -> list[Step]:
    axis.require_fixed("for the mode half_pixel_symmetric")
    return [*_half_pixel(axis), (Add(), axis.old / 2 * (1 - axis.new / np.float32(axis.stretched)))]


def _pytorch_half_pixel(axis: _Axis) -> list[Step]:
    """A single output lies at 0."""
    several = is_positive(axis.new - 1)
    return [*_half_pixel(axis), (Mul(), several)] if is_open(several) else _half_pixel(axis) * several


def _tf_half_pixel(axis: _Axis) -> list[Step]:
    if isinstance(axis.scale, Ratio):  # it would shift an axis that happens to keep its length
        axis.require_fixed("for the mode tf_half_pixel_for_nn")
    return [(Add(), 0.5), (Div(), axis.scale)]


def _cropped(axis: _Axis) -> list[Step]:
    axis.require_fixed("for cropping")
    (start, end), last = axis.crop, np.float32(axis.old - 1)
    if axis.new == 1:
        return [(Add(), (start + end) / 2 * last)]
    return [(Mul(), end - start), (Mul(), last), (Div(), axis.new - 1), (Add(), start * last)]


_COORDINATES: dict[str, Callable[[_Axis], list[Step]]] = {
    "align_corners": lambda axis: [(Mul(), axis.old - 1), (Div(), maximum(axis.new - 1, 1))] * (axis.new != 1),
    "asymmetric": lambda axis: [(Div(), axis.scale)],
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": _pytorch_half_pixel,
    _CROPPING: _cropped,
    "tf_half_pixel_for_nn": _tf_half_pixel,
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
    old = [x.shape[axis] for axis in axes]
    if sizes := layer.sizes("sizes", 3):
        found = [_Axis(before, after, ratio(after, before), after) for before, after in zip(old, sizes, strict=True)]
        policy = layer.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
        if policy != "stretch":
            require_fixed("to keep an aspect ratio", *old, *sizes)
            scale = (min if policy == "not_larger" else max)(axis.scale for axis in found)
            sizes = [int(np.floor(np.float32(before) * scale + 0.5)) for before in old]
            found = [_Axis(before, after, scale, after) for before, after in zip(old, sizes, strict=True)]
    else:
        scales = np.array(layer.required("scales", 2 if layer.opset >= 11 else 1), np.float32)
        require(len(scales) == len(axes), f"it needs sizes or scales for {len(axes)} axes")
        found = list(map(_scaled, old, scales))
    longest = [most(axis.new) for axis in found]
    require(min(longest) >= 1, f"resizing to {[axis.new for axis in found]} leaves nothing of {x.shape}")
    check_folded_size(max(longest) * 64)
    if layer.get("coordinate_transformation_mode") == _CROPPING:
        if not sizes:
            raise Unsupported("it crops, and runtimes differ on what scales then mean", "give it sizes")
        ends = np.array(layer.required("roi", 1), np.float32).reshape(2, len(axes)).T
        found = [axis._replace(crop=tuple(pair)) for axis, pair in zip(found, ends, strict=True)]
    return {index: axis for index, axis in zip(axes, found, strict=True) if axis.scale != 1 or axis.crop != (0, 1)}


def _scaled(old: Size, scale: np.float32) -> _Axis:
    if not is_open(old):
        return _Axis(old, int(stretched := np.float32(old) * scale), scale, stretched)
    new = tabulated(old, lambda sizes: np.floor(sizes.astype(np.float32) * scale), f"for the scale {scale}")
    return _Axis(old, new, scale, new)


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
    axes = _axes(layer, x)
    for index, axis in axes.items():
        steps, shrinks = locate(axis), isinstance(axis.scale, Ratio) or axis.scale < 1  # or may
        if mode == "nearest":
            rounding = layer.choice("nearest_mode", _ROUNDINGS, "ceil" if shrinks else "floor")
            samplings[index] = Sampling.by_steps(axis.new, steps + _ROUNDINGS[rounding])
        elif mode == "cubic" or (layer.get("antialias") and shrinks):
            axis.require_fixed("for cubic or antialiased resizing")
            require(x.dtype == "float32", f"cubic and antialiased resizing take float32, not {x.dtype}")
            x = _filtered(layer, x, index, axis, Sampling.by_steps(axis.new, steps).coordinates)
        else:
            samplings[index] = Sampling.by_steps(axis.new, steps, linear=True)
    if mode != "nearest" and x.dtype.is_byte and x.quant is None:
        x = layer.graph.labelled(x, Quant.of(1, 0))
    y = layer.add(Resize(tuple(samplings)), x) if any(samplings) else x
    for index, axis in axes.items() if locate is _cropped else ():
        places = Sampling.by_steps(axis.new, _cropped(axis)).coordinates
        inside = layer.along(constant((places >= 0) & (places <= axis.old - 1)), index, y.rank)
        y = layer.add(Where(), inside, y, layer.cast(constant(layer.get("extrapolation_value")), y.dtype))
    return y


TRANSLATORS: dict[str, Translator] = {
    "Resize": _resize,
    "Upsample": lambda layer: _resize(layer.on(layer.input(), scales=layer.required("scales", 1))),
}
