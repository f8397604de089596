"""The header's macros for each tensor. They go by position, as arguments do, so they outlast a change of model."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from opkiln.codegen.emit.interface import c_size, dim_variables, is_given, tensor_variables
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.emit.text import comment, paragraphs
from opkiln.codegen.program import Port
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import Size, covering, is_open, pinned, spanned


def tensor_macros(signature: Signature) -> list[str]:
    ports = zip(tensor_variables(signature), signature.ports, strict=True)
    return paragraphs(
        *(
            _macros(f"{signature.prefix}_{variable}".upper(), port, signature)
            for variable, port in ports
            if port.role != "state"
        )
    )


def _macros(prefix: str, port: Port, signature: Signature) -> list[str]:
    def define(suffix: str, value: int | str) -> str:
        """A value that is known only at run time takes the function's dimensions."""
        if isinstance(value, int):
            return f"#define {prefix}_{suffix} {value}"
        return f"#define {prefix}_{suffix}({', '.join(dim_variables(signature))}) {value}"

    shape, strides = ([parsed(size, signature.dims) for size in sizes or ()] for sizes in (port.shape, port.strides))
    shape = [n if is_given(signature, n) else covering(pinned(n, signature.bounded), signature.dims) for n in shape]
    elements, factors = math.prod(shape), []
    if strides and elements:
        elements = spanned(shape, strides)
        factors = [size for size in shape if is_open(size)]
    return [
        comment(port.name),
        f"#define {prefix}_TYPE {DType(port.dtype).c_name}",
        define("ELEMENTS", _value(elements, signature, factors)),
        define("BYTES", _value(elements * DType(port.dtype).bytes, signature, factors)),
        define("RANK", len(shape)),
        *(define(f"DIM{axis}", _value(size, signature)) for axis, size in enumerate(shape)),
        *(define(f"STRIDE{axis}", _value(size, signature)) for axis, size in enumerate(strides)),
        *(f"#define {prefix}_{text}" for text in _quantization(port)),
    ]


def _value(size: Size, signature: Signature, unless_zero: Sequence[Size] = ()) -> int | str:
    """A number, or a C expression in parentheses."""

    def text(size: Size) -> str:
        return c_size(signature, size, "(int64_t)(dim{})")

    if unless_zero:
        return f"({' && '.join(f'{text(each)} > 0' for each in unless_zero)} ? {text(size)} : 0)"
    return f"({text(size)})" if is_open(size) else size


def _quantization(port: Port) -> list[str]:
    """Lists have other names than single values, so a program for the one does not compile with the other."""
    if port.scale is None:
        return []
    if isinstance(port.scale, tuple):
        zero_points = np.broadcast_to(port.zero_point or 0, len(port.scale))
        return [f"SCALES {_listed(map(_float, port.scale))}", f"ZERO_POINTS {_listed(map(str, zero_points))}"]
    return [f"SCALE {_float(port.scale)}", f"ZERO_POINT ({port.zero_point or 0})"]


def _float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def _listed(values: Iterable[str]) -> str:
    return f"{{{', '.join(values)}}}"
