"""What a function's outputs must be, as plain arrays that judge a result without its graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.checking.tolerances import Tolerance

if TYPE_CHECKING:
    from opkiln.checking.functions import Sample


@dataclass(frozen=True)
class Limits:
    expected: Arrays
    tolerances: Mapping[str, Tolerance]

    def fault(self, actual: Arrays) -> str | None:
        faults = ((name, each.fault(actual[name], self.expected[name])) for name, each in self.tolerances.items())
        return next((f"output {name!r} {fault}" for name, fault in faults if fault), None)


def limits_of(sample: "Sample") -> Limits:
    """The reference, and the widest tolerance that `verify` grants: the one at which a result that fits none ends."""
    misfits = {name: np.empty((0, *y.shape), y.dtype) for name, y in sample.reference.items()}
    comparisons = sample.function.compare(sample, misfits, None, may_drift=True)
    return Limits(sample.reference, {each.name: each.tolerance for each in comparisons})
