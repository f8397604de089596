"""What `opkiln.build` has made before. A stale answer would be a wrong result, so whatever is in doubt is built."""

import hashlib
import io
import json
import os
import platform
import shutil
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from opkiln.codegen.emit.manifest import file_digest
from opkiln.codegen.importers import plugins
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.settings import Settings
from opkiln.errors import Error
from opkiln.runtime.cache import Entry, most_bytes, spelled
from opkiln.runtime.module import Module, contents_of, files_of, module_from
from opkiln.targets.cuda import Nvcc
from opkiln.targets.host import host_processor
from opkiln.targets.machines import Gpu
from opkiln.targets.table import Target
from opkiln.targets.toolchain import Toolchain

Warn = Callable[[str], None]
_WARNINGS = "warnings"  # no file of a module lacks a suffix
_COMPILERS_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
    *("CCC_OVERRIDE_OPTIONS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN"),
)


def cached_module(
    source: Any,
    settings: Settings,
    tuning: Path | None,
    choices: object,
    build: Callable[[Warn], Module],
    warn: Warn,
) -> Module:
    """`choices` is all else that `build` depends on: plain values, in containers and dataclasses."""

    def key() -> str | None:
        with BUILD_LOCK, suppress(Error, OSError):  # the build then says what is wrong
            if (content := _content_key(source)) and (tuning is None or tuning.is_file()):
                knobs = tuning and (str(tuning), file_digest(tuning), host_processor().name)
                tools = _tools_key(settings.target, settings.cc)
                return spelled([content, {**vars(settings), "progress": None}, tools, knobs, choices])
        return None

    if not most_bytes() or (before := key()) is None:
        return build(warn)
    entry, said = Entry("module", before), list[str]()
    if packed := entry.read():
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        for text in json.loads(files.pop(_WARNINGS)):
            warn(text)
        return module_from(files, settings.cc)

    def warn_and_keep(text: str) -> None:
        said.append(text)
        warn(text)

    module = build(warn_and_keep)
    fits = sum(path.stat().st_size for path in files_of(module)) <= most_bytes()
    if fits and key() == before:  # or a file was changed during the build
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in {_WARNINGS: json.dumps(said).encode(), **contents_of(module)}.items():
                archive.writestr(name, content)
        entry.write(buffer.getvalue())
    return module


def _content_key(source: Any) -> list[str] | None:
    """None for a source that no bytes describe. The path counts too, since warnings name it."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and path.is_file() and path.stat().st_size < 2**31:
        content = path.read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        try:
            content = source.SerializeToString()
        except Exception:  # over 2 GB, for which each version of protobuf has an exception of its own
            return None
    else:
        return None
    if _names_a_users_operator(content):
        return None
    key = [str(path), hashlib.sha256(content).hexdigest()]
    # Each external tensor has this word, and most models are spared the import and the parsing.
    if path is not None and path.suffix.lower() == ".onnx" and b"location" in content:
        from opkiln.codegen.importers.onnx.files import external_files

        key += [f"{file} {file_digest(file)}" for file in external_files(path)]
    return key


def _names_a_users_operator(content: bytes) -> bool:
    """Its Python function may read anything, so no key could cover it."""
    names = [*plugins.BY_NAME, *plugins.BY_ONNX_NAME, *plugins.BY_TFLITE_NAME]
    return any(name.rpartition("::")[2].encode() in content for name in names)


def _tools_key(target: Target, cc: str | None) -> list[object]:
    toolchain = Toolchain.find(target, cc)
    words = toolchain.identity()
    if isinstance(gpu := target.variants[0], Gpu):
        words += Nvcc.find(gpu.architectures).command
    # A word may name a program, or a file of flags or of declarations.
    files = [path for word in words if os.path.isfile(path := shutil.which(word) or word.removeprefix("@"))]
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]
    return [words, stamps, [os.environ.get(name) for name in _COMPILERS_VARIABLES], platform.libc_ver()]
