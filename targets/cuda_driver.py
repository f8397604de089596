"""The few calls of NVIDIA's driver that running and timing a module take. They need no toolkit."""

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from opkiln.errors import Error, InvalidArgument

LIBRARY = "libcuda.so.1"

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_NON_BLOCKING = 1
_CAPTURE_THREAD_LOCAL = 1
_NO_DRIVER = "install NVIDIA's driver, or carry the module to a machine that has a GPU"

_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphDestroy": (c_void_p,),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}


class NoGpu(Error):
    """This machine has no driver, or no device."""


class Libcuda:
    def __init__(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path)
            self._functions = {name: library[name] for name in _PARAMETERS}
        except OSError as error:
            raise NoGpu(f"no NVIDIA driver is installed ({error}); {_NO_DRIVER}") from error
        except AttributeError as error:
            raise NoGpu(f"the NVIDIA driver is too old ({error}); install one for CUDA 12 or newer") from error
        for name, parameters in _PARAMETERS.items():
            self._functions[name].argtypes = parameters
        result = self.attempt("cuInit", 0)
        if result == _STUB_LIBRARY:
            raise NoGpu(f"no NVIDIA driver is installed ({path} is the toolkit's stub); {_NO_DRIVER}")
        if result not in (0, _NO_DEVICE):
            raise NoGpu(f"the NVIDIA driver does not start: {self._explained(result)}; see what nvidia-smi says")
        self.device_count = 0 if result else self.made("cuDeviceGetCount")
        if not self.device_count:
            raise NoGpu("the NVIDIA driver finds no GPU; see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES")

    def attempt(self, name: str, *arguments: Any) -> int:
        """For cleaning up, where a second error would hide the first."""
        return self._functions[name](*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        if result := self.attempt(name, *arguments):
            raise Error(f"the GPU reported an error in {name}: {self._explained(result)}")

    def made(self, name: str, *arguments: Any) -> Any:
        """What a call writes through its first parameter."""
        result = _PARAMETERS[name][0]._type_()
        self.call(name, result, *arguments)
        return result.value

    def _explained(self, result: int) -> str:
        text = c_char_p()
        self.attempt("cuGetErrorString", result, text)
        return text.value.decode() if text.value else f"error {result}"


class Device:
    """A GPU's primary context, which the CUDA runtime, PyTorch and CuPy use too."""

    def __init__(self, driver: Libcuda, ordinal: int) -> None:
        if not 0 <= ordinal < driver.device_count:
            raise InvalidArgument(f"there is no GPU {ordinal}; the driver finds {driver.device_count}")
        handle, name = driver.made("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self.driver, self.name = driver, name.value.decode()
        self._context = driver.made("cuDevicePrimaryCtxRetain", handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """All work on the device happens within this."""
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.attempt("cuCtxPopCurrent_v2", c_void_p())

    def has_faulted(self) -> bool:
        """After a kernel's fault, every call of this process fails with the same error."""
        try:
            with self.current():
                self.driver.call("cuStreamSynchronize", None)
        except Error:
            return True
        return False


def open_device(ordinal: int = 0) -> Device:
    return _device(LIBRARY, ordinal)


@cache
def _device(library: str, ordinal: int) -> Device:
    return Device(Libcuda(library), ordinal)


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collected module or tensor frees device memory, which would void a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Stream:
    """A queue of work with named buffers, which it keeps for the next call. Its device must be current."""

    def __init__(self, device: Device) -> None:
        self.device, self._driver = device, device.driver
        self.handle: int = self._driver.made("cuStreamCreate", _NON_BLOCKING)
        self._buffers: dict[object, tuple[int, int]] = {}

    def buffer(self, name: object, size: int) -> int:
        """Its size is exact, so that a sanitizer sees any access past it. An empty one is NULL."""
        if name in self._buffers and self._buffers[name][1] != size:
            self._driver.call("cuMemFree_v2", self._buffers.pop(name)[0])
        if size and name not in self._buffers:
            self._buffers[name] = self._driver.made("cuMemAlloc_v2", size), size
        return self._buffers[name][0] if size else 0

    def upload(self, address: int, source: int, size: int) -> None:
        if size:
            self._driver.call("cuMemcpyHtoDAsync_v2", address, source, size, self.handle)

    def download(self, address: int, size: int) -> np.ndarray:
        """The bytes, once all earlier work is done."""
        data = np.empty(size, np.uint8)
        if size:
            self._driver.call("cuMemcpyDtoHAsync_v2", data.ctypes.data, address, size, self.handle)
        self._driver.call("cuStreamSynchronize", self.handle)
        return data

    def copy(self, address: int, source: int, size: int) -> None:
        self._driver.call("cuMemcpyDtoDAsync_v2", address, source, size, self.handle)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._driver.call("cuMemsetD8Async", address, byte, size, self.handle)

    @contextmanager
    def captured(self, enqueue: Callable[[], object]) -> Iterator[Callable[[], None]]:
        """What `enqueue` does, as a function that replays a CUDA graph."""
        driver, graph = self._driver, c_void_p()
        with ExitStack() as cleanup:
            with _without_collection():
                driver.call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_THREAD_LOCAL)
                try:
                    enqueue()
                except BaseException:
                    driver.attempt("cuStreamEndCapture", self.handle, graph)
                    raise
                driver.call("cuStreamEndCapture", self.handle, graph)
            cleanup.callback(driver.attempt, "cuGraphDestroy", graph)
            executable = driver.made("cuGraphInstantiateWithFlags", graph, 0)
            cleanup.callback(driver.attempt, "cuGraphExecDestroy", executable)
            yield lambda: driver.call("cuGraphLaunch", executable, self.handle)

    def seconds(self, enqueue: Callable[[], object], count: int) -> float:
        """The mean time of `count` runs in a row, between two CUDA events."""
        driver = self._driver
        with ExitStack() as cleanup:
            start, end = events = [driver.made("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                cleanup.callback(driver.attempt, "cuEventDestroy_v2", event)
            enqueue()  # the device is busy with this while the host gets ahead of it
            driver.call("cuEventRecord", start, self.handle)
            for _ in range(count):
                enqueue()
            driver.call("cuEventRecord", end, self.handle)
            driver.call("cuEventSynchronize", end)
            return driver.made("cuEventElapsedTime", start, end) / 1e3 / count

    def close(self) -> None:
        with self.device.current():
            for address, _ in self._buffers.values():
                self._driver.attempt("cuMemFree_v2", address)
            self._driver.attempt("cuStreamDestroy_v2", self.handle)
