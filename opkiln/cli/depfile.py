"""The rule that tells Make or Ninja which files a module was built from."""

import re
from collections.abc import Iterable
from pathlib import Path

from opkiln.errors import InvalidArgument

DEPFILE_MARK = r"\A.*?(\w+)\.(?:a|so|dylib|dll) .*\1\.h .*\1\.json: "


def source_files(source: Path) -> list[Path]:
    """The source, and the files in which an ONNX model keeps its weights."""
    if source.suffix.lower() != ".onnx":
        return [source]
    from opkiln.codegen.importers.onnx.files import external_files

    return [source, *external_files(source)]


def depfile_text(outputs: Iterable[Path], sources: Iterable[Path]) -> str:
    return f"{' '.join(map(_escaped, outputs))}: {' '.join(map(_escaped, sources))}\n"


def _escaped(path: Path) -> str:
    if "\n" in str(path):
        raise InvalidArgument(f"a depfile cannot name {str(path)!r}, which holds a line break; rename it")
    return re.sub(r"([ #:])", r"\\\1", str(path)).replace("$", "$$")
