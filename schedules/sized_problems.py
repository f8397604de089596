"""Workloads whose extents and strides are run-time arguments, so that one kernel serves every size.

A kernel takes a pointer for each operand, the output pointer, and an int64 for each of its workload's `sizes`. Strides
count elements. Any extent may be 0, except a column sum's `rows`. No operand spans 2^31 elements or more.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opkiln.schedules.kernel import Family, Tasks
from opkiln.schedules.problems import Formula


@dataclass(frozen=True)
class Operand:
    """A formula gets an element of "rows", the only element of a "uniform", and a `Reader` of a 256-entry "table"."""

    dtype: str
    kind: Literal["rows", "uniform", "table"]


@dataclass(frozen=True)
class SizedElementwise:
    """y[r * output_stride + c] = formula(the operands' values), for r < rows and c < columns.

    Operand i of the kind "rows" is read at offset + r * stride{i} + c, and a stride of 0 repeats its row. Dense
    tensors come as a single row.
    """

    formula: Formula
    operands: tuple[Operand, ...]
    output: str  # its type

    @property
    def sizes(self) -> tuple[str, ...]:
        strides = (f"stride{i}" for i, operand in enumerate(self.operands) if operand.kind == "rows")
        return ("rows", "columns", "offset", *strides, "output_stride")


@dataclass(frozen=True)
class SizedColumnSum:
    """y[b * output_stride + c] = formula([sum, rows as int32, *uniforms]), for b < batch and c < columns.

    The sum is of x[(b * rows + r) * input_stride + c] over r < rows: in int32 for bytes, and in float32 from 0 and in
    the order of r for floats. The first operand is x, and the others are uniforms. The output has x's type.
    """

    formula: Formula
    operands: tuple[Operand, ...]

    @property
    def output(self) -> str:
        return self.operands[0].dtype

    @property
    def accumulator(self) -> str:
        return "float32" if self.output == "float32" else "int32"

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("batch", "rows", "columns", "input_stride", "output_stride")


SizedWorkload = SizedElementwise | SizedColumnSum


class SizedFamily(Family):
    """A family for these workloads. Only the running program knows how many tasks there are."""

    def tasks(self, workload: Any, machine: Any, knobs: Any) -> Tasks:
        return Tasks(count=0)

    @abstractmethod
    def task_count(self, workload: Any, machine: Any, knobs: Any, sizes: Mapping[str, str]) -> str:
        """A C expression, from an int64 C expression for each of the workload's `sizes`. It may come to 0."""
