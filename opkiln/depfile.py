"""The rule that tells Make or Ninja which files a module was built from."""

import re
from collections.abc import Iterable
from pathlib import Path

from opkiln.errors import InvalidArgument


def source_files(source: Path) -> list[Path]:
    """The source, and the files in which an ONNX model keeps its weights."""
    if source.suffix.lower() != ".onnx":
        return [source]
    import onnx

    graph = onnx.load(source, "protobuf", load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [source, *(source.parent / location for location in sorted(locations))]


def depfile_text(outputs: Iterable[Path], sources: Iterable[Path]) -> str:
    return f"{' '.join(map(_escaped, outputs))}: {' '.join(map(_escaped, sources))}\n"


def _escaped(path: Path) -> str:
    if "\n" in str(path):
        raise InvalidArgument(f"a depfile cannot name {str(path)!r}, which holds a line break; rename it")
    return re.sub(r"([ #:])", r"\\\1", str(path)).replace("$", "$$")
