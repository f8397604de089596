"""The flash and the RAM that a microcontroller's module takes, measured on its objects."""

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from opkiln.codegen.emit.manifest import Footprint, Signature
from opkiln.codegen.program import Function
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import is_open, pinned

_NO_BITS, _WRITABLE, _ALLOCATED = 8, 1, 2  # a type and two flags of ELF's sections


def _sections(path: Path) -> Iterator[tuple[int, int, int]]:
    """The type, flags and size of each in a little-endian ELF32 file."""
    data = path.read_bytes()
    start, size, count = struct.unpack_from("<I10xHH", data, 32)
    return (struct.unpack_from("<4xII8xI", data, start + number * size) for number in range(count))


def _tensor_bytes(signature: Signature) -> int:
    """At their bounds. A tensor with no bound is its caller's affair."""
    bounds = {name: ends[1] for name, ends in (signature.bounds or {}).items()}
    sizes = (
        DType(port.dtype).bytes * math.prod(pinned(parsed(n), bounds) if isinstance(n, str) else n for n in port.shape)
        for port in signature.ports
    )
    return sum(size for size in sizes if not is_open(size))


def measured_footprint(
    objects: Sequence[Path], signatures: Sequence[Signature], functions: Sequence[Function], stack_bytes: int
) -> Footprint:
    """The RAM is that of the function which needs most."""
    sections = [section for path in objects for section in _sections(path) if section[1] & _ALLOCATED]
    flash = sum(size for kind, _, size in sections if kind != _NO_BITS)
    static = sum(size for _, flags, size in sections if flags & _WRITABLE)
    pairs = zip(signatures, functions, strict=True)
    signature, function = max(pairs, key=lambda pair: pair[0].workspace_bytes + _tensor_bytes(pair[0]))
    parts = signature.workspace_bytes, _tensor_bytes(signature), stack_bytes
    return Footprint(flash, sum(parts) + static, *parts, function.fullest_layers)


def check_ram(footprint: Footprint, ram_bytes: int) -> None:
    if footprint.ram_bytes <= ram_bytes:
        return
    around = footprint.ram_bytes - footprint.workspace_bytes
    if around > ram_bytes or not footprint.fullest_layers:
        culprit = f"the inputs, outputs and stack alone take {around:,} bytes"
    else:
        culprit = f"the layer {' with '.join(map(repr, footprint.fullest_layers))} does not fit"
    raise InvalidArgument(
        f"--ram {ram_bytes}: {culprit}. A call needs {footprint.ram_text}; "
        "allow that much, or make the model's tensors smaller, such as with --shape"
    )
