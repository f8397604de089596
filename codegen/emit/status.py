"""What `NAME_run` returns. In C each name has the prefix OPKILN_. Numbers never change, and new ones go at the end."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    MISALIGNED_WORKSPACE = 2
    BAD_DIMENSION = 3
    BAD_ARGUMENT = 4
    UNSUPPORTED_MACHINE = 5
    DEVICE_ERROR = 6
    BAD_INDEX = 7
    DIVISION_BY_ZERO = 8

    @property
    def c_name(self) -> str:
        return f"OPKILN_{self.name}"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Status.OK: "success",
    Status.NULL_POINTER: "a tensor or workspace that is not empty is NULL",
    Status.MISALIGNED_WORKSPACE: "the workspace is not 64-byte aligned",
    Status.BAD_DIMENSION: "a run-time dimension is out of range",
    Status.BAD_ARGUMENT: "a run-time value, such as a range, bound or scale, is invalid",
    Status.UNSUPPORTED_MACHINE: "this machine lacks the instructions or the device that the module needs",
    Status.DEVICE_ERROR: "the GPU reported an error",
    Status.BAD_INDEX: "an index is outside its axis",
    Status.DIVISION_BY_ZERO: "an integer is divided by zero",
}

INVALID_VALUES = (Status.BAD_DIMENSION, Status.BAD_ARGUMENT, Status.BAD_INDEX, Status.DIVISION_BY_ZERO)


def describe_status(code: int) -> str:
    if code not in _MEANINGS:
        return f"status {code}"
    return f"{Status(code).c_name} ({Status(code).meaning})"
