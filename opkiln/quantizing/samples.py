"""Calibration data: .npz files, pictures, or arrays. Files are read one at a time, as they are needed."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.codegen.importers.input_shapes import Declared
from opkiln.errors import InvalidArgument, MissingTool
from opkiln.quantizing.engine import Arrays
from opkiln.runtime.tensor_files import read_tensors

_PICTURES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: Declared

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(size == n for size, n in pairs if isinstance(size, int))


class Samples:
    """It can be iterated any number of times. A picture's values are (pixel - mean) / std, of pixels from 0 to 255."""

    def __init__(self, data: Any, inputs: Sequence[Input], mean: Any = None, std: Any = None) -> None:
        self._inputs = inputs
        is_one = isinstance(data, str | os.PathLike | Mapping) or not isinstance(data, Iterable)
        self._sources = [source for item in ([data] if is_one else data) for source in _sources(item)]
        if not self._sources:
            raise InvalidArgument("the calibration data is empty; give some tens of real inputs")
        self.has_pictures = any(isinstance(each, Path) and _is_picture(each) for each in self._sources)
        if not self.has_pictures and (mean is not None or std is not None):
            raise InvalidArgument("--mean and --std are for pictures; arrays must be as the model takes them")
        self._mean, self._std = _by_colour("--mean", mean, 0), _by_colour("--std", std, 255)
        if not self._std.all():
            raise InvalidArgument("--std must not be 0, since pixels are divided by it")
        self._count = sum(1 for _ in self)  # a bad file is found before the long work

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Arrays]:
        for source in self._sources:
            if not isinstance(source, Path):
                yield from self._split(source, "a calibration sample")
            elif _is_picture(source):
                yield {self._inputs[0].name: self._picture(source)}
            else:
                yield from self._split(read_tensors([str(source)], ()), str(source))

    def _split(self, arrays: Mapping[str, Any], origin: str) -> Iterator[Arrays]:
        """One sample, or several: stacked on a new first axis, or joined along the batch."""
        columns = []
        for each in self._inputs:
            if each.name not in arrays:
                raise InvalidArgument(f"{origin} lacks the input {each.name!r}; key its arrays by the model's names")
            array = np.asarray(arrays[each.name])
            if array.dtype.kind != each.dtype.kind:
                raise InvalidArgument(f"{origin} has {each.name!r} as {array.dtype}; give {each.dtype}, as in a call")
            columns.append(_samples_in(array.astype(each.dtype), each, origin))
        if len(counts := {len(column) for column in columns}) != 1 or 0 in counts:
            raise InvalidArgument(f"{origin} must hold the same number of samples, at least one, for every input")
        for row in zip(*columns, strict=True):
            yield {each.name: np.asarray(array) for each, array in zip(self._inputs, row, strict=True)}

    def _picture(self, path: Path) -> np.ndarray:
        """Scaled to cover the input, and cropped around its middle."""
        try:
            from PIL import Image, ImageOps
        except ImportError:
            raise MissingTool("reading pictures needs Pillow; pip install pillow, or give .npz files") from None
        batch, channels, height, width, channels_first = self._picture_form()
        try:
            with Image.open(path) as file:
                upright = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InvalidArgument(f"cannot read the picture {path} ({error}); remove it from the data") from None
        pixels = np.atleast_3d(np.asarray(ImageOps.fit(upright, (width, height), Image.Resampling.BILINEAR)))
        if self._inputs[0].dtype != np.uint8:
            pixels = (pixels - self._mean[:channels]) / self._std[:channels]
        return np.stack([pixels.transpose(2, 0, 1) if channels_first else pixels] * batch).astype(self._inputs[0].dtype)

    def _picture_form(self) -> tuple[int, int, int, int, bool]:
        only = self._inputs[0] if len(self._inputs) == 1 else None
        if only and (only.dtype.kind == "f" or only.dtype == np.uint8):
            match only.shape:
                case [batch, 1 | 3 as channels, int(height), int(width)]:
                    return batch if isinstance(batch, int) else 1, channels, height, width, True
                case [batch, int(height), int(width), 1 | 3 as channels]:
                    return batch if isinstance(batch, int) else 1, channels, height, width, False
        raise InvalidArgument(
            "pictures need a model whose only input is float or uint8 images of a fixed size, with 1 or 3 channels; "
            "fix the size with --shape INPUT=1x3x224x224, or give .npz files"
        )


def _sources(item: Any) -> list[Path | Mapping[str, Any]]:
    if isinstance(item, Mapping):
        return [dict(item)]
    if not isinstance(item, str | os.PathLike):
        raise InvalidArgument(f"cannot calibrate on a {type(item).__name__}; give paths, or dicts by input name")
    if not (path := Path(item)).exists():
        raise InvalidArgument(f"{path} does not exist; give .npz files, or a folder of those or of pictures")
    files = sorted(file for file in path.rglob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    if not (known := [file for file in files if _is_picture(file) or file.suffix.lower() == ".npz"]):
        raise InvalidArgument(f"{path} holds no calibration data; give .npz files, or pictures such as .jpg and .png")
    return [*known]


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _PICTURES


def _samples_in(array: np.ndarray, wanted: Input, origin: str) -> Sequence[np.ndarray]:
    if wanted.fits(array.shape):
        return [array]
    if array.ndim and wanted.fits(array.shape[1:]):
        return list(array)
    batch = wanted.shape[0] if wanted.shape else None
    if array.ndim and isinstance(batch, int) and batch and wanted.fits((batch, *array.shape[1:])):
        return [array[start : start + batch] for start in range(0, len(array) - batch + 1, batch)]
    raise InvalidArgument(
        f"{origin} has {wanted.name!r} in the shape {list(array.shape)}; give {wanted.shape}, or a stack of those"
    )


def _by_colour(flag: str, value: Any, default: float) -> np.ndarray:
    try:
        numbers = np.broadcast_to(np.asarray(default if value is None else value, float), 3)
    except (TypeError, ValueError):
        numbers = np.array([math.nan])
    if not np.isfinite(numbers).all():
        raise InvalidArgument(f"{flag} is {value!r}; give one number, or three for red, green and blue")
    return numbers
