"""Floats as integers with scales, in the terms of ONNX's DequantizeLinear."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

BLOCK = 32  # 4-bit weights that share a scale
_LEAST_SCALE = 1e-12  # the product of two is still a normal float32


@dataclass(frozen=True)
class Encoded:
    integers: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    restored: np.ndarray  # the floats that they stand for
    attributes: dict[str, int] = field(default_factory=dict)


def affine(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The int8 scale and zero point of a range that holds 0."""
    scale = np.array(max((high - low) / 255, _LEAST_SCALE) if high > low else 1, np.float32)
    return scale, np.array(np.clip(np.rint(-128 - low / scale), -128, 127), np.int8)


def by_tensor(values: np.ndarray) -> Encoded:
    scale, zero_point = affine(float(values.min(initial=0)), float(values.max(initial=0)))
    steps = np.clip(np.rint(values / scale) + zero_point, -128, 127)
    return Encoded(np.asarray(steps, np.int8), scale, zero_point, (steps - zero_point) * scale)


def by_channel(weights: np.ndarray, axis: int, least_scales: np.ndarray | float = 0) -> Encoded:
    """Symmetric int8, which needs no correction term in a product."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.maximum(abs(weights).max(others) / 127, np.maximum(least_scales, _LEAST_SCALE)).astype(np.float32)
    spread = np.expand_dims(scales, others)
    steps = np.rint(weights / spread)
    return Encoded(steps.astype(np.int8), scales, np.zeros(scales.shape, np.int8), steps * spread, {"axis": axis})


def as_bias(bias: np.ndarray, scales: np.ndarray) -> Encoded:
    """At the scale of the sums, so that it is added as an integer."""
    steps = np.rint(bias / scales.astype(np.float64))
    return Encoded(steps.astype(np.int32), scales, np.zeros(scales.shape, np.int32), steps * scales, {"axis": 0})


def in_blocks(weights: np.ndarray, axis: int) -> Encoded:
    """Four bits, with a scale and a zero point for each block along the axis. The last block may be short."""
    starts, block_of = np.arange(0, weights.shape[axis], BLOCK), np.arange(weights.shape[axis]) // BLOCK
    low = np.minimum(np.minimum.reduceat(weights, starts, axis), 0)
    high = np.maximum(np.maximum.reduceat(weights, starts, axis), 0)
    scales = np.maximum((high - low) / 15, _LEAST_SCALE).astype(np.float32)
    zero_points = np.clip(np.rint(-low / scales), 0, 15)
    scale, zero_point = scales.take(block_of, axis), zero_points.take(block_of, axis)
    steps = np.clip(np.rint(weights / scale) + zero_point, 0, 15)
    integers, zero_points = (array.astype(np.uint8).astype(ml_dtypes.uint4) for array in (steps, zero_points))
    return Encoded(integers, scales, zero_points, (steps - zero_point) * scale, {"axis": axis, "block_size": BLOCK})
