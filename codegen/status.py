"""What `NAME_run` returns. In C each name has the prefix OPKILN_. Numbers never change, and new ones go at the end."""

from enum import IntEnum


class Status(IntEnum):
    meaning: str

    OK = 0, "success"
    NULL_POINTER = 1, "a tensor or workspace that is not empty is NULL"
    MISALIGNED_WORKSPACE = 2, "the workspace is not 64-byte aligned"
    BAD_DIMENSION = 3, "a run-time dimension is out of range"
    BAD_ARGUMENT = 4, "a run-time value, such as a range, bound or scale, is invalid"
    UNSUPPORTED_MACHINE = 5, "this machine lacks the instructions or the device that the module needs"
    DEVICE_ERROR = 6, "the GPU reported an error"
    BAD_INDEX = 7, "an index is outside its axis"
    DIVISION_BY_ZERO = 8, "an integer is divided by zero"
    OVER_LIMIT = 9, "a size that depends on the data is above its limit"
    NO_WEIGHTS = 10, "the module's external weights have not been set"
    WRONG_WEIGHTS = 11, "the weights are cut short, or are not those that the library was built with"

    def __new__(cls, code: int, meaning: str = "") -> "Status":
        member = int.__new__(cls, code)
        member._value_, member.meaning = code, meaning
        return member

    @property
    def c_name(self) -> str:
        return f"OPKILN_{self.name}"


INVALID_VALUES = (
    Status.BAD_DIMENSION,
    Status.BAD_ARGUMENT,
    Status.BAD_INDEX,
    Status.DIVISION_BY_ZERO,
    Status.OVER_LIMIT,
)


def describe_status(code: int) -> str:
    if code not in list(Status):
        return f"status {code}"
    return f"{Status(code).c_name} ({Status(code).meaning})"
