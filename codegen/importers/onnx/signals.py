"""ONNX's Fourier transforms, and the mel filters that follow them."""

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import check_folded_size
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.spectra import fitted, transformed
from opkiln.codegen.ops.arithmetic import Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.positions import Positions
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import most, require_fixed


def _dft(layer: OnnxLayer) -> Tensor:
    x, inverse, one_sided = layer.input(), bool(layer.get("inverse")), bool(layer.get("onesided"))
    axis = checked_axis((layer.parameter("axis", 2) or [-2])[0], x.rank)
    usual = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    (length,) = layer.parameter("dft_length", 1) or [usual]
    if not inverse:
        return transformed(layer, x, axis, length, one_sided=one_sided)
    if one_sided:  # each missing frequency is a conjugate, which adds the same real part again
        require_fixed("for the length of a Fourier transform", length)
        check_folded_size(length * 8)
        counts = constant(np.where(2 * np.arange(length // 2 + 1) % max(length, 1), 2, 1), x.dtype)
        x = layer.add(Mul(), fitted(layer, x, axis, counts.size), layer.along(counts, axis, x.rank))
    y = transformed(layer, x, axis, length, inverse=True)
    return layer.add(Div(), layer.slice(y, y.rank - 1, 0, 2 - one_sided), length)


def _stft(layer: OnnxLayer) -> Tensor:
    x, (step,), window = layer.input(), layer.required("frame_step", 1), layer.optional(2)
    x = layer.with_axis(x, 2) if x.rank == 2 else x  # as PyTorch has exported real signals
    (length,) = layer.parameter("frame_length", 3) or (window or x).shape[0 if window else 1 :][:1]
    require_fixed("for the length of a frame", length)
    require(x.rank == 3 and step > 0 and 0 < length <= most(x.shape[1]), f"frames of {length} do not fit {x.shape}")
    layer.graph.require(Limit("the length of a signal", x.shape[1], length))
    places = layer.add(Positions((length, (x.shape[1] - length) // step + 1), (1, step)), x)
    frames = layer.add(Gather(1), x, places)
    frames = layer.add(Mul(), frames, layer.reshape(window, (length, 1, 1))) if window else frames
    spectra = transformed(layer, frames, 1, length, one_sided=bool(layer.get("onesided")))
    return layer.transpose(spectra, (0, 2, 1, 3))


def _mel_weight_matrix(layer: OnnxLayer) -> Tensor:
    """Triangles whose corners lie on whole bins, and are evenly spaced in mels."""
    names = ("num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz")
    (count,), (length,), (rate,), (lowest,), (highest,) = map(layer.required, names, range(5))
    fits = min(count, length, rate) > 0 and 0 <= lowest <= highest <= rate / 2
    require(fits, f"{count} bands from {lowest} to {highest} Hz do not fit {length} samples at {rate} Hz")
    check_folded_size(count * length * 4)
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), count + 2, endpoint=False)
    corners, bins = (length + 1) * 700 * np.expm1(mels) // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    widths = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return constant(np.maximum(1 - abs(bins - peak) / widths, 0), dtype_for(layer.get("output_datatype")))


TRANSLATORS: dict[str, Translator] = {"DFT": _dft, "MelWeightMatrix": _mel_weight_matrix, "STFT": _stft}
