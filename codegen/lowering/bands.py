"""Fusion across layers: a chain of kernels runs over one band of rows after another.

The tensors between them then never exist whole. Each worker keeps a band of each in its scratch, and the kernels are
the usual ones, called with a range of rows and a pointer that is moved back by the rows before the band.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from opkiln.codegen.lowering.chains import Link, fewest_rows, linked, scratch_for, tasks_in_row
from opkiln.codegen.lowering.launches import OVERREAD_BYTES, Launch, tuned
from opkiln.codegen.lowering.memory import aligned
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.program import Bands, Call, OpenBands, OpenStage, Pointer, Stage
from opkiln.codegen.settings import KnobsFor
from opkiln.schedules.cpu.banding import BandCounts, BandKnobs, Chain, most_bytes_left_whole
from opkiln.schedules.kernel import Tunable
from opkiln.schedules.problems import Product
from opkiln.schedules.segments import SegmentTransform
from opkiln.schedules.sizes import Size, ceil_div, least, most, open_sizes
from opkiln.targets.machines import Cpu

_MOST_STAGES = 6  # each stage widens the rows that a thread's first band computes for its neighbours' sake
_MOST_SIGNAL_STAGES = 24  # a signal is long enough for threads to repeat little
_MOST_OPEN_SCRATCH = 2 << 20
MOST_BANDS = 4096  # the driver has a table row for each

CallMaker = Callable[[Launch, dict[Buffer, Pointer]], Call]  # given the buffers that lie in the scratch


@dataclass(frozen=True)
class _Rows:
    """The rows of a stage's output, counted through all images, that one band needs."""

    begin: int
    wanted: int  # from here on, if the band before has just run
    resume: int  # and that band has left those before this one
    end: int


@dataclass(frozen=True)
class Banded(ABC):
    launches: tuple[Launch, ...]

    @property
    def between(self) -> list[Buffer]:
        return [launch.places[-1].buffer for launch in self.launches[:-1]]

    @property
    def places(self) -> list[Place]:
        """All that the chain touches outside the scratch."""
        return [place for launch in self.launches for place in launch.places if place.buffer not in self.between]

    @property
    @abstractmethod
    def scratch_bytes(self) -> int: ...

    @abstractmethod
    def step(self, call: CallMaker) -> Bands | OpenBands: ...


@dataclass(frozen=True)
class _CutAtTheCall(Banded):
    """The driver works out what the tables of a plain chain of fixed size hold."""

    links: tuple[Link, ...]
    budget: int
    room: int

    @property
    def scratch_bytes(self) -> int:
        return self.room + OVERREAD_BYTES

    def step(self, call: CallMaker) -> OpenBands:
        pointers = {buffer: Pointer("scratch", i) for i, buffer in enumerate(self.between)}

        def stage(link: Link) -> OpenStage:
            tasks = (first_task(link.launch), tasks_in_row(link.launch), link.launch.job.rows[1])
            return OpenStage(call(link.launch, pointers), *tasks, link.unit, link.held, link.reads)

        return OpenBands(tuple(map(stage, self.links)), self.launches[-1].job.rows[0], self.budget, self.room)


@dataclass(frozen=True)
class _Tabled(Banded):
    rows: tuple[tuple[_Rows, ...], ...]  # by stage, then by band

    def _row_bytes(self, stage: int) -> Size:
        place = self.launches[stage].places[-1]
        return math.prod(place.shape[2:]) * place.dtype.bytes

    def _scratch_offsets(self) -> list[int]:
        heights = (max(band.end - band.begin for band in bands) for bands in self.rows[:-1])
        return [0, *accumulate(aligned(height * self._row_bytes(i)) for i, height in enumerate(heights))]

    @property
    def scratch_bytes(self) -> int:
        return self._scratch_offsets()[-1] + OVERREAD_BYTES

    def step(self, call: CallMaker) -> Bands:
        offsets = self._scratch_offsets()
        pointers = {buffer: Pointer("scratch", 0, offsets[i]) for i, buffer in enumerate(self.between)}
        return Bands(
            tuple(self._stage(i, call(launch, pointers), offsets[i]) for i, launch in enumerate(self.launches))
        )

    def _stage(self, stage: int, call: Call, offset: int) -> Stage:
        launch, bands = self.launches[stage], self.rows[stage]
        first, tasks = first_task(launch), tasks_in_row(launch)
        sources = [self.between.index(p.buffer) if p.buffer in self.between else None for p in launch.places]

        def shifts(band: int) -> tuple[int, ...]:
            return tuple(0 if i is None else -self.rows[i][band].begin * self._row_bytes(i) for i in sources)

        def carry(before: _Rows, band: _Rows) -> tuple[int, int, int]:
            if stage == len(self.between) or band.resume <= band.wanted:
                return 0, 0, 0
            size = self._row_bytes(stage)
            to, source = (offset + (band.wanted - held.begin) * size for held in (band, before))
            return to, source, (band.resume - band.wanted) * size

        return Stage(
            call,
            tuple((first + band.begin * tasks, first + band.end * tasks) for band in bands),
            tuple(first + band.resume * tasks for band in bands),
            tuple(map(shifts, range(len(bands)))),
            ((0, 0, 0), *(carry(before, band) for before, band in pairwise(bands))),
        )


def first_task(launch: Launch) -> Size:
    """Of those that follow the rows."""
    return launch.kernel.tasks.count if launch.kernel.tasks.for_bands else 0


def _runs_single_rows(launch: Launch) -> bool:
    return tasks_in_row(launch) != 0 and fewest_rows(launch) == 1


def _fills_rows_in_order(launch: Launch) -> bool:
    """A batch of matrices has tasks that cut across its leading axes, and Winograd's tasks are rows of tiles."""
    is_matrices = isinstance(launch.kernel.workload.problem, Product) and launch.job.reach is None
    return not is_matrices and launch.job.rows == launch.places[-1].shape[:2] and _runs_single_rows(launch)


def _rows_by_stage(chain: Sequence[Launch], bands: int) -> tuple[tuple[_Rows, ...], ...]:
    images, height = chain[-1].job.rows
    cuts = [height * band // bands for band in range(bands + 1)]
    stages = [[_Rows(begin, begin, begin, end) for begin, end in pairwise(cuts)]]
    for producer, consumer in reversed(list(pairwise(chain))):
        reach, limit, needed, done = consumer.job.reach, producer.job.rows[1], [], 0
        assert reach is not None
        for band in stages[0]:
            begin, end = reach.rows(band.begin, band.end, limit)
            wanted = reach.rows(band.resume, band.end, limit)[0] if band.resume < band.end else end
            needed.append(_Rows(begin, wanted, min(max(wanted, done), end), end))
            done = end
        stages.insert(0, needed)
    return tuple(
        tuple(
            _Rows(*(image * launch.job.rows[1] + row for row in (band.begin, band.wanted, band.resume, band.end)))
            for image in range(images)
            for band in stage
        )
        for launch, stage in zip(chain, stages, strict=True)
    )


def _weight_bytes(chain: Sequence[Launch]) -> int:
    return sum(place.buffer.size for launch in chain for place in launch.own_constants)


def _band_count(chain: Sequence[Launch], rows: int, size: int, machine: Cpu, knobs_for: KnobsFor | None) -> int:
    workload = Chain(tuple(launch.kernel.workload for launch in chain), rows, size, _weight_bytes(chain))
    default = Tunable(BandCounts, workload, machine, BandCounts().default_knobs(workload, machine))
    return tuned(default, knobs_for).knobs_of(BandKnobs).bands


def _cut_at_the_call(links: Sequence[Link], budget: int, room: int, machine: Cpu) -> Sequence[Launch | Banded]:
    chain, least_band = tuple(link.launch for link in links), scratch_for(links, 2 * links[-1].unit - 1)
    cut = _CutAtTheCall(chain, tuple(links), budget, aligned(max(least_band, room, most_bytes_left_whole(machine))))
    # Every call pays for the scratch, however small its images are.
    return [cut] if cut.scratch_bytes <= max(_MOST_OPEN_SCRATCH, machine.l2_bytes) else chain


def _banded(chain: Sequence[Launch], machine: Cpu, knobs_for: KnobsFor | None) -> Sequence[Launch | Banded]:
    if len(chain) < 2:
        return chain
    images, rows = chain[-1].job.rows
    size = sum(most(launch.places[-1].buffer.size // images) for launch in chain[:-1])
    bands = _band_count(chain, min(most(rows), MOST_BANDS // max(least(images), 1)), size, machine, knobs_for)
    if not open_sizes(tuple(launch.kernel.workload for launch in chain)):
        return [_Tabled(tuple(chain), _rows_by_stage(chain, bands))] if bands * images > 1 else chain
    links, budget = linked(chain), ceil_div(size, max(bands, 1))
    return _cut_at_the_call(links, budget, budget, machine) if bands and links else chain


def _is_transform(step: Launch | Job, forward: bool) -> bool:
    problem = step.kernel.workload.problem if isinstance(step, Launch) else None
    return isinstance(problem, SegmentTransform) and problem.forward == forward


def _along_a_signal(steps: Sequence[Launch | Job], uses: Counter[Buffer], machine: Cpu) -> list[Link] | None:
    """The longest chain of convolutions by segments with which the steps start, residual branches included."""
    chain, longest = list[Launch](), None
    for step in steps:
        is_part = _is_transform(step, len(chain) % 3 == 0) if len(chain) % 3 != 1 else isinstance(step, Launch)
        if not (is_part and isinstance(step, Launch) and tasks_in_row(step) != 0):
            break
        chain.append(step)
        if len(chain) > 3 and _weight_bytes(chain) > machine.l2_bytes:
            break
        inside = Counter(place.buffer for launch in chain for place in launch.places)
        between = [launch.places[-1].buffer for launch in chain[:-1]]
        is_closed = all(buffer.space == "workspace" and inside[buffer] == uses[buffer] for buffer in between)
        if len(chain) % 3 == 0 and is_closed:
            longest = linked(chain) or longest
    return longest


def _signal_in_bands(links: Sequence[Link], machine: Cpu, knobs_for: KnobsFor | None) -> Sequence[Launch | Banded]:
    chain, rows = [link.launch for link in links], most(links[-1].launch.job.rows[1])
    halo = scratch_for(links, 0)
    size = scratch_for(links, rows) - halo
    bands = _band_count(chain, rows, size, machine, knobs_for)
    budget = ceil_div(size, max(bands, 1))
    return _cut_at_the_call(links, budget, budget + halo, machine) if bands else chain


def in_bands(
    steps: Sequence[Launch | Job], machine: Cpu, knobs_for: KnobsFor | None, most_whole: int | None = None
) -> list[Launch | Banded | Job]:
    """Chain neighbours wherever nothing else reads the tensor between them, and it has over `most_whole` bytes.

    By default those are the tensors that would crowd the second cache.
    """
    uses = Counter(place.buffer for step in steps for place in step.places)

    def feeds(producer: Launch, consumer: Launch) -> bool:
        place = producer.places[-1]
        whole = place.is_dense and place.bytes_touched == place.buffer.size and place == consumer.places[0]
        private = place.buffer.space == "workspace" and uses[place.buffer] == 2
        crowds = whole and private and most(place.buffer.size) > (most_whole or machine.l2_bytes // 2)
        return bool(crowds and _fills_rows_in_order(producer) and consumer.job.reach and _runs_single_rows(consumer))

    done: list[Launch | Banded | Job] = []
    chain: list[Launch] = []
    remaining = iter(enumerate(steps))
    for number, step in remaining:
        if links := _along_a_signal(steps[number : number + _MOST_SIGNAL_STAGES], uses, machine):
            done += [*_banded(chain, machine, knobs_for), *_signal_in_bands(links, machine, knobs_for)]
            chain = []
            for _ in links[1:]:
                next(remaining)
        elif isinstance(step, Job):
            done += [*_banded(chain, machine, knobs_for), step]
            chain = []
        elif 0 < len(chain) < _MOST_STAGES and feeds(chain[-1], step):
            chain.append(step)
        else:
            done += _banded(chain, machine, knobs_for)
            chain = [step]
    return [*done, *_banded(chain, machine, knobs_for)]
