"""What a build takes from a tuning file, and what it says about the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opkiln.schedules.kernel import Tunable
from opkiln.targets.host import host_processor
from opkiln.targets.machines import Cpu, Machine
from opkiln.targets.table import Target, poorer_rows
from opkiln.tuning_file.records import CHOSEN, Record, Warn, kernel_key, read_records, target_key


def _recorded_key(machine: Machine, records: Sequence[Record]) -> str:
    """A variant without records takes those of one that lacks only some of its instructions for products."""
    poorer = [replace(machine, name=row.name) for row in poorer_rows(machine)] if isinstance(machine, Cpu) else []
    recorded = {record.target for record in records}
    return next((key for key in map(target_key, (machine, *poorer)) if key in recorded), target_key(machine))


class Tuning:
    """A file's records for one target. Its `knobs_for` is the hook that `Settings` takes.

    `host` takes only this processor's records. A named target must give the same bytes on every build machine, so
    each of its variants takes those of the processor that was the last in the file to choose knobs for it.
    """

    def __init__(self, path: Path, target: Target, is_host: bool, warn: Warn) -> None:
        self.path, self._warn = path, warn
        records = read_records(path, warn)
        self._keys = {target_key(machine): _recorded_key(machine, records) for machine in target.variants}
        variants = list(dict.fromkeys(self._keys.values()))
        in_order = sorted(records, key=lambda record: record.result == CHOSEN)
        self._processors = {record.target: record.processor for record in in_order if record.target in variants}
        if is_host:
            self._processors = dict.fromkeys(variants, host_processor().name)
        self.records = [record for record in records if self._processors.get(record.target) == record.processor]
        self._chosen = {(record.target, record.kernel): record for record in self.records if record.result == CHOSEN}
        self._tuned: dict[Tunable, bool] = {}
        self._stale: dict[Tunable, Record] = {}

        used = " and ".join(f"{name} on {self._processors.get(name, 'any processor')}" for name in variants)
        for (name, processor), count in Counter((record.target, record.processor) for record in records).items():
            if self._processors.get(name) != processor:
                warn(f"{path}: passed over {count} records for {name!r} on {processor!r}; this build is for {used}")

    def _key_of(self, kernel: Tunable) -> str:
        return self._keys.get(key := target_key(kernel.machine), key)

    def knobs_for(self, kernel: Tunable) -> Any:
        record = self._chosen.get((self._key_of(kernel), kernel_key(kernel)))
        knobs = record and record.knobs_of(kernel)
        if record and knobs is None:
            self._stale[kernel] = record
        self._tuned[kernel] = knobs not in (None, kernel.knobs)
        return knobs

    @property
    def tuned(self) -> list[Tunable]:
        """Those that have got other knobs than their defaults so far."""
        return [kernel for kernel, is_tuned in self._tuned.items() if is_tuned]

    def warn_of_unused(self) -> None:
        """Once the source has been built."""
        if self._stale:
            families = ", ".join(dict.fromkeys(kernel.family.name for kernel in self._stale))
            self._warn(
                f"{self.path}: passed over {len(self._stale)} stale records ({families}), whose kernels now have "
                "other candidates or other defaults; run `opkiln tune` again"
            )
        elif self.records and {record.kernel for record in self.records}.isdisjoint(map(kernel_key, self._tuned)):
            self._warn(
                f"{self.path}: no record is for a kernel of this source; they are stale, or for another model or shape"
            )

    def summary(self) -> str:
        variants = dict.fromkeys(map(self._key_of, self.tuned))
        origins = "".join(f"; {name} as measured on {self._processors[name]}" for name in variants)
        if self.records and not self._chosen:
            origins = "; it holds only trials: none beat the defaults, or `opkiln tune` was cut short and can go on"
        return f"tuned {len(self.tuned)} of {len(self._tuned)} kernels from {self.path}{origins}"
