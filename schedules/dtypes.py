"""The data types. Each equals its numpy name, so numpy, TVM and JSON take it as it is."""

from __future__ import annotations

from enum import StrEnum
from importlib import import_module
from typing import Any, Literal

import numpy as np

from opkiln.errors import Error

Kind = Literal["float", "signed", "unsigned", "bool"]


def _teach_numpy() -> None:
    """Only when it is needed, since other modules load and run with numpy alone."""
    try:
        import_module("ml_dtypes")
    except ImportError:
        raise Error("numpy knows bfloat16 only with the package ml_dtypes; run 'pip install ml_dtypes'") from None


class DType(StrEnum):
    kind: Kind
    bits: int
    c_name: str

    float16 = "float16", "float", 16, "uint16_t"  # C99 has no such type, so callers pass the bits
    bfloat16 = "bfloat16", "float", 16, "uint16_t"
    float32 = "float32", "float", 32, "float"
    float64 = "float64", "float", 64, "double"
    int8 = "int8", "signed", 8, "int8_t"
    int16 = "int16", "signed", 16, "int16_t"
    int32 = "int32", "signed", 32, "int32_t"
    int64 = "int64", "signed", 64, "int64_t"
    uint8 = "uint8", "unsigned", 8, "uint8_t"
    uint16 = "uint16", "unsigned", 16, "uint16_t"
    uint32 = "uint32", "unsigned", 32, "uint32_t"
    uint64 = "uint64", "unsigned", 64, "uint64_t"
    bool_ = "bool", "bool", 8, "uint8_t"

    def __new__(cls, name: str, *facts: Any) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        member.kind, member.bits, member.c_name = facts
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def of(cls, expression: Any) -> DType:
        """Of a TVM expression, or of each of its lanes."""
        return cls(str(expression.ty.dtype).partition("x")[0])

    @classmethod
    def of_array(cls, array: np.ndarray) -> DType:
        """numpy's own `kind` does not know the floats that other packages add to it."""
        return cls(array.dtype.name)

    @property
    def numpy(self) -> np.dtype:
        if self is DType.bfloat16:
            _teach_numpy()
        return np.dtype(self.value)

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def dlpack_code(self) -> int:
        """With `bits`, how DLPack names it."""
        return 4 if self is DType.bfloat16 else {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}[self.kind]

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_byte(self) -> bool:
        return self.is_integer and self.bits == 8

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value, which for floats are the infinities."""
        if self.is_float:
            return -np.inf, np.inf
        return (0, 1) if self.kind == "bool" else (np.iinfo(self.numpy).min, np.iinfo(self.numpy).max)

    @property
    def stored(self) -> DType:
        """The type in which kernels load and store it."""
        return {DType.bool_: DType.uint8, DType.bfloat16: DType.uint16}.get(self, self)
