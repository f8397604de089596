"""Running a CUDA module on PyTorch's, CuPy's or any other DLPack tensors, where they lie."""

import ctypes
import itertools
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.codegen.emit.manifest import Signature
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import Outputs, bind, by_own_names
from opkiln.runtime.cuda import GpuLibrary, StagedCall
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import spanned
from opkiln.targets.runners.jobs import byte_span

_CUDA_MEMORY = (2, 13)  # plain and managed
_TYPES = {(dtype.dlpack_code, dtype.bits, 1): dtype for dtype in DType}  # with one lane


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_MEMORY


def any_on_gpu(*groups: object) -> bool:
    return any(_is_on_gpu(value) for group in groups if isinstance(group, Mapping) for value in group.values())


@dataclass(frozen=True)
class _Borrowed:
    """The capsule is never consumed, so dropping it gives the tensor back to its owner."""

    capsule: Any
    address: int
    layout: np.ndarray  # host memory that is never touched, so that `bind` checks it like any array


def _borrow(what: str, value: Any, stream: int) -> _Borrowed:
    """The owner makes the stream wait for its own work on the tensor."""
    try:
        capsule = value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"{what} cannot be shared through DLPack: {error}") from error
    tensor = tensor_in(capsule)
    if (known := _TYPES.get((tensor.type_code, tensor.bits, tensor.lanes))) is None:
        raise InvalidArgument(f"{what} has the type {getattr(value, 'dtype', '?')}, which no module takes; convert it")
    dtype = known.numpy
    shape, address = tensor.shape[: tensor.ndim], (tensor.data or 0) + tensor.byte_offset
    if not tensor.strides or 0 in shape:
        return _Borrowed(capsule, address, np.empty(shape, dtype))
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, tensor.strides[: tensor.ndim], strict=True)]
    if min(strides, default=0) < 0 or address % dtype.itemsize:
        raise _not_in_layout(what)
    memory = np.empty(spanned(shape, strides), dtype)
    return _Borrowed(capsule, address, np.ndarray(shape, dtype, memory, strides=[s * dtype.itemsize for s in strides]))


def _not_in_layout(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} is used where it lies, so it must have the module's layout; make it contiguous")


def _new_tensor(like: Any, layout: np.ndarray) -> Any:
    """From the library and on the device of `like`. Only rows can be strided."""
    library = sys.modules[type(like).__module__.partition(".")[0]]
    if not hasattr(library, "empty"):
        raise InvalidArgument(f"cannot make {library.__name__} tensors for the outputs; pass them all as out=")
    padded = layout.ndim > 1 and not layout.flags.c_contiguous
    shape = (*layout.shape[:-1], layout.strides[-2] // layout.itemsize) if padded else layout.shape
    is_cupy = library.__name__ == "cupy"  # it allocates on its current device
    with like.device if is_cupy else nullcontext():
        dtype, place = (layout.dtype, {}) if is_cupy else (getattr(library, layout.dtype.name), {"device": like.device})
        tensor = library.empty(shape, dtype=dtype, **place)
    return tensor[..., : layout.shape[-1]] if padded else tensor


def run_in_place(
    library: GpuLibrary, signature: Signature, inputs: Mapping[str, Any], out: Mapping[str, Any]
) -> dict[str, Any]:
    """Other values are copied. Outputs that `out` lacks are of the same kind as the first tensor on the GPU."""
    inputs = by_own_names("input", inputs, signature.inputs, all_needed=True)
    out = by_own_names("output", out, signature.outputs, all_needed=False)
    labels = [f"input {port.name!r}" for port in signature.inputs] + [f"out[{p.name!r}]" for p in signature.outputs]
    values = [inputs[port.name] for port in signature.inputs] + [out.get(port.name) for port in signature.outputs]
    shared = {number: value for number, value in enumerate(values) if _is_on_gpu(value)}
    ordinals = sorted({int(value.__dlpack_device__()[1]) for value in shared.values()})
    if len(ordinals) > 1:
        raise InvalidArgument(f"the tensors lie on the GPUs {ordinals}; move them all to one")
    count = len(signature.inputs)
    with library.stream(ordinals[0]) as stream:
        borrowed = {number: _borrow(labels[number], value, stream.handle) for number, value in shared.items()}
        layouts = [borrowed[number].layout if number in borrowed else value for number, value in enumerate(values)]
        arguments = bind(
            signature,
            {port.name: layout for port, layout in zip(signature.inputs, layouts, strict=False)},
            {port.name: y for port, y in zip(signature.outputs, layouts[count:], strict=True) if port.name in out},
        )
        for number, array in enumerate([*arguments.inputs, *arguments.outputs]):
            if values[number] is None:
                values[number] = _new_tensor(next(iter(shared.values())), array)
                borrowed[number] = _borrow(labels[number], values[number], stream.handle)
            elif number in borrowed and array is not borrowed[number].layout:
                raise _not_in_layout(labels[number])
        _check_overlap(borrowed, labels, count)
        StagedCall(library, stream, signature, arguments, {n: tensor.address for n, tensor in borrowed.items()}).run()
    return Outputs.of(signature.outputs, values[count:])


def _check_overlap(borrowed: Mapping[int, _Borrowed], labels: list[str], first_output: int) -> None:
    for earlier, later in itertools.combinations(sorted(borrowed), 2):
        pair = borrowed[earlier], borrowed[later]
        start, end = max(t.address for t in pair), min(t.address + byte_span(t.layout) for t in pair)
        if later >= first_output and start < end:
            raise InvalidArgument(f"{labels[later]} overlaps {labels[earlier]}; each output needs memory of its own")
