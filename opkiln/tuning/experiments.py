"""Running the functions of a linked program in turns, and surviving those that crash or hang."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.program import Call, Function
from opkiln.codegen.status import describe_status
from opkiln.errors import Error
from opkiln.runtime.arguments import bind
from opkiln.runtime.executors import harness_call
from opkiln.targets import runners
from opkiln.targets.runners.base import DEFAULT_TIME_LIMIT
from opkiln.tuning_file.records import CRASHED, HUNG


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


class Use(NamedTuple):
    """A call of a program's function."""

    function: int
    feeds: Arrays
    choices: Sequence[int] = ()  # where its steps have rivals


@dataclass(frozen=True)
class Linked:
    """A program, which needs no compiler to be run."""

    manifest: Manifest
    harness: runners.Harness
    timer_counts: Sequence[int]  # of each function

    def experiment(self, runner: runners.Runner, uses: Sequence[Use], threads: int = 1) -> Experiment:
        starts, calls = [*accumulate(self.timer_counts, initial=0)], []
        for use in uses:
            signature = self.manifest.functions[use.function]
            calls.append(replace(harness_call(signature, bind(signature, use.feeds), threads), choices=use.choices))
        return Experiment(runner, self.harness, calls, [slice(*starts[use.function :][:2]) for use in uses])
