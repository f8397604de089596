"""A TFLite file's subgraphs as plain records, in the file's own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opkiln.codegen.graph import Quant
from opkiln.schedules.sizes import Shape

OMITTED = -1  # the tensor index of an optional input that is left out


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    shape: Shape
    dtype: str  # the schema's name in lower case, which is numpy's where numpy has the type
    quant: Quant | None = None
    data: np.ndarray | None = field(default=None, repr=False)
    signature: Shape | None = None  # the shape with -1 for each open dimension
    is_variable: bool = False
    has_other_quantization: bool = False  # than by tensor or by channel


@dataclass(frozen=True)
class FileOperator:
    kind: str  # a builtin's name, such as CONV_2D, or a custom operator's
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options_table: str = ""  # such as Conv2DOptions
    options: Mapping[str, Any] = field(default_factory=dict)  # by the schema package's names, such as StrideW
    custom_options: bytes | None = None  # None for a builtin
    intermediates: tuple[int, ...] = ()  # tensors that only hold the scales of its inner values
    bodies: Mapping[str, "FileModel"] = field(default_factory=dict)  # by the option that names each


@dataclass(frozen=True)
class FileModel:
    """A subgraph, with the signature that leads to it if there is one."""

    tensors: list[FileTensor]
    operators: list[FileOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    key: str = ""  # the signature's name
    input_names: Mapping[str, int] = field(default_factory=dict)  # the signature's, with their tensors
    output_names: Mapping[str, int] = field(default_factory=dict)
    subgraph: int = 0  # its place in the file that it was read from
