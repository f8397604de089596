"""Checking a candidate alone, on the values that its kernel meets in the model.

A model's outputs can hide a wrong layer behind a softmax or a coarse scale, and cannot say which layer it was.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from opkiln.checking.differences import Arrays, mismatch
from opkiln.checking.drift import plain_allowance
from opkiln.codegen.lowering.launches import OVERREAD_BYTES, Launch, launches_of
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.program import Call, Function, Pointer, Port
from opkiln.schedules.kernel import Kernel
from opkiln.targets import runners
from opkiln.tuning.programs import Fault, ProgramBuilder
from opkiln.tuning_file.records import WRONG


class Isolation:
    """Making one runs the model with default knobs, and keeps every tensor."""

    def __init__(self, functions: Sequence[tuple[Sequence[Job], Arrays]], builder: ProgramBuilder) -> None:
        self._builder, self._contents = builder, dict[Buffer, np.ndarray]()
        self._jobs = {job.work: job for jobs, _ in functions for job in reversed(jobs)}
        for jobs, feeds in functions:
            launches = launches_of(jobs, builder.machine, None)
            given = [np.frombuffer(array.tobytes(), np.uint8) for array in feeds.values()]
            buffers = (place.buffer for launch in launches for place in launch.places)
            read = {buffer: given[buffer.index] for buffer in buffers if buffer.space == "input"}
            self._contents |= read
            if written := list(dict.fromkeys(launch.places[-1].buffer for launch in launches)):
                function, inputs = self._function(launches, list(read), written)
                with builder.experiment([function], [inputs]) as experiment:
                    (run,) = experiment.run_trusted()
                self._contents |= zip(written, run.outputs.values(), strict=True)

    def faults(self, kernels: Sequence[Kernel], time_limit: float) -> dict[Kernel, Fault]:
        """Of those kernels that crash, hang, or compute anything but what the default computes."""
        launches = [self._launch(kernel) for kernel in kernels if kernel.workload in self._jobs]
        if not launches:
            return {}
        functions, feeds = zip(*map(self._alone, launches), strict=True)
        with self._builder.experiment(functions, feeds) as experiment:
            outcomes = experiment.run(None, time_limit)
        faults = {}
        for launch, outcome in zip(launches, outcomes, strict=True):
            if isinstance(outcome, Fault):
                faults[launch.kernel] = outcome
            elif fault := self._mismatch(launch.places[-1], outcome.outputs["0"].copy()):
                faults[launch.kernel] = Fault(WRONG, f"its output {fault}")
        return faults

    def _launch(self, kernel: Kernel) -> Launch:
        return launches_of([self._jobs[kernel.workload]], kernel.machine, lambda _: kernel.knobs)[0]

    def _alone(self, launch: Launch) -> tuple[Function, Arrays]:
        *operands, output = (place.buffer for place in launch.places)
        read = [buffer for buffer in dict.fromkeys(operands) if buffer.space != "constant"]
        return self._function([launch], read, [output])

    def _function(
        self, launches: Sequence[Launch], read: list[Buffer], written: list[Buffer]
    ) -> tuple[Function, Arrays]:
        """A function whose inputs and outputs are those buffers as bytes, and its feeds."""
        constants = [p.buffer for launch in launches for p in launch.places if p.buffer.space == "constant"]
        sources: dict[Buffer, Pointer] = {buffer: Pointer("constant", i) for i, buffer in enumerate(constants)}
        targets = {buffer: Pointer("output", i) for i, buffer in enumerate(written)}
        sources |= targets | {buffer: Pointer("input", i) for i, buffer in enumerate(read)}

        def pointer(place: Place, bases: Mapping[Buffer, Pointer]) -> Pointer:
            return Pointer(bases[place.buffer].space, bases[place.buffer].index, place.offset * place.dtype.bytes)

        def call(launch: Launch) -> Call:
            arguments = (
                *(pointer(place, sources) for place in launch.places[:-1]),
                pointer(launch.places[-1], targets),
            )
            return Call(launch.job.layers, launch.kernel, arguments, launch.kernel.tasks.count, grain=1, steps=0)

        def ports(buffers: list[Buffer]) -> list[Port]:
            sizes = (buffer.size + OVERREAD_BYTES * (buffer.space == "workspace") for buffer in buffers)
            return [Port(str(i), "uint8", (size,)) for i, size in enumerate(sizes)]

        data = [buffer.data for buffer in constants if buffer.data is not None]
        function = Function("", ports(read), ports(written), [*map(call, launches)], data)
        return function, {str(i): self._contents[buffer] for i, buffer in enumerate(read)}

    def _mismatch(self, place: Place, memory: np.ndarray) -> str | None:
        def view(of: np.ndarray) -> np.ndarray:
            strides = [stride * place.dtype.bytes for stride in place.strides]
            return np.ndarray(place.shape, place.dtype, of, place.offset * place.dtype.bytes, strides)

        expected = view(self._contents[place.buffer])
        if not np.array_equal(view(memory), expected) and (
            fault := mismatch(view(memory), expected, plain_allowance(expected))
        ):
            return fault
        untouched = np.full_like(memory, runners.Invocation.poison)
        view(memory)[...] = view(untouched)
        return None if np.array_equal(memory, untouched) else "spills into its neighbours' memory"
