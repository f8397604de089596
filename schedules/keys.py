"""How the parts of a workload are written into the digests that users' tuning files hold."""

import re
from typing import ClassVar


class Keyed:
    """`class Clamp(Elementwise, key="Clamp(low, high)")` gives a name, and the attributes whose values follow it.

    A released key keeps its name, and its values in their order, whatever becomes of the class. No key is inherited.
    Records that differ only in other attributes share their tuning.
    """

    key: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, key: str = "") -> None:
        cls.key = tuple(re.findall(r"\w+", key))

    def spelled_out(self) -> list[object]:
        name, *attributes = self.key
        return [name, *(getattr(self, attribute) for attribute in attributes)]
