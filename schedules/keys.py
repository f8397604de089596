"""How the parts of a workload are written into the digests that users' tuning files hold."""

import re
from typing import ClassVar


class Keyed:
    """`class Clamp(Elementwise, key="Clamp(low, high)")` gives a name, and the attributes whose values follow it.

    A released key keeps its name, and its values in their order, whatever becomes of the class. No key is inherited.
    Records that differ only in other attributes share their tuning. An attribute that was added later stands after a
    semicolon, and is written only where it is not at its default.
    """

    key: ClassVar[tuple[str, ...]] = ()
    later_key: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, key: str = "") -> None:
        cls.key, cls.later_key = (tuple(re.findall(r"\w+", part)) for part in key.partition(";")[::2])

    def spelled_out(self) -> list[object]:
        name, *attributes = self.key
        added = ([each, getattr(self, each)] for each in self.later_key)
        later = (pair for pair in added if pair[1] != getattr(type(self), pair[0]))
        return [name, *(getattr(self, attribute) for attribute in attributes), *later]
