"""Running a core operator on numpy arrays, through the one library that serves its type."""

import ctypes
import platform
import tempfile
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.arguments import aligned_bytes
from opkiln.cache import cached_library
from opkiln.codegen.emit.status import Status, describe_status
from opkiln.codegen.graph import MAX_ELEMENTS
from opkiln.codegen.operators import Operator
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Port
from opkiln.errors import Error, InvalidArgument
from opkiln.targets.table import resolve_target

_MODULE = "ops"
_Workspace = ctypes.c_char * (2 * WORKSPACE_ALIGNMENT)  # holds one aligned line, which is all that a set-up needs
_LINE_UP_FROM = 1 << 16  # bytes of output from which stores that straddle cache lines cost more than aligning does
_libraries: dict[tuple[str, str], ctypes.CDLL] = {}


def _library(operator: Operator) -> ctypes.CDLL:
    kind = operator.op, operator.dtype
    if kind not in _libraries:
        key = f"{resolve_target('host')} {platform.libc_ver()}"
        _libraries[kind] = cached_library("-".join(kind), key, lambda: _compile(operator))
    return _libraries[kind]


def _compile(operator: Operator) -> bytes:
    from opkiln.codegen.compiler import compile_program
    from opkiln.codegen.settings import Settings

    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        manifest = compile_program(operator.general_functions, Settings(_MODULE, resolve_target("host")), Path(folder))
        return Path(folder, manifest.library_name).read_bytes()


def address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a third of the cost of `array.ctypes`
    except (TypeError, ValueError):  # read-only, strided or empty
        return array.ctypes.data


class Plan:
    """An operator's C calls, with all but the arrays' addresses worked out."""

    def __init__(self, operator: Operator) -> None:
        self.operator, self.outputs = operator, operator.outputs
        self._constants = operator.constants()
        self._constant_addresses = [address(constant) for constant in self._constants]
        self._makers = [_maker(port) for port in self.outputs]
        starts = {"input": 0, "output": len(operator.inputs), "constant": len(operator.inputs) + len(self.outputs)}
        self._calls = []
        for call in operator.general_calls():
            function = _library(operator)[f"{_MODULE}_form{call.function}_run"]
            pointers, dims = [ctypes.c_void_p] * len(call.pointers), [ctypes.c_int64] * len(call.dims)
            function.argtypes = [*pointers, *dims, ctypes.c_void_p, ctypes.c_void_p]
            self._calls.append((function, [starts[p.space] + p.index for p in call.pointers], call.dims))

    def new_output(self, index: int = 0) -> np.ndarray:
        return self._makers[index]()

    def call(self, addresses: list[int]) -> None:
        """On the inputs and then the outputs, each in its port's layout."""
        addresses, memory = addresses + self._constant_addresses, _Workspace()
        workspace = -(-ctypes.addressof(memory) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        for function, places, dims in self._calls:
            if status := function(*[addresses[place] for place in places], *dims, workspace, None):
                kind = InvalidArgument if status == Status.BAD_ARGUMENT else Error
                raise kind(f"{self.operator.op} returned {describe_status(status)}")

    def run(self, inputs: Sequence[np.ndarray], outs: Sequence[Any] | None, scalars: Sequence[int] = ()) -> list[Any]:
        """`scalars` are the addresses of further inputs. An output that C cannot write in place is copied there."""
        if outs is None:
            results = [make() for make in self._makers]
            self.call([*map(address, inputs), *scalars, *map(address, results)])
            return results
        results = [self._destination(i, out, inputs) for i, out in enumerate(outs)]
        self.call([*map(address, inputs), *scalars, *map(address, results)])
        for out, result in zip(outs, results, strict=True):
            if out is not None and out is not result:
                out[...] = result
        return [result if out is None else out for out, result in zip(outs, results, strict=True)]

    def _destination(self, index: int, out: Any, inputs: Sequence[np.ndarray]) -> np.ndarray:
        port = self.outputs[index]
        if out is None:
            return self.new_output(index)
        check_out(out, port.dtype)
        if out.shape != port.shape:
            raise InvalidArgument(f"out has the shape {out.shape}, and must have {port.shape}")
        flags = out.flags
        fits = flags.c_contiguous if port.strides is None else row_stride(out) == port.strides[-2]
        if fits and flags.aligned and out.dtype.isnative and not any(np.may_share_memory(out, x) for x in inputs):
            return out
        return self.new_output(index)


def _maker(port: Port) -> Callable[[], np.ndarray]:
    shape, dtype = tuple(map(int, port.shape)), np.dtype(port.dtype)
    if port.strides is not None:
        strides = [int(stride) * dtype.itemsize for stride in port.strides]
        return lambda: np.ndarray(shape, dtype, np.zeros(shape[0] * strides[0], np.uint8), strides=strides)
    if (size := int(np.prod(shape)) * dtype.itemsize) >= _LINE_UP_FROM:
        return lambda: np.ndarray(shape, dtype, aligned_bytes(size))
    return lambda: np.empty(shape, dtype)


def plan(kind: type[Operator], dtype: np.dtype, shape: tuple[int, ...], **keywords: Any) -> Plan:
    """Recent plans are remembered, since checking keywords takes longer than a small call."""
    try:
        return _remembered(kind, dtype, shape, **keywords)
    except TypeError:  # an unhashable keyword: an array of one number, or a mistake that the operator will name
        plain = {name: number(value) for name, value in keywords.items()}
        return _remembered.__wrapped__(kind, dtype, shape, **plain)


@lru_cache(maxsize=1024, typed=True)
def _remembered(kind: type[Operator], dtype: np.dtype, shape: tuple[int, ...], **keywords: Any) -> Plan:
    return Plan(kind(dtype=dtype.name, shape=shape, **keywords))


def number(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def check_out(out: Any, dtype: str) -> None:
    if not isinstance(out, np.ndarray) or (out.dtype != dtype and out.dtype.name != dtype):
        found = out.dtype if isinstance(out, np.ndarray) else type(out).__name__
        raise InvalidArgument(f"out must be a numpy array of {dtype}, not {found}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only; pass a writable array")


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} is no array: {error}") from None


def dense(name: str, value: Any) -> np.ndarray:
    """An array as C reads it. It is a copy only if the given one is strided, misaligned or of the other byte order."""
    array = as_array(name, value)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def row_stride(array: np.ndarray) -> int | None:
    """How many elements apart the runs of the last axis lie, if they are contiguous and evenly spaced."""
    if array.flags.c_contiguous:
        return array.shape[-1] if array.ndim else 1
    channels, item = array.shape[-1], array.itemsize
    axes = [(size, stride) for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1]
    if not axes or (channels > 1 and array.strides[-1] != item):
        return None
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
    stride, misfit = divmod(axes[-1][1], item)
    fits = channels <= stride and array.size // channels * stride <= MAX_ELEMENTS
    return stride if even and fits and not misfit else None
