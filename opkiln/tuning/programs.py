"""Programs that hold many versions of a function. Each kernel is compiled once, however many programs have it."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.checking.testbed import Testbed
from opkiln.codegen.emit.driver import Driver
from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.program import Call, Function
from opkiln.codegen.status import describe_status
from opkiln.errors import Error
from opkiln.runtime.arguments import bind
from opkiln.runtime.executors import harness_call, link_functions
from opkiln.schedules.kernel import Kernel
from opkiln.targets import runners
from opkiln.targets.machines import Cpu
from opkiln.targets.runners.base import DEFAULT_TIME_LIMIT
from opkiln.tuning.workers import compile_each
from opkiln.tuning_file.records import CRASHED, HUNG

_NAME = "trial"


@dataclass(frozen=True)
class Fault:
    result: str  # one of the records' FAULTS
    detail: str


@dataclass(frozen=True)
class Run:
    """What one function computed, and how long it took in each round."""

    outputs: Arrays
    seconds: np.ndarray
    call_seconds: np.ndarray  # [round, call of `timed_calls`]; it has no columns unless the program profiles


def timed_calls(functions: Iterable[Function]) -> list[Call]:
    """In the order of their timers."""
    return [call for function in functions for call in function.calls if call.tasks != 0]


@dataclass(frozen=True)
class Experiment:
    """A linked program, with a call of each of its functions."""

    runner: runners.Runner
    harness: runners.Harness
    signatures: Sequence[Signature]
    calls: Sequence[runners.Invocation]
    timers: Sequence[slice]

    def run(self, timing: runners.Timing | None, time_limit: float) -> list[Run | Fault]:
        """The functions take turns in one process. One that crashes or hangs is left out, and the rest start again."""
        outcomes: dict[int, Run | Fault] = {}
        suspects: set[int] = set()
        while alive := [index for index in range(len(self.calls)) if index not in outcomes]:
            try:
                results = self.runner.run(
                    self.harness, [self.calls[index] for index in alive], timing, time_limit * (1 + bool(suspects))
                )
            except runners.CallFailed as failure:
                if failure.call is None:
                    raise
                index, timed_out = alive[failure.call], isinstance(failure, runners.TimedOut)
                if not timed_out or index in suspects:  # once, the machine may have stalled: try with more patience
                    detail = str(failure).removeprefix(f"{self.calls[index].symbol} ")
                    outcomes[index] = Fault(HUNG if timed_out else CRASHED, detail)
                suspects.add(index)
            else:
                outcomes |= {index: self._outcome(index, result) for index, result in zip(alive, results, strict=True)}
        return [outcomes[index] for index in range(len(self.calls))]

    def run_trusted(self, timing: runners.Timing | None = None) -> list[Run]:
        """For code with default or chosen knobs, whose failure ends the command."""
        return list(map(trusted, self.run(timing, DEFAULT_TIME_LIMIT)))

    def _outcome(self, index: int, result: runners.Result) -> Run | Fault:
        if result.status:
            return Fault(CRASHED, f"returned {describe_status(result.status)}")
        outputs = dict(self.calls[index].results(result.outputs))
        return Run(outputs, np.array(result.seconds), result.timers[:, self.timers[index]])


def trusted(outcome: Run | Fault) -> Run:
    if isinstance(outcome, Fault):
        raise Error(f"the code that was to be measured {outcome.detail}; `opkiln verify` finds the layer")
    return outcome


class ProgramBuilder:
    """Builds for the best variant that the testbed's device runs."""

    def __init__(self, testbed: Testbed, folder: Path) -> None:
        machine = testbed.runnable_variants()[0]
        assert testbed.runner and isinstance(machine, Cpu)
        self.testbed, self.runner, self.machine, self._folder = testbed, testbed.runner, machine, folder
        self.broken: dict[Kernel, str] = {}  # why each could not be compiled
        self._symbols: dict[Kernel, str] = {}
        self._objects: dict[Kernel, Path] = {}

    def has(self, kernel: Kernel) -> bool:
        return kernel in self._objects

    def compile(self, kernels: Iterable[Kernel], until: float = math.inf) -> None:
        """In order, on every core, for as long as the clock is short of `until`."""
        missing = {
            kernel: self._symbols.setdefault(kernel, f"kernel{len(self._symbols)}")
            for kernel in kernels
            if kernel not in self._objects and kernel not in self.broken
        }
        with closing(compile_each(missing, until)) as results:
            for done, (kernel, result) in enumerate(results, 1):
                self.testbed.settings.progress("Compiling kernels", done, len(missing))
                if isinstance(result, str):
                    self.broken[kernel] = result
                else:
                    self._objects[kernel] = self._folder / f"{missing[kernel]}.o"
                    self._objects[kernel].write_bytes(result)

    @contextmanager
    def experiment(
        self, functions: Sequence[Function], feeds: Sequence[Arrays], profile: bool = False
    ) -> Iterator[Experiment]:
        """Each function with its own feeds. Equal constants are stored once."""
        named = [replace(function, name=f"f{number}") for number, function in enumerate(functions)]
        kernels = dict.fromkeys(call.kernel for function in named for call in function.calls)
        self.compile(kernels)
        for kernel in kernels.keys() & self.broken.keys():
            raise Error(f"a {kernel.family.name} kernel cannot be compiled: {self.broken[kernel]}")
        variants, toolchain, threads = {self.machine: named}, self.testbed.toolchain, self.testbed.threads
        manifest = Manifest.of(_NAME, self.machine.name, toolchain.triple, variants)
        signatures, driver = manifest.functions, Driver(manifest, variants, self._symbols, profile)
        calls = [harness_call(s, bind(s, x), threads) for s, x in zip(signatures, feeds, strict=True)]
        ends = np.cumsum([0, *(len(timed_calls([function])) for function in named)])
        timers = runners.Timers(driver.timer_symbol, len(driver.timers)) if driver.timer_symbol else None
        with tempfile.TemporaryDirectory(dir=self._folder) as work:
            # Timers lie right around the kernels, so optimising the driver would only cost time.
            code = driver.compile(toolchain, Path(work), ["-O0"] if timers else [])
            code += [self._objects[kernel] for kernel in kernels]
            harness = link_functions(manifest, code, Path(work), toolchain, timers, with_pool=threads > 1)
            yield Experiment(self.runner, harness, signatures, calls, list(map(slice, ends, ends[1:])))


@contextmanager
def open_builder(testbed: Testbed) -> Iterator[ProgramBuilder]:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        yield ProgramBuilder(testbed, Path(folder))
