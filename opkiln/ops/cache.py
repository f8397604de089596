"""Compiled libraries that are kept on disk between runs."""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from opkiln.errors import Error
from opkiln.runtime.folders import replacing

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OPKILN_CACHE_DIR"):
        return Path(chosen).expanduser()
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path("~/.cache").expanduser()) / "opkiln"


@cache
def _compiler_digest() -> bytes:
    """Of the code that decides a library's bytes, so that no upgrade or edit meets an older one's entries."""
    digest = hashlib.sha256(metadata.version("apache-tvm").encode())
    for layer in ("codegen", "schedules", "targets"):
        for path in sorted(path for path in (_PACKAGE / layer).rglob("*") if path.suffix in (".py", ".c", ".h")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def cached_library(label: str, key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """The shared library that `build` makes for this label and key.

    An entry is a checksum and then the library. It appears whole or not at all, so processes need no lock: at worst
    two of them build the same bytes. A damaged entry is built again, and an unwritable cache is done without.
    """
    identity = hashlib.sha256(_compiler_digest() + f"{label} {key}".encode()).digest()
    entry = cache_folder() / f"{label}-{identity.hex()[:24]}.bin"
    library = _read(entry, identity)
    if library is None:
        library = build()
        with suppress(OSError, Error):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing([entry]) as (draft,):
                draft.write_bytes(_checksum(identity, library) + library)
    return _load(library)


def _checksum(identity: bytes, library: bytes) -> bytes:
    return hashlib.sha256(identity + library).digest()


def _read(entry: Path, identity: bytes) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    checksum, library = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return library if checksum == _checksum(identity, library) else None


def _load(library: bytes) -> ctypes.CDLL:
    """From a copy of the checked bytes, which nothing that later happens to the cache can touch."""
    try:
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            # The dynamic loader answers a path that it has seen before with the old code.
            (path := Path(folder, f"{hashlib.sha256(library).hexdigest()}.so")).write_bytes(library)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load a compiled operator: {error}; set TMPDIR to a folder that allows programs") from error
