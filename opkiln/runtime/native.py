"""Calling a module's shared library in this process."""

import _ctypes
import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.pool import pool_library
from opkiln.codegen.status import describe_status
from opkiln.errors import Error, MissingTool
from opkiln.runtime.arguments import Arguments
from opkiln.runtime.cache import load_library, shared_copy
from opkiln.runtime.state import aligned_bytes
from opkiln.targets.processes import register_at_fork
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

_UNLOAD = getattr(_ctypes, "dlclose", None) or vars(_ctypes)["FreeLibrary"]


class Context(ctypes.Structure):
    """C's `opkiln_context`."""

    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("threads", ctypes.c_int32),
        ("parallel_for", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
    )


class NativeLibrary:
    """The folder must be this object's alone: the dynamic loader answers a path that it knows with the old code."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._manifest, self._pool_path = manifest, folder / manifest.pool_name
        self._spare_workspace: dict[str, np.ndarray] = {}  # popping is atomic
        try:
            self._library = _opened(folder / manifest.library_name, manifest)
            self._functions = {each.symbol: run_function(self._library, each) for each in manifest.functions}
            self.supported = bool(self._library[manifest.supported_symbol]())
        except (OSError, AttributeError) as error:
            raise Error(
                f"cannot load {manifest.library_name}, built for {manifest.triple}: {error}; "
                "build it with this machine's compiler, and set TMPDIR if the temporary folder is mounted noexec"
            ) from error
        weakref.finalize(self, _UNLOAD, self._library._handle).atexit = False
        self._weights = self._set_weights(folder / manifest.weights_name) if manifest.weights_bytes else None

    def _set_weights(self, path: Path) -> np.ndarray:
        """The mapped file, which must last as long as the library."""
        weights, function = _mapped(path), self._library[self._manifest.weights_symbol]
        if status := function(ctypes.c_void_p(weights.ctypes.data), ctypes.c_size_t(weights.size)):
            raise Error(f"{path.name} is refused with {describe_status(status)}; build the module again")
        return weights

    def call(self, signature: Signature, arguments: Arguments, threads: int) -> int:
        with self.prepared(signature, arguments, threads) as call:
            return call()

    @contextmanager
    def prepared(self, signature: Signature, arguments: Arguments, threads: int = 1) -> Iterator[Callable[[], int]]:
        """The bare C call, with its workspace and threads ready. It returns the status, and may be repeated."""
        if not self.supported:
            raise Error(
                f"this processor lacks instructions of the target {self._manifest.target}; "
                "build for host, or for x86-64 or arm64, which choose at run time"
            )
        function = self._functions[signature.symbol]
        tensors = [array.ctypes.data for array in (*arguments.inputs, *arguments.outputs)]
        size = signature.workspace_for(threads, dims := arguments.dims)
        pool = _POOLS.borrowed(threads if self._manifest.uses_threads else 1, self._pool_path)
        with pool as context, self._workspace(size) as workspace:
            values = (*tensors, *dims, workspace.ctypes.data, context)
            yield lambda: function(*values)

    @contextmanager
    def _workspace(self, size: int) -> Iterator[np.ndarray]:
        """The last call's if it is free and as large, since fresh pages cost a fault each."""
        workspace = self._spare_workspace.pop("spare", None)
        workspace = aligned_bytes(size) if workspace is None or workspace.size < size else workspace
        yield workspace
        self._spare_workspace["spare"] = workspace


def _opened(path: Path, manifest: Manifest) -> ctypes.CDLL:
    """Modules that open one file share its variables too, so one with external weights or timers stays apart."""
    if not (manifest.weights_bytes or manifest.timers):
        with suppress(OSError):  # the cache's folder allows no programs, or has just been emptied
            return ctypes.CDLL(str(shared_copy(path)))
    return ctypes.CDLL(str(path))


def _mapped(path: Path) -> np.ndarray:
    """A link is to the user's own file, which every process maps already."""
    if not path.is_symlink() and path.stat().st_nlink == 1:
        with suppress(OSError):
            return np.memmap(shared_copy(path), mode="r")
    return np.memmap(path, mode="r")


def run_function(library: ctypes.CDLL, signature: Signature) -> Callable[..., int]:
    function = library[signature.symbol]
    tensors = [ctypes.c_void_p] * (len(signature.inputs) + len(signature.outputs))
    function.argtypes = [*tensors, *[ctypes.c_int64] * len(signature.dims), ctypes.c_void_p, ctypes.POINTER(Context)]
    function.restype = ctypes.c_int32
    return function


class _Pools:
    """Thread pools, kept for the next call. Each serves one call at a time, so Python's threads do not queue."""

    def __init__(self) -> None:
        self._forget()
        register_at_fork(after_in_child=self._forget)  # a child has none of the threads

    def _forget(self) -> None:
        self._idle: dict[int, list[Context]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def borrowed(self, threads: int, library: Path) -> Iterator[Context | None]:
        if threads == 1:
            yield None
            return
        with self._lock:
            context = self._idle[threads].pop() if self._idle[threads] else _new_context(threads, library)
        try:
            yield context
        finally:
            self._idle[threads].append(context)


def _new_context(threads: int, path: Path) -> Context:
    library = _loaded_pool(path.read_bytes() if path.exists() else _compiled_pool())
    pool = library.opkiln_pool_create(threads)
    if not pool:
        raise Error(f"the system cannot start {threads} threads; ask for fewer")
    return Context(
        ctypes.sizeof(Context), threads, ctypes.cast(library.opkiln_pool_parallel_for, ctypes.c_void_p), pool
    )


def _compiled_pool() -> bytes:
    """For a module whose folder has none."""
    try:
        return pool_library(Toolchain.find(resolve_target("host")))
    except MissingTool as error:
        raise MissingTool(f"the module has no thread pool; build it again, or install a compiler: {error}") from None


@cache
def _loaded_pool(content: bytes) -> ctypes.CDLL:
    """It outlasts the module that brought it, as its threads do."""
    library = load_library(content)
    library.opkiln_pool_create.restype = ctypes.c_void_p
    return library


_POOLS = _Pools()
