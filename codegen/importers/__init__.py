"""Model files as graphs. Importers only translate: every rewrite belongs to the passes."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.frames import with_frames
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.states import with_states
from opkiln.errors import InvalidArgument

if TYPE_CHECKING:
    from onnx import ModelProto


def read_model(
    source: str | os.PathLike[str] | ModelProto, request: SizeRequest, notice: Callable[[str], None]
) -> Graph:
    """`notice` is told what was assumed."""
    graph = _read(source, request, notice)
    graph = with_states(graph, request.states) if request.states else graph
    return with_frames(graph, request.frames, usual_layout(source))


def usual_layout(source: str | os.PathLike[str] | ModelProto) -> str:
    """Of images in the model's format."""
    return "nhwc" if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".tflite" else "nchw"


def _read(source: str | os.PathLike[str] | ModelProto, request: SizeRequest, notice: Callable[[str], None]) -> Graph:
    # Each format's library takes a while to load, so only the one in use is imported.
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if source.suffix.lower() == ".tflite":
            from opkiln.codegen.importers.tflite import read_tflite

            return read_tflite(source, request, notice)
        if source.suffix.lower() != ".onnx":
            raise InvalidArgument(f"cannot tell the format of {source}; a model's name ends in .onnx or .tflite")
    from opkiln.codegen.importers.onnx import read_onnx

    return read_onnx(source, request, notice)
