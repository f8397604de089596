"""A bundle: one program with many candidates, and all that a search needs to check and time them without a compiler.

It is a .tar.xz. The program's functions are the subject's, then one for each part, and then one for each `alone`.
"""

import io
import json
import lzma
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, make_dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.checking.tolerances import Tolerance
from opkiln.codegen.emit.manifest import read_manifest
from opkiln.errors import InvalidArgument
from opkiln.runtime.folders import replacing
from opkiln.schedules.dtypes import DType
from opkiln.targets import runners
from opkiln.targets.host import host_processor, host_system
from opkiln.targets.machines import CPUS
from opkiln.targets.systems import SYSTEMS
from opkiln.targets.table import Target
from opkiln.targets.toolchain import Toolchain
from opkiln.tuning.experiments import Experiment, Linked, Use
from opkiln.tuning.limits import Limits
from opkiln.tuning.sites import Pick, Plan, Site
from opkiln.tuning.stock import Alone, Part, Stock
from opkiln.tuning_file.records import Record

FORMAT = 1
SMALL_BYTES = 64 << 20  # what a job queue may be expected to take
_INDEX, _MANIFEST, _TENSORS, _PROGRAM = _MEMBERS = "bundle.json", "module.json", "tensors.bin", "program"
_XZ = b"\xfd7zXZ\x00"
_AGAIN = "write it again with `opkiln tune SOURCE --prepare BUNDLE`"


@dataclass(frozen=True)
class Contents:
    """The fields of a `Stock`. A site's untried knobs are the options from 1 on, of the selector after its index."""

    target: str
    build_flags: Sequence[str]
    is_for_gpu: bool
    sites: Sequence[Site]
    feeds: Sequence[Arrays]
    limits: Sequence[Limits]
    parts: Sequence[Part]
    alone: Mapping[Site, Alone]
    left_out: int


class Bundle(Stock):
    limits: Sequence[Limits]

    def __init__(self, contents: Contents, program: Linked, runner: runners.Runner) -> None:
        vars(self).update(vars(contents))
        self.runner, self._program = runner, program
        self._options = {site: [site.default, *site.untried] for site in self.sites}

    def compile(self, picks: Sequence[Pick], until: float) -> None:
        return

    def has(self, pick: Pick) -> bool:
        return True

    def why_broken(self, pick: Pick) -> str | None:
        return None

    def versions(self, plans: Sequence[Plan], profile: bool) -> AbstractContextManager[Experiment]:
        choices = [self._choices(plan, profile) for plan in ({}, *plans)]
        return self._experiment([Use(number, x, each) for each in choices for number, x in enumerate(self.feeds)])

    def keeping(self, part: int, feeds: Arrays) -> AbstractContextManager[Experiment]:
        return self._experiment([Use(len(self.feeds) + part, feeds, self._choices({}))])

    def apart(self, picks: Sequence[Pick], feeds: Sequence[Arrays]) -> AbstractContextManager[Experiment]:
        numbers = {site: number for number, site in enumerate(self.alone, len(self.feeds) + len(self.parts))}
        pairs = zip(picks, feeds, strict=True)
        return self._experiment([Use(numbers[site], x, self._choices({site: knobs})) for (site, knobs), x in pairs])

    def fault(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays] | None = None) -> str | None:
        return next(filter(None, map(Limits.fault, self.limits, outputs)), None)

    def _choices(self, plan: Plan, profile: bool = False) -> list[int]:
        return [profile, *(options.index(plan.get(site, site.default)) for site, options in self._options.items())]

    def _experiment(self, uses: Sequence[Use]) -> AbstractContextManager[Experiment]:
        return nullcontext(self._program.experiment(self.runner, uses))


@contextmanager
def open_bundle(path: Path, ssh: str | None) -> Iterator[Bundle]:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        contents, program = read_bundle(path, Path(folder))
        wanted, found = program.harness.architecture, host_processor().architecture
        if ssh is None and (
            wanted not in (found, *found.also_runs) or host_system() != SYSTEMS[program.manifest.system]
        ):
            raise InvalidArgument(
                f"{path} holds {wanted} code for {SYSTEMS[program.manifest.system].title}, which this machine cannot "
                "time; carry it to the device, or name that with --ssh HOST"
            )
        with runners.NativeRunner() if ssh is None else runners.SshRunner(ssh) as runner:
            yield Bundle(contents, program, runner)


def bundled_toolchain(target: Target, cc: str | None) -> Toolchain:
    """Refuses a target for which there can be no bundle."""
    if len(target.variants) > 1:
        names = ", ".join(machine.name for machine in target.variants)
        raise InvalidArgument(f"a bundle is for one instruction set; give --target the device's best of {names}")
    toolchain = Toolchain.find(target, cc)
    if toolchain.system.is_freestanding or target.architecture.runs_in_javascript:
        raise InvalidArgument(f"a bundle is a program, which {target.name} does not run; leave --prepare out")
    return toolchain


def is_bundle(path: Path) -> bool:
    """No model and no operator list starts as one does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_XZ)) == _XZ


def check_bundle_place(path: Path) -> None:
    """Only an empty file or an earlier bundle is written over."""
    if path.exists() and path.stat().st_size:
        try:
            with tarfile.open(path, "r|xz") as archive:
                is_own = getattr(archive.next(), "name", None) == _INDEX
        except (tarfile.TarError, lzma.LZMAError, EOFError):
            is_own = False
        if not is_own:
            raise InvalidArgument(
                f"{path} would be replaced, and is no bundle; move or remove it, or name another file"
            )


def write_bundle(path: Path, contents: Contents, program: Linked) -> None:
    tensors = io.BytesIO()

    def stated(value: Any) -> object:
        if not isinstance(value, np.ndarray | np.generic):
            return vars(value)
        place = {"tensor": tensors.tell(), "dtype": value.dtype.name, "shape": value.shape}
        tensors.write(value.tobytes())
        return place

    harness = program.harness
    index = {
        "format": FORMAT,
        **vars(contents),
        "sites": [
            {"blank": asdict(s.blank), "calls": s.calls, "layers": s.layers, "knobs": [s.default, *s.untried]}
            for s in contents.sites
        ],
        "alone": [[contents.sites.index(site), alone] for site, alone in contents.alone.items()],
        "architecture": harness.architecture.name,
        "timer_counts": program.timer_counts,
    }
    texts = {_INDEX: json.dumps(index, default=stated).encode(), _MANIFEST: program.manifest.text().encode()}
    with replacing([path]) as (draft,), tarfile.open(draft, "w:xz", preset=1) as archive:
        for name, data in (texts | {_TENSORS: tensors.getvalue()}).items():
            _add(archive, name, len(data), io.BytesIO(data))
        with harness.path.open("rb") as file:
            _add(archive, _PROGRAM, harness.path.stat().st_size, file)


def _add(archive: tarfile.TarFile, name: str, size: int, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    archive.addfile(member, content)


def read_bundle(path: Path, folder: Path) -> tuple[Contents, Linked]:
    """The program lies in `folder` afterwards."""
    try:
        for name in _unpacked(path, folder):
            if name == _INDEX and (found := json.loads((folder / name).read_bytes())["format"]) != FORMAT:
                raise InvalidArgument(
                    f"{path} is a bundle of format {found!r}, and this opkiln reads format {FORMAT}; "
                    "prepare and run it with the same release"
                )
        return _read(folder)
    except (tarfile.TarError, lzma.LZMAError, EOFError, FileNotFoundError, LookupError, TypeError, ValueError) as error:
        cause = "a part is missing" if isinstance(error, FileNotFoundError | LookupError) else error
        raise InvalidArgument(
            f"{path} is cut short, damaged or no bundle ({cause}); copy it anew, or {_AGAIN}"
        ) from error


def _unpacked(path: Path, folder: Path) -> Iterator[str]:
    """The archive chooses no file's name."""
    with lzma.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.name in _MEMBERS and member.isfile() and (content := archive.extractfile(member)):
                with (folder / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)
                yield member.name
        stream.read()  # the checksum comes last


def _read(folder: Path) -> tuple[Contents, Linked]:
    tensors = bytearray((folder / _TENSORS).read_bytes())

    def with_arrays(stated: dict[str, Any]) -> Any:
        if not isinstance(stated.get("tensor"), int):
            return stated
        return np.ndarray(stated["shape"], DType(stated["dtype"]).numpy, tensors, stated["tensor"]).copy()

    index, manifest = (
        json.loads((folder / _INDEX).read_bytes(), object_hook=with_arrays),
        read_manifest(folder / _MANIFEST),
    )
    sites = [_site(**site) for site in index["sites"]]
    limits = [
        Limits(each["expected"], {name: Tolerance(**tolerance) for name, tolerance in each["tolerances"].items()})
        for each in index["limits"]
    ]
    contents = Contents(
        *(index["target"], index["build_flags"], index["is_for_gpu"], sites, index["feeds"], limits),
        [Part(**part) for part in index["parts"]],
        {sites[number]: Alone(**alone) for number, alone in index["alone"]},
        index["left_out"],
    )
    program = (folder / _PROGRAM).rename(folder / SYSTEMS[manifest.system].program.format("trial"))
    program.chmod(0o700)
    architecture = {cpu.architecture.name: cpu.architecture for cpu in CPUS}[index["architecture"]]
    symbols, counts = tuple(function.symbol for function in manifest.functions), index["timer_counts"]
    harness = runners.Harness(program.absolute(), manifest.target, architecture, symbols, sum(counts))
    return contents, Linked(manifest, harness, counts)


def _site(blank: dict[str, Any], calls: list[int], layers: list[str], knobs: list[dict[str, Any]]) -> Site:
    default, *others = (_knobs_class(*each)(**each) for each in knobs)
    return Site(Record(**blank), default, calls, tuple(layers), others)


@cache
def _knobs_class(*names: str) -> type:
    """Importing a family's own would import TVM. One family may have several."""
    return make_dataclass("Knobs", names, frozen=True)
