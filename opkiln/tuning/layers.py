"""A subject's layers as functions of their own, on which `isolation` checks candidates."""

from collections.abc import Mapping, Sequence

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.checking.drift import ROUNDING
from opkiln.codegen.lowering.launches import OVERREAD_BYTES, Launch, launches_of
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.program import Call, Function, Pointer, Port
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.problems import Product
from opkiln.targets.machines import Gpu, Machine
from opkiln.tuning.sites import Site
from opkiln.tuning.stock import Alone, Part
from opkiln.tuning.subjects import KernelSite

_TWO_STEPS_OF_FLOAT16, _TWO_STEPS_OF_BFLOAT16 = 2.0**-9, 2.0**-6


class Layers:
    def __init__(self, pieces: Sequence[tuple[Sequence[Job], Arrays]], sites: Sequence[KernelSite], machine: Machine):
        self._jobs: dict[object, Job] = {job.work: job for jobs, _ in pieces for job in reversed(jobs)}
        self._numbers: dict[Buffer, int] = {}
        self.parts: list[Part] = []
        self.keeping: list[Function] = []  # of each part
        launched: dict[Job, Launch] = {}
        for jobs, feeds in pieces:
            launches, arrays = launches_of(jobs, machine, None), [*feeds.values()]
            buffers = dict.fromkeys(place.buffer for launch in launches for place in launch.places)
            read = [buffer for buffer in buffers if buffer.space == "input"]
            if written := list(dict.fromkeys(launch.places[-1].buffer for launch in launches)):
                given = {str(self._number(x)): np.frombuffer(arrays[x.index].tobytes(), np.uint8) for x in read}
                self.parts.append(Part(given, [*map(self._number, written)]))
                self.keeping.append(_function(launches, read, written))
                launched |= {launch.job: launch for launch in launches}
        jobs_by_site = {site: self._jobs.get(site.kernel.workload) for site in sites if not site.is_chain}
        self.alone: dict[Site, Alone] = {
            site: self._described(launched[job]) for site, job in jobs_by_site.items() if job in launched
        }

    def function_of(self, kernel: Kernel) -> Function:
        """Of a candidate whose site is in `alone`."""
        (launch,) = launches_of([self._jobs[kernel.workload]], kernel.machine, lambda _: kernel.knobs)
        return _function([launch], _read_by(launch), [launch.places[-1].buffer])

    def _number(self, buffer: Buffer) -> int:
        return self._numbers.setdefault(buffer, len(self._numbers))

    def _described(self, launch: Launch) -> Alone:
        y, read = launch.places[-1], [*map(self._number, _read_by(launch))]
        strides, offset = [stride * y.dtype.bytes for stride in y.strides], y.offset * y.dtype.bytes
        return Alone(read, self._number(y.buffer), y.dtype, y.shape, strides, offset, _rounding(launch))


def _read_by(launch: Launch) -> list[Buffer]:
    return [each for each in dict.fromkeys(place.buffer for place in launch.places[:-1]) if each.space != "constant"]


def _rounding(launch: Launch) -> float:
    """A GPU's candidates add in other orders. That shows wherever a sum is then rounded to a narrow type."""
    problem = launch.kernel.workload.problem
    if not isinstance(launch.kernel.machine, Gpu):
        return ROUNDING
    inside = "f32" if isinstance(problem, Product) else getattr(problem, "precision", "f32")  # as attention's shares
    if inside == "bf16":
        return _TWO_STEPS_OF_BFLOAT16
    return _TWO_STEPS_OF_FLOAT16 if inside != "f32" or launch.places[-1].dtype == DType.float16 else ROUNDING


def _function(launches: Sequence[Launch], read: list[Buffer], written: list[Buffer]) -> Function:
    """Its inputs and outputs are those buffers as bytes."""
    constants = [p.buffer for launch in launches for p in launch.places if p.buffer.space == "constant"]
    sources: dict[Buffer, Pointer] = {buffer: Pointer("constant", i) for i, buffer in enumerate(constants)}
    targets = {buffer: Pointer("output", i) for i, buffer in enumerate(written)}
    sources |= targets | {buffer: Pointer("input", i) for i, buffer in enumerate(read)}

    def pointer(place: Place, bases: Mapping[Buffer, Pointer]) -> Pointer:
        return Pointer(bases[place.buffer].space, bases[place.buffer].index, place.offset * place.dtype.bytes)

    def call(launch: Launch) -> Call:
        arguments = (*(pointer(place, sources) for place in launch.places[:-1]), pointer(launch.places[-1], targets))
        return Call(launch.job.layers, launch.kernel, arguments, launch.kernel.tasks.count, grain=1, steps=0)

    def ports(buffers: list[Buffer]) -> list[Port]:
        sizes = (buffer.size + OVERREAD_BYTES * (buffer.space == "workspace") for buffer in buffers)
        return [Port(str(i), "uint8", (size,)) for i, size in enumerate(sizes)]

    data = [buffer.data for buffer in constants if buffer.data is not None]
    return Function("", ports(read), ports(written), [*map(call, launches)], data)
