"""Calling a CUDA module's shared library in this process."""

import ctypes
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.status import Status, describe_status
from opkiln.errors import Error
from opkiln.runtime.arguments import Arguments, check_status
from opkiln.runtime.native import Context, run_function
from opkiln.targets.cuda_driver import Stream, open_device
from opkiln.targets.runners.jobs import byte_span

_POISON = 0xFF  # makes floats NaN


class GpuLibrary:
    """Calls take turns, since they share one stream and its buffers on each device."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        open_device()  # its errors say more than the library's
        self.manifest = manifest
        try:
            self.code = ctypes.CDLL(str(folder / manifest.library_name))
        except OSError as error:
            raise Error(f"cannot load {manifest.library_name}, built for {manifest.triple}: {error}") from error
        self._streams: dict[int, Stream] = {}
        self._lock = threading.Lock()

    @contextmanager
    def stream(self, ordinal: int = 0) -> Iterator[Stream]:
        device = open_device(ordinal)
        with self._lock, device.current():
            if ordinal not in self._streams:
                self._streams[ordinal] = Stream(device)
                weakref.finalize(self, self._streams[ordinal].close).atexit = False
            yield self._streams[ordinal]

    def call(self, signature: Signature, arguments: Arguments, threads: int) -> int:
        with self.stream() as stream:
            StagedCall(self, stream, signature, arguments).run()
        return Status.OK


class StagedCall:
    """A call whose tensors are on the device. It raises where the C function returns a status.

    `in_place` has the addresses of tensors that are there already, by argument number; their arrays give only a
    layout. The others are copied, to `shift` elements past an aligned address.
    """

    def __init__(
        self,
        library: GpuLibrary,
        stream: Stream,
        signature: Signature,
        arguments: Arguments,
        in_place: Mapping[int, int] | None = None,
        shift: int = 0,
    ) -> None:
        self._library, self._stream, self._signature = library, stream, signature
        self._outputs: list[tuple[int, np.ndarray]] = []
        addresses = dict(in_place or {})
        for number, array in enumerate([*arguments.inputs, *arguments.outputs]):
            if number not in addresses:
                is_state = signature.ports[number].role == "state"
                skipped = 0 if is_state else shift * array.itemsize
                addresses[number] = stream.buffer(number, skipped + byte_span(array)) + skipped
                if number < len(arguments.inputs) or is_state:
                    stream.upload(addresses[number], array.ctypes.data, byte_span(array))
                if number >= len(arguments.inputs):
                    self._outputs.append((addresses[number], array))
        self._workspace_bytes = signature.workspace_for(1, arguments.dims)
        self._workspace = stream.buffer("workspace", self._workspace_bytes)
        self._context = Context(ctypes.sizeof(Context), 1, None, None, stream.handle)
        self._values = (*(addresses[number] for number in sorted(addresses)), *arguments.dims, self._workspace)
        self._run = run_function(library.code, signature)

    def poison(self) -> None:
        """Fill outputs and workspace, so that a missed write cannot pass on the last call's results."""
        self._stream.fill(self._workspace, _POISON, self._workspace_bytes)
        for address, array in self._outputs[: -1 if self._signature.states else None]:
            self._stream.fill(address, _POISON, byte_span(array))

    @property
    def can_be_captured(self) -> bool:
        return not self._signature.waits

    def enqueue(self) -> None:
        self._check(self._run(*self._values, self._context))

    def finish(self) -> None:
        """Wait for the device, and copy the outputs back."""
        wait = self._library.code[f"{self._signature.symbol.removesuffix('_run')}_wait"]
        self._check(wait(ctypes.c_void_p(self._workspace), ctypes.byref(self._context)))
        for address, array in self._outputs:
            if array.size:  # through a buffer of our own, as the gaps between strided rows are the caller's
                data = self._stream.download(address, byte_span(array))
                array[...] = np.ndarray(array.shape, array.dtype, data, strides=array.strides)

    def run(self) -> None:
        self.enqueue()
        self.finish()

    def _check(self, status: int) -> None:
        if status in (Status.UNSUPPORTED_MACHINE, Status.DEVICE_ERROR):
            last_error = self._library.code[f"{self._library.manifest.name}_last_error"]
            last_error.restype = ctypes.c_char_p
            raise Error(f"{self._signature.symbol} returned {describe_status(status)}: {last_error().decode()}")
        check_status(self._signature, status)
