"""The tuning file: JSON Lines that are only ever appended to. A record is data, and names no code."""

import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from opkiln.errors import InvalidArgument
from opkiln.schedules.kernel import Tunable
from opkiln.schedules.keys import Keyed
from opkiln.schedules.sizes import is_open
from opkiln.targets.machines import CPUS, Cpu, Machine

FORMAT = 1
TIMED, CHOSEN = "timed", "chosen"
FAULTS = UNCOMPILABLE, CRASHED, HUNG, WRONG = "uncompilable", "crashed", "hung", "wrong"

Warn = Callable[[str], None]

_OPENING = '{"format"'


@dataclass(frozen=True)
class Record:
    """What became of one kernel with one setting of its knobs."""

    kernel: str  # see `kernel_key`
    family: str
    target: str  # see `target_key`
    processor: str
    default: str  # a digest of the default knobs, against which the ratio was measured
    knobs: dict[str, Any]
    result: str
    ratio: float | None = None  # its time over the default's
    detail: str | None = None

    @classmethod
    def of(
        cls, kernel: Tunable, processor: str, knobs: Any, result: str, ratio: float | None, detail: str | None = None
    ) -> "Record":
        """`kernel` has its default knobs."""
        return cls.blank(kernel).filled(processor, knobs, result, ratio, detail)

    @classmethod
    def blank(cls, kernel: Tunable) -> "Record":
        """With what all records of a kernel share. It has its default knobs."""
        key = (kernel_key(kernel), kernel.family.name, target_key(kernel.machine))
        return cls(*key, "", _default_key(kernel.knobs), {}, "")

    def filled(self, processor: str, knobs: Any, result: str, ratio: float | None, detail: str | None) -> "Record":
        ratio = ratio and round(ratio, 4)
        return replace(self, processor=processor, knobs=asdict(knobs), result=result, ratio=ratio, detail=detail)

    def line(self) -> bytes:
        stated = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"format": FORMAT, **stated}, separators=(",", ":")).encode() + b"\n"

    def knobs_of(self, kernel: Tunable) -> Any:
        """The family's own candidate that the record names, or None if the record is stale."""
        return self.knobs_among(candidates_of(kernel))

    def knobs_among(self, candidates: Sequence[Any]) -> Any:
        """The first of them is the default."""
        if self.default != _default_key(candidates[0]):
            return None
        return next((knobs for knobs in candidates if vars(knobs) == self.knobs), None)


def candidates_of(kernel: Tunable) -> list[Any]:
    """Each setting once: the default, and then the others with the likeliest first."""
    return list(dict.fromkeys([kernel.knobs, *kernel.family().candidate_knobs(kernel.workload, kernel.machine)]))


def kernel_key(kernel: Tunable) -> str:
    """A digest of family and workload, which is the same in every process and for every model that has the kernel."""
    return _digest([kernel.family.name, kernel.workload])[:16]


def target_key(machine: Machine) -> str:
    """One variant's name, with the core if --cpu named one."""
    if isinstance(machine, Cpu) and not any((cpu.name, cpu.core) == (machine.name, machine.core) for cpu in CPUS):
        return f"{machine.name}/{machine.core}"
    return machine.name


def _default_key(knobs: Any) -> str:
    return _digest(asdict(knobs))[:6]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> object:
    """What stands for a value that JSON has no form for. `repr` would bring in addresses, and `hash` the seed."""
    if isinstance(value, Keyed) and value.key:
        return value.spelled_out()
    if is_open(value):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return value.hex()
    raise TypeError(f"a workload holds a {type(value).__name__}, which states no key")


def read_records(path: Path, warn: Warn) -> list[Record]:
    """All that can be read, in the file's order."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidArgument(
            f"cannot read the tuning file {path}: {error.strerror}; `opkiln tune SOURCE -o FILE` writes one"
        ) from error
    records, damaged, other_formats = [], [], []
    for number, line in enumerate(text.split("\n"), 1):
        for stated in _objects(line):
            if stated and stated["format"] != FORMAT:
                other_formats.append(number)
            elif record := stated and _record(stated):
                records.append(record)
            else:
                damaged.append(number)
    if damaged and not (records or other_formats or _OPENING.startswith(text[: len(_OPENING)])):
        raise InvalidArgument(
            f"{path} is not a tuning file, which is JSON Lines in UTF-8 as `opkiln tune` writes them; name another file"
        )
    if damaged:
        warn(f"{path}: passed over {_lines(damaged)}: torn, or no record")
    if other_formats:
        warn(f"{path}: passed over {_lines(other_formats)}: this opkiln reads format {FORMAT}; upgrade, or tune again")
    return records


def _objects(line: str) -> Iterator[dict[str, Any] | None]:
    """None stands for damage. Joining files can leave a torn line, or a byte order mark, in front of a record."""
    for piece in filter(str.strip, re.split(f"\ufeff|(?={re.escape(_OPENING)})", line)):
        try:
            stated = json.loads(piece)
        except (ValueError, RecursionError):
            stated = None
        yield stated if isinstance(stated, dict) and "format" in stated else None


def _record(stated: dict[str, Any]) -> Record | None:
    """Keys that a later release adds to this format are ignored."""
    values: dict[str, Any] = {field.name: stated.get(field.name) for field in fields(Record)}
    record = Record(**values)
    names = (record.kernel, record.family, record.target, record.processor, record.default)
    timed = record.result in (TIMED, CHOSEN) and isinstance(record.ratio, int | float) and 0 < record.ratio < math.inf
    is_whole = all(isinstance(name, str) for name in names) and isinstance(record.knobs, dict)
    return record if is_whole and (timed or record.result in FAULTS) else None


def _lines(numbers: Sequence[int]) -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1} more" if len(numbers) > 1 else "")


def _lock(file: IO[bytes]) -> None:
    """Until it is closed. An install that only runs modules and bundles lacks portalocker, whose lock this is."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)
    elif find_spec("portalocker"):
        import portalocker

        portalocker.lock(file, portalocker.LockFlags.EXCLUSIVE)


def append_records(path: Path, records: Sequence[Record]) -> None:
    """They are on the disk when this returns. Several runs may share a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        _lock(file)
        file.seek(0)
        unended = file.read().rpartition(b"\n")[2]
        if any(_objects(unended.decode(errors="replace"))):
            file.write(b"\n")
        else:  # what a killed run tore off is of no use, and would be warned about for ever
            file.truncate(file.tell() - len(unended))
        file.write(b"".join(record.line() for record in records))
        file.flush()
        os.fsync(file.fileno())
