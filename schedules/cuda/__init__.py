"""Kernel families for NVIDIA GPUs, from specific to general."""

from opkiln.schedules.cuda.attention import FusedAttention
from opkiln.schedules.cuda.family import GpuFamily
from opkiln.schedules.cuda.fed_product import FedTiles
from opkiln.schedules.cuda.narrow_weights import NarrowWeights
from opkiln.schedules.cuda.product import SharedTiles
from opkiln.schedules.cuda.reduction import ColumnSlices, RowTeams
from opkiln.schedules.cuda.streams import Streams
from opkiln.schedules.cuda.tensor_cores import TensorCores
from opkiln.schedules.cuda.whole_rows import LargestInTeams, NormalizedTeams
from opkiln.schedules.cuda.window import Patches

FAMILIES: tuple[type[GpuFamily], ...] = (
    FedTiles,
    NarrowWeights,
    TensorCores,
    SharedTiles,
    FusedAttention,
    NormalizedTeams,
    LargestInTeams,
    Patches,
    RowTeams,
    ColumnSlices,
    Streams,
)
