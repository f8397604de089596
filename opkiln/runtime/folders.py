"""Modules on disk: finding one, checking it, and writing one so that a failure changes nothing."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opkiln.codegen.emit.javascript import web_marks
from opkiln.codegen.emit.manifest import Manifest, file_digest, read_manifest
from opkiln.codegen.emit.pool import POOL_FILES
from opkiln.codegen.emit.text import c_file
from opkiln.codegen.emit.weights import MAGIC
from opkiln.codegen.ownership import check_replaceable, is_own
from opkiln.errors import Error, InvalidArgument
from opkiln.targets.systems import SYSTEMS, System
from opkiln.targets.toolchain import Toolchain

_MAKE_ONE = "`opkiln build SOURCE -o DIR` writes one"
_NO_MARK = r"\A(?!)"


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
    manifests = _manifests_in(path)
    if not manifests:
        raise InvalidArgument(f"{path} holds no module (NAME.json beside its library); {_MAKE_ONE}")
    if len(manifests) > 1:
        raise InvalidArgument(f"{path} holds several modules; give one's manifest: {', '.join(map(str, manifests))}")
    return manifests[0]


def _manifests_in(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.glob("*.json"))
        if any(file.with_name(name).exists() for name in _companions(file.stem))
    ]


def _companions(name: str) -> list[str]:
    libraries = (system.shared_library.format(name) for system in SYSTEMS.values() if system.shared_library)
    return [f"lib{name}.a", f"{name}.h", *libraries]


def copy_checked(manifest_path: Path, folder: Path) -> Manifest:
    """Copy a module into an empty folder. Files that only a C program needs may have been left behind."""
    if manifest_path.suffix.lower() != ".json":
        raise InvalidArgument(f"{manifest_path} is not a module; give a module's folder: {_MAKE_ONE}")
    manifest = read_manifest(manifest_path)
    shutil.copyfile(manifest_path, folder / manifest.file_name)
    libraries = manifest.library_name, manifest.archive_name, manifest.pool_name
    for name, digest in manifest.files.items():
        source = manifest_path.with_name(name)
        if not source.is_file():
            continue
        (_link if name == manifest.weights_name else shutil.copy)(source, folder / name)
        # A library that is cut short, or is from another build than its manifest, would crash the process.
        if name in (*libraries, manifest.weights_name) and file_digest(folder / name) != digest:
            raise Error(f"{source} is damaged or is not the file that {manifest_path.name} describes; build it again")
    needed = [manifest.archive_name if manifest.is_static else manifest.library_name]
    for name in [*needed, manifest.weights_name] if manifest.weights_bytes else needed:
        if not (folder / name).exists():
            raise Error(f"{manifest_path.with_name(name)} is missing; build the module again")
    return manifest


def _link(source: Path, destination: Path) -> None:
    """Weights are mapped where they lie. A hard link, where there can be one, outlasts a later build too."""
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        try:
            destination.symlink_to(source.resolve())
        except OSError:  # on Windows that takes a privilege
            shutil.copy(source, destination)


def check_destination(folder: Path) -> None:
    """Say before a long build what would stop its last step."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InvalidArgument(f"cannot write into {folder}: {nearest} is not a folder; choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InvalidArgument(f"cannot write into {folder}: {nearest} is not writable; choose another place")


def module_files(name: str, toolchain: Toolchain, tvm_ffi: bool, external_weights: bool) -> list[str]:
    """Those that a build may write, as far as that is known before it."""
    target, system = toolchain.target, toolchain.system
    names = [f"{name}.h", f"lib{name}.a", *_shared_library_marks(name, system), f"{name}.json"]
    names += [f"lib{name}_tvm_ffi.so"] * tvm_ffi + [f"{name}.weights"] * external_weights
    names += web_marks(name) if target.architecture.runs_in_javascript else ()
    names += POOL_FILES if target.cpus and not system.is_freestanding else ()
    return [*dict.fromkeys(names)]


def _module_marks(name: str) -> dict[str, str]:
    """The files that are named after a module. The marks outlast `strip`, an editor and a lost manifest."""
    return {
        f"{name}.h": rf"#ifndef OPKILN_MODULE_{name}_H\s",
        f"lib{name}.a": rf"(?s)\A!<arch>.*?\0_?{name}_\w*workspace_bytes\0",
        **{file: mark for system in SYSTEMS.values() for file, mark in _shared_library_marks(name, system).items()},
        f"lib{name}_tvm_ffi.so": rf"(?s)\A.ELF.*?\0__tvm_ffi_{name}_\w*run\0",
        **web_marks(name),
        f"{name}.weights": rf"\A{MAGIC}",
        f"{name}.json": r'(?s)\A(?=.*?"format":)(?=.*?"variants":)(?=.*?"triple":)',
    }


def _shared_library_marks(name: str, system: System) -> dict[str, str]:
    starts = {system.shared_library: system.format.magic, system.import_library: "!<arch>"}
    symbol = rf"\0_?{name}_\w*workspace_bytes\0"
    marks = {file.format(name): rf"(?s)\A{start}.*?{symbol}" for file, start in starts.items() if file}
    if system.shared_library:
        marks[system.shared_library.format(f"{name}-pool")] = rf"(?s)\A{system.format.magic}.*?opkiln_pool_create\0"
    return marks


def check_module_place(folder: Path, name: str, file_names: Iterable[str]) -> None:
    """Refuse to write these files of a module over any that opkiln did not write."""
    recorded, marks = defaultdict(set), _module_marks(name)
    for path in _manifests_in(folder):
        with suppress(Error, OSError):  # not every such file is a manifest
            for file_name, digest in read_manifest(path).files.items():
                recorded[file_name].add(digest)
    for path in (folder / file_name for file_name in file_names):
        if path.name in POOL_FILES and path.is_file():
            if path.read_bytes() == c_file(path.name).encode():
                continue
            # The pool is source that users may adapt, which shows where a manifest says how it was.
            marks[path.name] = _NO_MARK if path.name in recorded else "opkiln_pool_parallel_for"
        if not (path.is_file() and path.name in recorded and file_digest(path) in recorded[path.name]):
            check_replaceable(path, marks.get(path.name, _NO_MARK))


def write_module(folder: Path, name: str, files: Sequence[Path], others: Mapping[Path, bytes]) -> None:
    """Copy a module's files into the folder, together with `others`, and remove what only an earlier build had."""
    names = [file.name for file in files]
    check_module_place(folder, name, names)
    with replacing([*(folder / file_name for file_name in names), *others]) as drafts:
        for file, draft in zip(files, drafts, strict=False):
            shutil.copy(file, draft)
        for content, draft in zip(others.values(), drafts[len(files) :], strict=True):
            draft.write_bytes(content)
    for file_name, mark in _module_marks(name).items():
        if file_name not in names and is_own(folder / file_name, mark):
            (folder / file_name).unlink()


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
