"""Checking a candidate alone, on the values that its kernel meets in the model.

A model's outputs can hide a wrong layer behind a softmax or a coarse scale, and cannot say which layer it was.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from opkiln.checking.differences import mismatch
from opkiln.checking.drift import plain_allowance
from opkiln.schedules.dtypes import DType
from opkiln.targets import runners
from opkiln.tuning.experiments import Fault
from opkiln.tuning.sites import Pick
from opkiln.tuning.stock import Alone, Stock
from opkiln.tuning_file.records import WRONG

_BYTES_AT_ONCE = 256 << 20  # of tensors in one job


class Isolation:
    """Making one runs the model with default knobs, and keeps every tensor."""

    def __init__(self, stock: Stock) -> None:
        self._stock, self._contents = stock, dict[int, np.ndarray]()
        for number, part in enumerate(stock.parts):
            self._contents |= {int(tensor): values for tensor, values in part.given.items()}
            with stock.keeping(number, self._feeds([*map(int, part.given)])) as experiment:
                (run,) = experiment.run_trusted()
            self._contents |= zip(part.written, run.outputs.values(), strict=True)

    def batches(self, picks: Sequence[Pick]) -> Iterator[list[Pick]]:
        """Few enough for their tensors to be in memory together."""
        batch, size = list[Pick](), 0
        for pick in picks:
            alone = self._stock.alone.get(pick[0])
            own = sum(self._contents[tensor].nbytes for tensor in (*alone.read, alone.written)) if alone else 0
            if batch and size + own > _BYTES_AT_ONCE:
                yield batch
                batch, size = [], 0
            batch, size = [*batch, pick], size + own
        yield from [batch] if batch else []

    def faults(self, picks: Sequence[Pick], time_limit: float) -> dict[Pick, Fault]:
        """Of those that crash, hang, or compute anything but what the default computes."""
        checks = {pick: alone for pick in picks if (alone := self._stock.alone.get(pick[0]))}
        if not checks:
            return {}
        with self._stock.apart([*checks], [self._feeds(alone.read) for alone in checks.values()]) as experiment:
            outcomes = experiment.run(None, time_limit)
        faults = {}
        for (pick, alone), outcome in zip(checks.items(), outcomes, strict=True):
            if isinstance(outcome, Fault):
                faults[pick] = outcome
            elif fault := self._mismatch(alone, outcome.outputs["0"].copy()):
                faults[pick] = Fault(WRONG, f"its output {fault}")
        return faults

    def _feeds(self, tensors: Sequence[int]) -> dict[str, np.ndarray]:
        return {str(i): self._contents[tensor] for i, tensor in enumerate(tensors)}

    def _mismatch(self, alone: Alone, memory: np.ndarray) -> str | None:
        def view(of: np.ndarray) -> np.ndarray:
            return np.ndarray(alone.shape, DType(alone.dtype).numpy, of, alone.offset, alone.strides)

        expected = view(self._contents[alone.written])
        if not np.array_equal(view(memory), expected) and (
            fault := mismatch(view(memory), expected, plain_allowance(expected, alone.rounding))
        ):
            return fault
        untouched = np.full_like(memory, runners.Invocation.poison)
        view(memory)[...] = view(untouched)
        return None if np.array_equal(memory, untouched) else "spills into its neighbours' memory"
