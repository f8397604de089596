"""How high the bands are in which a chain of kernels runs. The driver runs them, so they have no code of their own."""

from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.schedules.kernel import KnobSpace
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Workload
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

# Below it there is little to gain, and each thread would repeat its border rows. Above it, bands win on Skylake even
# where the tensors fit the second cache, since they push the weights out.
_MOST_BYTES_LEFT_WHOLE = 512 << 10
MOST_BANDS_IN_FLASH = 24  # each takes a call, and a row of the driver's table


@dataclass(frozen=True)
class Chain(Keyed, key="Chain(stages, rows, bytes_between, weight_bytes)"):
    """Open sizes count at their bounds. Smaller images get fewer bands of as many bytes."""

    stages: tuple[Workload, ...]
    rows: int  # of each of the last stage's images
    bytes_between: int  # of all that passes from stage to stage, for one image
    weight_bytes: int


@dataclass(frozen=True)
class BandKnobs:
    bands: int  # in each image; 0 runs each kernel over the whole tensor


def most_bytes_left_whole(machine: Cpu) -> int:
    return min(machine.l2_bytes, _MOST_BYTES_LEFT_WHOLE)


class BandCounts(KnobSpace):
    name = "bands"

    def default_knobs(self, workload: Chain, machine: Cpu) -> BandKnobs:
        if machine.scarce_memory:
            return BandKnobs(min(workload.rows, MOST_BANDS_IN_FLASH))
        if workload.bytes_between <= most_bytes_left_whole(machine):
            return BandKnobs(0)
        # A band shares the second cache with weights, inputs and outputs. Each band reads all the weights again,
        # so it is no smaller than they are.
        budget = max(machine.l2_bytes // 3, workload.weight_bytes)
        bands = ceil_div(workload.bytes_between, budget)
        return BandKnobs(min(workload.rows, bands + -bands % (4 if bands > 2 else bands)))  # threads share them evenly

    def candidate_knobs(self, workload: Chain, machine: Cpu) -> Iterator[BandKnobs]:
        bands = self.default_knobs(workload, machine).bands
        counts = (bands, ceil_div(bands, 2), bands * 2, 0, ceil_div(bands, 4), bands * 4) if bands else (0, 2, 4)
        return (BandKnobs(count) for count in dict.fromkeys(min(count, workload.rows) for count in counts))
