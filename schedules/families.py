"""The kernel families of each machine. They are tried from specific to general, and the first that accepts wins."""

from collections.abc import Sequence

from opkiln.schedules.cpu.attention import AttentionTiles
from opkiln.schedules.cpu.block_product import BlockTiles
from opkiln.schedules.cpu.encoded_product import EncodedTiles
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.normalization import NormalizedRows
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.reduction import ColumnReduction, RowReduction
from opkiln.schedules.cpu.segments import SegmentTransforms
from opkiln.schedules.cpu.transposes import TransposedTiles
from opkiln.schedules.cpu.user_tiles import UserTiles
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.cpu.window import WindowTiles
from opkiln.schedules.cpu.winograd import TileTransforms
from opkiln.schedules.kernel import Family, Kernel
from opkiln.schedules.problems import Problem, Workload
from opkiln.schedules.sizes import open_sizes
from opkiln.targets.machines import Gpu, Machine

_SHARED_BY_CPUS = (
    ProductTiles,
    WindowTiles,
    TileTransforms,
    AttentionTiles,
    SegmentTransforms,
    NormalizedRows,
    RowReduction,
    ColumnReduction,
    UserTiles,
    TransposedTiles,
    Vectors,
)


def families_of(machine: Machine) -> Sequence[type[Family]]:
    if isinstance(machine, Gpu):
        from opkiln.schedules.cuda import FAMILIES

        return FAMILIES
    instructions = instructions_of(machine)
    return (*[BlockTiles] * bool(instructions.block_dot), EncodedTiles, *instructions.families, *_SHARED_BY_CPUS)


def has_family(kind: type[Problem], machine: Machine) -> bool:
    """One of its own, as a problem without a plain expression needs."""
    return any(family.solves is kind for family in families_of(machine))


def kernel_for(workload: Workload, machine: Machine) -> Kernel:
    """A workload's kernel, with its family's default knobs."""
    reasons, is_fixed = [], not open_sizes(workload)
    for family in (each for each in families_of(machine) if isinstance(workload.problem, each.solves)):
        reason = family().why_not(workload, machine) if is_fixed or family.takes_open_sizes else "its sizes are open"
        if reason is None:
            return Kernel(family, workload, machine, family().default_knobs(workload, machine))
        reasons.append(f"{family.name}: {reason}")
    raise AssertionError(f"no family accepts {workload}: {'; '.join(reasons)}")
