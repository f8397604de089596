"""Calibration: the range of each tensor that loses least when it is cut into 256 steps."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto

from opkiln.errors import InvalidArgument
from opkiln.quantizing.engine import Arrays, runner
from opkiln.quantizing.layers import Network, attribute

Range = tuple[float, float]

_BINS = 2048
# What is tried of each end. A few samples understate the tails, so no more than this is ever cut off.
_SHARES = np.linspace(1, 0.5, 11)
# Beyond these, a function changes by less than half a step of its result.
_FLAT_OUTSIDE = {"HardSwish": (-3.0, math.inf), "Relu": (0.0, math.inf), "Sigmoid": (-6.5, 6.5), "Tanh": (-3.5, 3.5)}


def calibrate(network: Network, names: Sequence[str], samples: Iterable[Arrays]) -> dict[str, Range]:
    """The samples are run twice, for the extremes and then for histograms, so that memory does not grow with them."""
    run, useful = runner(network.model, names), {name: useful_range(network, name) for name in names}
    extremes = dict.fromkeys(names, (0.0, 0.0))  # zero must be exact, for padding
    for feeds in samples:
        for name, values in run(feeds).items():
            if not np.isfinite(values).all():
                raise InvalidArgument(
                    f"the tensor {name!r} is infinite or NaN on the calibration data; "
                    "check the data's scale, or quantize with --weight-only"
                )
            low, high = np.clip([values.min(initial=0), values.max(initial=0)], *useful[name])
            extremes[name] = min(extremes[name][0], float(low)), max(extremes[name][1], float(high))
    counts = {name: np.zeros(_BINS) for name in names}
    for feeds in samples:
        for name, values in run(feeds).items():
            counts[name] += _histogram(values, *extremes[name])
    return {name: _least_lossy(counts[name], *extremes[name]) for name in names}


def useful_range(network: Network, name: str) -> Range:
    """Steps are wasted where no reader tells values apart."""
    ranges = [_range_read_by(reader) for reader in network.readers[name]]
    if name in network.outputs or not ranges:
        return -math.inf, math.inf
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _range_read_by(node: NodeProto) -> Range:
    if node.op_type == "HardSigmoid" and (alpha := attribute(node, "alpha", 0.2)) > 0:
        beta = attribute(node, "beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    return _FLAT_OUTSIDE.get(node.op_type, (-math.inf, math.inf))


def _histogram(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Zeros are left out, since every range holds them exactly."""
    places = (values[values != 0].astype(np.float64) - low) * (_BINS / (high - low or 1))
    return np.bincount(np.clip(places, 0, _BINS - 1).astype(np.intp), minlength=_BINS)


def _least_lossy(counts: np.ndarray, low: float, high: float) -> Range:
    """By the squared error: a narrower range rounds more finely, and cuts off more."""
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    lows, highs = low * _SHARES[:, None], high * _SHARES[:, None]
    below, above = np.maximum(lows - centres, 0) ** 2 @ counts, np.maximum(centres - highs, 0) ** 2 @ counts
    rounding = ((highs.T - lows) / 255) ** 2 / 12 * counts.sum()
    i, j = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return float(lows[i, 0]), float(highs[j, 0])
