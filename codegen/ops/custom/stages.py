"""A user's tensor expressions as plain records, which can be compared, hashed and given other sizes."""

from dataclasses import dataclass
from typing import Any

from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Combiner, TileSchedule
from opkiln.schedules.sizes import Shape


@dataclass(frozen=True)
class Step:
    """One value from earlier ones. Its kind is TVM's name for it, or one of four that have a `value`:

    "axis" has an axis's number, "size" a whole number that may be open, "number" the bytes of any other constant, and
    "read" a tensor's number, with the index as its arguments. A read outside the tensor gives 0.
    """

    kind: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    value: Any = None


@dataclass(frozen=True)
class Stage:
    """One `te.compute`, whose element is its last step, combined over `extents` if it has any.

    Axes count through `shape` and then `extents`. Tensors count through the operator's inputs and then its stages.
    """

    name: str
    shape: Shape
    steps: tuple[Step, ...]
    extents: Shape = ()
    combiner: Combiner = "max"  # of a single value, it is that value
    schedules: tuple[TileSchedule, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype

    @property
    def space(self) -> Shape:
        return (*self.shape, *self.extents)
