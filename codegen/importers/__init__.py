"""Model files as graphs. Importers only translate: every rewrite belongs to the passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.codegen.graph import Graph
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import Shape

if TYPE_CHECKING:
    from onnx import ModelProto


def read_model(
    source: str | os.PathLike[str] | ModelProto, shapes: Mapping[str, Shape], notice: Callable[[str], None]
) -> Graph:
    """`shapes` pins inputs' open dimensions, and `notice` is told what was assumed."""
    # Each format's library takes a while to load, so only the one in use is imported.
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if source.suffix.lower() == ".tflite":
            from opkiln.codegen.importers.tflite import read_tflite

            return read_tflite(source, shapes, notice)
        if source.suffix.lower() != ".onnx":
            raise InvalidArgument(f"cannot tell the format of {source}; a model's name ends in .onnx or .tflite")
    from opkiln.codegen.importers.onnx import read_onnx

    return read_onnx(source, shapes, notice)
