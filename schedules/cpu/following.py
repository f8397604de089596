"""Chooses how a product reads the weights that a better variant of its library has packed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.staged_product import StagedTiles
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Product

# A variant keeps a packing of its own if that is as small as this, and another's would take that much longer.
_SMALL_PACKING_BYTES, _MOST_LOSS = 64 << 10, 1.1


def following(kernel: Kernel, packings: Sequence[Packing]) -> Kernel:
    """One for the same work that reads one of the packings, if that is possible and worth it. Otherwise the kernel."""
    own, workload = kernel.packing, kernel.workload
    if own is None or own in packings or not issubclass(kernel.family, ProductTiles):
        return kernel
    problem, family = workload.problem_of(Product), kernel.family()
    readers = (
        each.reading(replace(workload, problem=replace(problem, packing=packing)), kernel.machine)
        for packing in packings
        for each in ([family, StagedTiles()] if kernel.family is ProductTiles else [family])
    )
    costs = {reader: cost for found in readers for reader, cost in found.items()}
    bits = problem.encoding.bits if problem.encoding else own.dtype.bits
    if workload.shape[0] * math.prod(own.depth) * own.columns * bits <= 8 * _SMALL_PACKING_BYTES:
        costs[kernel] = _MOST_LOSS * family.cost(kernel)
    return min(costs, key=costs.__getitem__, default=kernel)
