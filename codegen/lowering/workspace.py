"""Lays a function's steps out in one workspace, and turns their places into pointers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from opkiln.codegen.lowering import memory
from opkiln.codegen.lowering.bands import Banded
from opkiln.codegen.lowering.in_place import InPlace
from opkiln.codegen.lowering.launches import OVERREAD_BYTES, Launch
from opkiln.codegen.lowering.overlap import InLevel
from opkiln.codegen.lowering.placer import BodyStart, Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.lowering.siblings import Siblings
from opkiln.codegen.ops.base import ScalarSetup
from opkiln.codegen.program import Block, Call, Pointer, Repeat, SetupCall, Step
from opkiln.schedules.sizes import Size, covering, dimension, is_open, most, open_sizes

Planned = Launch | Banded | Siblings | InPlace | InLevel | Job


class Layout:
    """With open sizes, its blocks show the plan at the bounds."""

    def __init__(self, steps: Sequence[Planned], dims: Sequence[str]) -> None:
        self._steps = steps
        self._scratch = {number: step.scratch_bytes for number, step in enumerate(steps) if isinstance(step, Banded)}
        self.scratch_bytes = max(self._scratch.values(), default=0)
        self.constants: dict[Buffer, int] = {}
        self.definitions: dict[str, Size] = {}
        self._open_bytes: Size | None = None
        self._overlaps: memory.Overlaps = {}
        blocks: dict[Buffer, Block] = {}
        for step, places in enumerate(each.places for each in steps):
            for buffer in (place.buffer for place in places if place.buffer.space == "workspace"):
                first = blocks[buffer].first_step if buffer in blocks else step
                blocks[buffer] = Block(buffer.name, 0, memory.aligned(covering(buffer.size, dims)), first, step)
        if is_open(*(block.size for block in blocks.values())):
            self._plan_open(blocks)
        else:
            self._plan_fixed(blocks)

    def _plan_fixed(self, blocks: Mapping[Buffer, Block]) -> None:
        numbers = {buffer: number for number, buffer in enumerate(blocks)}
        in_place = (step for step in self._steps if isinstance(step, InPlace))
        self._overlaps = {(numbers[each.buffers[0]], numbers[each.buffers[1]]): each.overlap for each in in_place}
        planned = memory.plan(list(blocks.values()), self._scratch, self._overlaps)
        self._blocks = dict(zip(blocks, planned, strict=True))
        self._offsets = {buffer: block.offset for buffer, block in self._blocks.items()}

    def _plan_open(self, blocks: Mapping[Buffer, Block]) -> None:
        slots, sizes = memory.plan_in_slots(list(blocks.values()))
        starts, bounds = [0], [0, *accumulate(map(most, sizes))]
        for slot, size in enumerate(sizes[:-1], 1):
            self.definitions[name := f"slot {slot}"] = starts[-1] + size
            starts.append(dimension(name, 0, bounds[slot]))
        self._open_bytes = sum(sizes)
        self._offsets = {buffer: starts[slot] for buffer, slot in zip(blocks, slots, strict=True)}
        self._blocks = {
            buffer: replace(block, offset=bounds[slot], size=most(block.size))
            for (buffer, block), slot in zip(blocks.items(), slots, strict=True)
        }

    @property
    def extent(self) -> int:
        """Of the blocks and one thread's scratch."""
        return memory.extent_with_scratch([*self._blocks.values()], self._scratch)

    @property
    def fullest_layers(self) -> tuple[str, ...]:
        if not self._blocks:
            return ()
        alive = memory.alive_by_step([*self._blocks.values()], self._overlaps)
        fullest = max(range(len(alive)), key=lambda step: alive[step] + self._scratch.get(step, 0))
        return _layers_of(self._steps[fullest])

    def workspace(self, launches: Sequence[Launch]) -> tuple[Size, list[Block]]:
        """The bytes that all threads share, and the blocks with those of the scratch, which follows them."""
        blocks = [*self._blocks.values()]
        read_past = (self._blocks.get(launch.places[0].buffer) for launch in launches if launch.overreads)
        end = max([memory.extent(blocks), *(b.offset + b.size + OVERREAD_BYTES for b in read_past if b)])
        # Scratch is used only during chains, so it may cover the blocks that are dead then.
        shared = max(memory.extent(memory.alive_in(blocks, self._scratch)), end - self.scratch_bytes)
        blocks += [Block("bands", shared, size, step, step, is_scratch=True) for step, size in self._scratch.items()]
        return shared if self._open_bytes is None else self._open_bytes + OVERREAD_BYTES, blocks

    def pointer(self, place: Place) -> Pointer:
        buffer, offset = place.buffer, place.offset * place.dtype.bytes
        if buffer.space == "workspace":
            return Pointer("workspace", 0, self._offsets[buffer] + offset)
        index = self.constants.setdefault(buffer, len(self.constants)) if buffer.space == "constant" else buffer.index
        return Pointer("output" if buffer.space == "state" else buffer.space, index, offset)

    def nested(self, steps: Iterator[Planned]) -> Iterator[Step]:
        """Up to the end of the body that they are in."""
        for step in steps:
            if isinstance(step, InLevel):
                yield replace(self.call(step.launch, {}), beside_previous=not step.is_first)
            elif not isinstance(step, Job):
                yield self.call(step, {}) if isinstance(step, Launch) else step.step(self.call)
            elif isinstance(work := step.work, ScalarSetup):
                arguments: tuple[Pointer | Size, ...] = (*map(self.pointer, step.places), *work.sizes)
                yield SetupCall(step.layers, *work.c_function(), arguments, work.defines.name if work.defines else "")
            elif isinstance(work, BodyStart):
                flag = None if work.runs_while is None else self.pointer(step.places[0])
                yield Repeat(step.layers, work.counter, work.count, flag, bool(work.runs_while), (*self.nested(steps),))
            else:
                return

    def call(self, launch: Launch, in_scratch: Mapping[Buffer, Pointer]) -> Call:
        def pointer(place: Place) -> Pointer:
            start = in_scratch.get(place.buffer)
            return (
                replace(start, offset=start.offset + place.offset * place.dtype.bytes) if start else self.pointer(place)
            )

        pointers = map(pointer, launch.places)
        kernel, moved = launch.kernel, sum(place.bytes_touched for place in launch.places)
        tasks = kernel.tasks
        arguments: tuple[Pointer | Size, ...] = (*pointers, *open_sizes(kernel.workload))
        return Call(launch.job.layers, kernel, arguments, tasks.count, tasks.grain, kernel.workload.steps, moved)


def _layers_of(step: Planned) -> tuple[str, ...]:
    if isinstance(step, Job):
        return step.layers
    single = step.launch if isinstance(step, InPlace | InLevel) else step
    launches = [single] if isinstance(single, Launch) else single.launches
    return tuple(dict.fromkeys(layer for launch in launches for layer in launch.job.layers))
