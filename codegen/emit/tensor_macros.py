"""The header's macros for each tensor. They go by position, as arguments do, so they outlast a change of model."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from opkiln.codegen.emit.interface import Entry
from opkiln.codegen.emit.text import c_type, comment, paragraphs
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import Size, c_expression


def tensor_macros(entry: Entry) -> list[str]:
    ports = zip(entry.tensor_variables, (*entry.inputs, *entry.outputs), strict=True)
    return paragraphs(*(_macros(f"{entry.prefix}_{variable}".upper(), port, entry) for variable, port in ports))


def _macros(prefix: str, port: Port, entry: Entry) -> list[str]:
    def define(suffix: str, value: Size) -> str:
        """A value that is known only at run time takes the function's dimensions."""
        if isinstance(value, int):
            return f"#define {prefix}_{suffix} {value}"
        return f"#define {prefix}_{suffix}({', '.join(entry.dim_variables)}) {value}"

    shape = [_value(size, entry.dims) for size in port.shape]
    strides = [_value(size, entry.dims) for size in port.strides or ()]
    elements = _span(shape, strides) if strides else _product(shape)
    return [
        comment(port.name),
        f"#define {prefix}_TYPE {c_type(port.dtype)}",
        define("ELEMENTS", elements),
        define("BYTES", _product([elements, np.dtype(port.dtype).itemsize])),
        define("RANK", len(shape)),
        *(define(f"DIM{axis}", size) for axis, size in enumerate(shape)),
        *(define(f"STRIDE{axis}", size) for axis, size in enumerate(strides)),
        *(f"#define {prefix}_{text}" for text in _quantization(port)),
    ]


def _value(size: Size, dims: Sequence[str]) -> Size:
    """A number, or a C expression in parentheses."""
    if not isinstance(size, str):
        return int(size)
    variable = "(int64_t)(dim{})"
    return f"({variable.format(dims.index(size)) if size in dims else c_expression(size, dims, variable)})"


def _product(sizes: Sequence[Size]) -> Size:
    number = math.prod(size for size in sizes if isinstance(size, int))
    terms = [size for size in sizes if isinstance(size, str)]
    if not terms or not number:
        return number
    terms += [str(number)] if number > 1 else []
    return terms[0] if len(terms) == 1 else f"({' * '.join(terms)})"


def _span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements lie from the first to the last, gaps included."""
    if 0 in shape:
        return 0
    lasts = [size - 1 if isinstance(size, int) else f"({size} - 1)" for size in shape]
    steps = [_product(pair) for pair in zip(lasts, strides, strict=True)]
    number = 1 + sum(step for step in steps if isinstance(step, int))
    terms, open_sizes = ([size for size in sizes if isinstance(size, str)] for sizes in (steps, shape))
    if not terms and not open_sizes:
        return number
    total = " + ".join([*terms, str(number)])
    return f"({' && '.join(f'{size} > 0' for size in open_sizes)} ? {total} : 0)" if open_sizes else f"({total})"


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
