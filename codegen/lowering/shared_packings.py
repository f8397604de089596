"""The packed weights of a library's variants, so that each can read those of a better one."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from opkiln.schedules.cpu.following import following
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.packings import Packing
from opkiln.targets.machines import Machine


class _Packed(NamedTuple):
    machine: Machine
    packing: Packing | None
    array: np.ndarray


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8)


class SharedPackings:
    """Variants are lowered best first. Each still packs for itself, so a false likeness costs bytes and no result."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, list[_Packed]] = defaultdict(list)

    def following(self, kernel: Kernel, likeness: Hashable, keeps_padding: bool) -> Kernel:
        """The kernel, or one that reads what an earlier variant has packed of these weights."""
        others = [each.packing for each in self._packed[likeness] if each.packing and each.machine != kernel.machine]
        if keeps_padding and (own := kernel.packing):
            others = [each for each in others if each.columns == own.columns]
        return following(kernel, others) if others else kernel

    def kept(self, kernel: Kernel, likeness: Hashable, array: np.ndarray) -> np.ndarray:
        """What the kernel has packed, or an earlier copy of it, which saves the build's memory."""
        packing, packed = kernel.packing, self._packed[likeness]
        for earlier in (each.array for each in packed if each.packing == packing):
            if earlier.dtype == array.dtype and np.array_equal(_bytes_of(earlier), _bytes_of(array)):
                return earlier
        packed.append(_Packed(kernel.machine, packing, array))
        return array
