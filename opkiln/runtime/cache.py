"""Compiled code that is kept on disk between runs. Processes share the folder with no lock, and can do without it."""

import ctypes
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from opkiln.codegen.emit.manifest import file_digest
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.folders import replacing
from opkiln.runtime.install import require_compiler
from opkiln.targets.host import cache_folder, host_system

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_MEGABYTES = 2048
_OWN_NAME = re.compile(r".+-[0-9a-f]{24}\.bin|mapped-[0-9a-f]{64}(\.dll)?")  # the folder may hold a user's files too
_CODE = (".py", ".c", ".h", ".cu", ".cuh", ".cpp")
_LIBRARIES = ("apache-tvm", "apache-tvm-ffi", "flatbuffers", "ml_dtypes", "numpy", "onnx", "tflite")


def most_bytes() -> int:
    """Of the whole folder. With 0, only the small libraries of `opkiln.ops` are kept."""
    text = os.environ.get("OPKILN_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InvalidArgument(f"OPKILN_CACHE_MB is {text!r}; set it to a whole number of megabytes, or to 0")
    return int(text) << 20


@cache
def _compiler_digest() -> bytes:
    """Of the code that decides a library's bytes, so that no upgrade or edit meets an older one's entries."""
    require_compiler()
    digest = hashlib.sha256(repr([sys.version, *map(metadata.version, _LIBRARIES)]).encode())
    walk = os.walk(_PACKAGE, followlinks=True)  # in a clone, three of its folders are links
    for path in sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(_CODE)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def spelled(value: Any) -> str:
    """As `repr`, but the same in every process, and with the fields that a record hides."""
    if is_dataclass(value):
        return type(value).__name__ + spelled([getattr(value, field.name) for field in fields(value)])
    if isinstance(value, Mapping):
        return "dict" + spelled(list(value.items()))
    if isinstance(value, set | frozenset):
        return "set" + spelled(sorted(map(spelled, value)))
    return f"[{', '.join(map(spelled, value))}]" if isinstance(value, list | tuple) else repr(value)


class Entry:
    """A checksum and then the content. It appears whole or not at all: at worst, two processes build the same bytes."""

    def __init__(self, label: str, key: str) -> None:
        self._identity = hashlib.sha256(_compiler_digest() + ascii((label, key)).encode()).digest()
        self._path = cache_folder() / f"{label}-{self._identity.hex()[:24]}.bin"

    def read(self) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        _mark_used(self._path)
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == self._checksum(content) else None

    def write(self, content: bytes) -> None:
        with suppress(OSError, Error):
            if _make_room(_DIGEST_BYTES + len(content)):
                with replacing([self._path]) as (draft,):
                    draft.write_bytes(self._checksum(content) + content)

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._identity + content).digest()


def cached_library(label: str, key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """The shared library that `build` makes for this label and key."""
    entry = Entry(label, key)
    if (library := entry.read()) is None:
        entry.write(library := build())
    return load_library(library)


def shared_copy(path: Path) -> Path:
    """A file with the same bytes that all processes map, so that they share its pages; or else `path` itself."""
    if not most_bytes():
        return path
    with suppress(OSError, RuntimeError):  # the latter if there is no home folder
        digest = file_digest(path)
        copy = cache_folder() / f"mapped-{digest}{'.dll' * (path.suffix == '.dll')}"  # Windows would add it
        if copy.exists() and file_digest(copy) != digest:
            copy.unlink()
        if not copy.exists() and _make_room(path.stat().st_size):
            with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=copy.parent) as staging, suppress(FileExistsError):
                os.chmod(draft := shutil.copyfile(path, Path(staging, "draft")), 0o555)  # writing would change programs
                os.link(draft, copy)  # unlike a rename, it lets processes that start together end up with one file
        if copy.exists():
            _mark_used(copy)
            return copy
    return path


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _make_room(size: int) -> bool:
    """Whether a file of that size fits, once those that were used least recently are gone."""
    room = (most_bytes() or _DEFAULT_MEGABYTES << 20) - size
    if room < 0:
        return False
    (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    files = []
    for path in (path for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name)):
        with suppress(FileNotFoundError):
            files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, taken, path in sorted(files, reverse=True):
        if (room := room - taken) < 0:
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()  # a process that has mapped it keeps its pages, and on Windows the file
    return True


def load_library(library: bytes) -> ctypes.CDLL:
    """From a copy of the checked bytes, which nothing that later happens to the cache can touch."""
    try:
        with tempfile.TemporaryDirectory(prefix="opkiln-", ignore_cleanup_errors=True) as folder:
            # The dynamic loader answers a path that it has seen before with the old code.
            name = (host_system().shared_library or "").format(hashlib.sha256(library).hexdigest())
            (path := Path(folder, name)).write_bytes(library)
            # Windows cannot remove a loaded file, so each process would leave its own behind.
            return ctypes.CDLL(str(shared_copy(path) if sys.platform == "win32" else path))
    except OSError as error:
        raise Error(f"cannot load compiled code: {error}; set TMPDIR to a folder that allows programs") from error
