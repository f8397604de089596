"""What a call's sizes must meet, beyond what their bounds already say."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, added_terms, is_open, least, most


@dataclass(frozen=True)
class Limit:
    """What a size must satisfy. A number is checked at once, and an open size by the built function."""

    what: str
    size: Size
    least: int = 0
    most: int = MAX_ELEMENTS
    multiple: int = 1

    @classmethod
    def equal(cls, a: Size, b: Size) -> Limit:
        return cls("sizes that must agree", a - b, 0, 0)

    def __str__(self) -> str:
        multiple = f", a multiple of {self.multiple}" * (self.multiple > 1)
        if self.least < self.most < MAX_ELEMENTS:
            return f"{self.size} >= {self.least} and <= {self.most}{multiple}"
        left = self.size if multiple else added_terms(self.size) or self.size
        return f"{left} {'==' if self.least == self.most else '>='} {left - self.size + self.least}{multiple}"

    @property
    def always_holds(self) -> bool:
        return self.least <= least(self.size) and most(self.size) <= self.most and self.size % self.multiple == 0

    def check(self) -> None:
        if is_open(self.size):
            return
        for broken, rule in (
            (self.size != self.least == self.most, str(self.least)),
            (self.size < self.least, f"at least {self.least}"),
            (self.size > self.most, f"at most {self.most}"),
            (self.size % self.multiple, f"a multiple of {self.multiple}"),
        ):
            if broken:
                raise InvalidArgument(f"{self.what} must be {rule}, not {self.size}")
