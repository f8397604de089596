"""Modules on disk: finding one, checking it, and writing one so that a failure changes nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opkiln.codegen.emit.manifest import Manifest, file_digest, read_manifest
from opkiln.errors import Error, InvalidArgument

_MAKE_ONE = "`opkiln build SOURCE -o DIR` writes one"


def checked_path(keyword: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidArgument(f"{keyword} must be a path, not {value!r}")
    return Path(value)


def find_manifest(path: Path) -> Path:
    """The manifest that `path` is, or that of the only module in the folder that it is."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise InvalidArgument(f"{path} does not exist; give a module's folder: {_MAKE_ONE}")
    manifests = [
        file
        for file in sorted(path.glob("*.json"))
        if any(file.with_name(name).exists() for name in (f"lib{file.stem}.so", f"lib{file.stem}.a", f"{file.stem}.h"))
    ]
    if not manifests:
        raise InvalidArgument(f"{path} holds no module (NAME.json beside libNAME.so); {_MAKE_ONE}")
    if len(manifests) > 1:
        raise InvalidArgument(f"{path} holds several modules; give one's manifest: {', '.join(map(str, manifests))}")
    return manifests[0]


def copy_checked(manifest_path: Path, folder: Path) -> Manifest:
    """Copy a module into an empty folder. Files that only a C program needs may have been left behind."""
    if manifest_path.suffix.lower() != ".json":
        raise InvalidArgument(f"{manifest_path} is not a module; give a module's folder: {_MAKE_ONE}")
    manifest = read_manifest(manifest_path)
    shutil.copyfile(manifest_path, folder / manifest.file_name)
    for name, digest in manifest.files.items():
        source = manifest_path.with_name(name)
        if not source.is_file():
            continue
        shutil.copy(source, folder / name)
        # A library that is cut short, or is from another build than its manifest, would crash the process.
        if name in (manifest.library_name, manifest.archive_name) and file_digest(folder / name) != digest:
            raise Error(f"{source} is damaged or is not the file that {manifest_path.name} describes; build it again")
    if not (folder / manifest.library_name).exists():
        raise Error(f"{manifest_path.with_name(manifest.library_name)} is missing; build the module again")
    return manifest


def check_destination(folder: Path) -> None:
    """Say before a long build what would stop its last step."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InvalidArgument(f"cannot write into {folder}: {nearest} is not a folder; choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InvalidArgument(f"cannot write into {folder}: {nearest} is not writable; choose another place")


@contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a new file's path for each of `paths`. If the block succeeds, they take their places, in order.

    Otherwise all is as it was. A program that has an old library loaded keeps it, as no file is written over.
    """
    for path in paths:
        check_destination(path.parent)
        if path.is_dir():
            raise InvalidArgument(f"cannot write {path}: a folder has that name; move it, or choose another place")
    missing = {folder for path in paths for folder in path.absolute().parents if not folder.exists()}
    try:
        with ExitStack() as stack:
            drafts = []
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
                staging = stack.enter_context(tempfile.TemporaryDirectory(prefix=".opkiln-", dir=path.parent))
                drafts.append(Path(staging, path.name))
            yield drafts
            for draft, path in zip(drafts, paths, strict=True):
                draft.replace(path)
    except BaseException as error:
        for folder in sorted(missing, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            raise Error(f"cannot write into {paths[0].parent}: {error.strerror or error}") from error
        raise
