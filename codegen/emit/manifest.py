"""A module as its caller sees it, and NAME.json, which says so. The header and entry points are written from it."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from opkiln.codegen.emit.text import Identifiers, check_symbol_prefix
from opkiln.codegen.program import Function, Port
from opkiln.errors import Error, InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import is_open, maximum, most, parsed, pinned

FORMAT = 1

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Signature:
    """One function of a module."""

    name: str  # empty for a model's main function
    symbol: str
    workspace_bytes: int  # for one thread
    workspace_bytes_per_thread: int  # what each further thread adds
    dims: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    alias: str | None = None  # the name of the signature that became NAME_run
    shared_bytes: str | None = None  # what `workspace_for(0)` is at given dimensions, where they change it

    @classmethod
    def of(cls, prefix: str, versions: Sequence[Function]) -> "Signature":
        """For all variants of a function, with a workspace that fits any of them."""
        first, scratch = versions[0], max(version.scratch_bytes for version in versions)
        shared = maximum(*(version.workspace_bytes for version in versions))
        ports, stated = (tuple(first.inputs), tuple(first.outputs)), str(shared) if is_open(shared) else None
        return cls(
            first.name, f"{prefix}_run", most(shared) + scratch, scratch, tuple(first.dims), *ports, first.alias, stated
        )

    @property
    def prefix(self) -> str:
        return self.symbol.removesuffix("_run")

    @property
    def workspace_symbol(self) -> str:
        return f"{self.prefix}_workspace_bytes"

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)

    def workspace_for(self, threads: int) -> int:
        return self.workspace_bytes + self.workspace_bytes_per_thread * (threads - 1)


@dataclass(frozen=True)
class Timer:
    """What one element of a profiling build's `NAME_nanoseconds` measures: one kernel call of one variant."""

    function: str
    variant: str
    layers: tuple[str, ...]
    family: str
    steps: int | str
    bytes_moved: int


@dataclass(frozen=True)
class Manifest:
    name: str
    target: str
    variants: tuple[str, ...]  # the best first
    triple: str  # the C compiler's
    functions: tuple[Signature, ...]
    files: dict[str, str] = field(default_factory=dict)  # every other file of the module, with its SHA-256
    timers: tuple[Timer, ...] | None = None

    @classmethod
    def of(cls, name: str, target: str, triple: str, variants: Mapping[Any, Sequence[Function]]) -> "Manifest":
        """`variants` has the same functions, lowered for each machine."""
        prefixes, versions = Identifiers(), zip(*variants.values(), strict=True)
        functions = tuple(Signature.of(prefixes.claim(name, each[0].name), each) for each in versions)
        return cls(name, target, tuple(machine.name for machine in variants), triple, functions)

    @property
    def supported_symbol(self) -> str:
        return f"{self.name}_supported"

    @property
    def file_name(self) -> str:
        return f"{self.name}.json"

    @property
    def archive_name(self) -> str:
        return f"lib{self.name}.a"

    @property
    def library_name(self) -> str:
        return f"lib{self.name}.so"

    def function(self, name: str | None) -> Signature:
        """The function of that name or symbol. A module's only function, or its NAME_run, needs no name."""
        if name is None and len(self.functions) == 1:
            return self.functions[0]
        for signature in self.functions:
            if (name or "") in (signature.name, signature.symbol, signature.alias):
                return signature
        known = ", ".join(signature.name or signature.alias or signature.symbol for signature in self.functions)
        problem = "has several functions" if name is None else f"has no function {name!r}"
        raise InvalidArgument(f"the module {self.name} {problem}; name one of: {known}")

    def text(self) -> str:
        fields = asdict(self, dict_factory=lambda items: {key: value for key, value in items if value is not None})
        return json.dumps({"format": FORMAT, **fields}, indent=2) + "\n"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if fields["format"] != FORMAT:
            raise Error(
                f"{path} has format {fields['format']!r}, and this opkiln reads format {FORMAT}; "
                "upgrade opkiln, or build the module again with this one"
            )
        return _manifest(fields)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise Error(f"{path} is damaged or is no module's manifest ({cause}); build the module again") from error


def _record(kind: type[_Record], fields: dict[str, Any], **converted: Any) -> _Record:
    """Keys that a later release adds to this format are ignored."""
    known = inspect.signature(kind).parameters
    values = {key: fields[key] for key, each in known.items() if key in fields or each.default is each.empty}
    return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()} | converted)


def _manifest(fields: dict[str, Any]) -> Manifest:
    check_symbol_prefix(fields["name"])
    if any(Path(name).name != name for name in fields["files"]):
        raise ValueError("it lists a file outside its folder")
    if not fields["functions"]:
        raise ValueError("it lists no function")
    timers = None if fields.get("timers") is None else tuple(_record(Timer, timer) for timer in fields["timers"])
    variants, functions = tuple(fields["variants"]), tuple(map(_signature, fields["functions"]))
    files = dict(fields["files"].items())
    return _record(Manifest, fields, variants=variants, functions=functions, files=files, timers=timers)


def _signature(fields: dict[str, Any]) -> Signature:
    dims = tuple(fields["dims"])
    sizes = {key: int(fields[key]) for key in ("workspace_bytes", "workspace_bytes_per_thread")}
    ports = {key: tuple(_port(port, dims) for port in fields[key]) for key in ("inputs", "outputs")}
    return _record(Signature, fields, dims=dims, **sizes, **ports)


def _port(fields: dict[str, Any], dims: tuple[str, ...]) -> Port:
    port = _record(Port, fields, dtype=DType(fields["dtype"]))
    for size in (*port.shape, *(port.strides or ())):
        number = pinned(parsed(size, dims), dict.fromkeys(dims, 1)) if isinstance(size, str) else size
        if not (isinstance(number, int) and number >= 0):
            raise ValueError(f"{port.name!r} has the size {size!r}")
    return port
