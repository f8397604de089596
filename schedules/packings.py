"""How a product's constant weights lie in memory, told so that another machine's kernel can read them too."""

from dataclasses import dataclass
from typing import Any

from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType


@dataclass(frozen=True)
class Packing:
    """Each group is panels of columns, and each panel is [depth / word, its columns, word]."""

    dtype: DType
    word: int  # neighbours along the depth that lie together
    depth: tuple[int, ...]  # with the padding of its last axis
    columns: int  # with padding
    width: int  # of each panel but the last

    def panel_of(self, column: Any) -> tuple[Any, Any]:
        """The first column and the width of the panel that holds a column."""
        if self.width == self.columns:
            return 0, self.width
        if isinstance(column, int):
            first = column - column % self.width
            return first, min(self.width, self.columns - first)
        first = tirx.truncdiv(column, self.width) * self.width
        return first, tirx.min(self.columns - first, self.width) if self.columns % self.width else self.width
