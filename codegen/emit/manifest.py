"""A module as its caller sees it, and NAME.json, which says so. The header and entry points are written from it."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from opkiln.codegen.emit.text import Identifiers, check_symbol_prefix
from opkiln.codegen.program import Function, Port, StatePart, derived_sizes
from opkiln.errors import Error, InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import (
    DIMENSION_NAME,
    MAX_ELEMENTS,
    Size,
    dimension,
    dimensions_in,
    is_open,
    maximum,
    most,
    pinned,
)
from opkiln.targets.systems import SYSTEMS

FORMAT = 1

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Rule:
    """A `Limit` that relates dimensions."""

    what: str
    size: str
    least: int
    most: int
    multiple: int

    def at(self, sizes: Mapping[str, int]) -> Limit:
        return Limit(self.what, pinned(parsed(self.size), sizes), self.least, self.most, self.multiple)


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
    bounds: Mapping[str, tuple[int, int]] | None = None  # also of dimensions that the data or the state decide
    rules: tuple[Rule, ...] | None = None
    states: tuple[StatePart, ...] | None = None  # in the last output
    waits: bool | None = None  # for values on a GPU, so that it cannot be captured

    @classmethod
    def of(cls, prefix: str, versions: Sequence[Function]) -> "Signature":
        """For all variants of a function, with a workspace that fits any of them."""
        first, scratch = versions[0], max(version.scratch_bytes for version in versions)
        shared = maximum(*(version.workspace_bytes for version in versions))
        ports, stated = (tuple(first.inputs), tuple(first.outputs)), str(shared) if is_open(shared) else None
        bounded = [each for each in first.bounds if each.most < MAX_ELEMENTS and DIMENSION_NAME.fullmatch(each.name)]
        rules = [
            Rule(limit.what, str(limit.size), limit.least, limit.most, limit.multiple)
            for limit in first.limits
            if is_open(limit.size) and set(dimensions_in(limit.size)) <= set(bounded) and not limit.always_holds
        ]
        return cls(
            *(first.name, f"{prefix}_run", most(shared) + scratch, scratch, tuple(first.dims), *ports, first.alias),
            shared_bytes=stated,
            bounds={each.name: (each.least, each.most) for each in bounded} or None,
            rules=tuple(dict.fromkeys(rules)) or None,
            states=first.states or None,
        )

    @property
    def prefix(self) -> str:
        return self.symbol.removesuffix("_run")

    @property
    def workspace_symbol(self) -> str:
        return f"{self.prefix}_workspace_bytes"

    @property
    def exported(self) -> list[str]:
        of_state = [f"{self.prefix}_state_bytes", f"{self.prefix}_reset"] if self.states else []
        return [self.symbol, self.workspace_symbol, *of_state]

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)

    @cached_property
    def results(self) -> tuple[Port, ...]:
        """The outputs that are the model's own."""
        return tuple(port for port in self.outputs if port.role is None)

    @cached_property
    def derived_sizes(self) -> dict[str, Size]:
        return derived_sizes(self.ports, self.dims)

    @cached_property
    def bounded(self) -> dict[str, Size]:
        """The dimensions that have bounds, with those."""
        return {name: dimension(name, *ends) for name, ends in (self.bounds or {}).items()}

    @cached_property
    def measured(self) -> dict[str, Size]:
        """The dimensions that the data decide, with their bounds."""
        names = (port.name for port in self.outputs if port.role == "size")
        return {name: self.bounded[name] for name in names}

    @cached_property
    def state_extents(self) -> list[str]:
        """In the order in which the state's header holds them."""
        sizes = (size for part in self.states or () for size in part.input.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    @property
    def state_header_bytes(self) -> int:
        return 8 * (1 + len(self.state_extents)) if self.states else 0

    def workspace_for(self, threads: int, dims: Sequence[int] = ()) -> int:
        """Without `dims`, it is enough for any."""
        shared = self.workspace_bytes - self.workspace_bytes_per_thread
        if self.shared_bytes and dims:
            shared = _value_of(self.shared_bytes, tuple(zip(self.dims, dims, strict=True)))
        return shared + self.workspace_bytes_per_thread * threads


@lru_cache(maxsize=2**12)  # working it out takes as long as a small network's call
def _value_of(size: str, dims: tuple[tuple[str, int], ...]) -> int:
    return pinned(parsed(size), dict(dims))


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
class Footprint:
    """What a module takes of a microcontroller."""

    flash_bytes: int
    ram_bytes: int  # the next three, and the library's own variables
    workspace_bytes: int
    tensor_bytes: int  # of the inputs, outputs and state
    stack_bytes: int
    fullest_layers: tuple[str, ...]  # of the step that needs most of the workspace

    @property
    def ram_text(self) -> str:
        parts = f"workspace {self.workspace_bytes:,}, inputs and outputs {self.tensor_bytes:,}"
        return f"{self.ram_bytes:,} bytes ({parts}, stack {self.stack_bytes:,})"


@dataclass(frozen=True)
class Manifest:
    name: str
    target: str
    variants: tuple[str, ...]  # the best first
    triple: str  # the C compiler's
    functions: tuple[Signature, ...]
    files: dict[str, str] = field(default_factory=dict)  # every other file of the module, with its SHA-256
    timers: tuple[Timer, ...] | None = None
    weights_bytes: int | None = None  # of the file that holds the weights, where the library does not
    system: str = "linux"
    precision: str | None = None  # what --precision allowed, where a variant has narrower products than float32
    uses_threads: bool = True  # or else every step is too small to share
    footprint: Footprint | None = None

    @classmethod
    def of(
        cls, name: str, target: str, triple: str, variants: Mapping[Any, Sequence[Function]], system: str = "linux"
    ) -> "Manifest":
        """`variants` has the same functions, lowered for each machine."""
        prefixes, versions = Identifiers(), zip(*variants.values(), strict=True)
        functions = tuple(Signature.of(prefixes.claim(name, each[0].name), each) for each in versions)
        return cls(name, target, tuple(machine.name for machine in variants), triple, functions, system=system)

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
        """Of the shared library. It is empty on a system that has none."""
        return (SYSTEMS[self.system].shared_library or "").format(self.name)

    @property
    def pool_name(self) -> str:
        """Of the thread pool's library, with which Python needs no compiler. No module's name has a hyphen."""
        return (SYSTEMS[self.system].shared_library or "").format(f"{self.name}-pool")

    @property
    def libraries(self) -> list[str]:
        """Those that were built, the archive first."""
        return [name for name in (self.archive_name, self.library_name) if name in self.files]

    @property
    def is_static(self) -> bool:
        """Whether it was built with the archive alone."""
        return self.archive_name in self.files and self.library_name not in self.files

    @property
    def weights_name(self) -> str:
        return f"{self.name}.weights"

    @property
    def weights_symbol(self) -> str:
        return f"{self.name}_set_weights"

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
    if fields.get("system", "linux") not in SYSTEMS:
        raise ValueError(f"this opkiln does not know its system {fields['system']!r}")
    if not fields["functions"]:
        raise ValueError("it lists no function")
    timers = None if fields.get("timers") is None else tuple(_record(Timer, timer) for timer in fields["timers"])
    variants, functions = tuple(fields["variants"]), tuple(map(_signature, fields["functions"]))
    files = dict(fields["files"].items())
    footprint = fields.get("footprint") and _record(Footprint, fields["footprint"])
    converted = {"variants": variants, "functions": functions, "files": files, "timers": timers, "footprint": footprint}
    return _record(Manifest, fields, **converted)


def _signature(fields: dict[str, Any]) -> Signature:
    dims, bounds = tuple(fields["dims"]), {name: (*map(int, ends),) for name, ends in fields.get("bounds", {}).items()}
    sizes = {key: int(fields[key]) for key in ("workspace_bytes", "workspace_bytes_per_thread")}
    port = partial(_port, dims=(*dims, *bounds))
    ports = {key: tuple(map(port, fields[key])) for key in ("inputs", "outputs")}
    rules = tuple(_record(Rule, rule) for rule in fields.get("rules", ())) or None
    states = tuple(_record(StatePart, part, input=port(part["input"])) for part in fields.get("states", ())) or None
    return _record(Signature, fields, dims=dims, **sizes, **ports, bounds=bounds or None, rules=rules, states=states)


def _port(fields: dict[str, Any], dims: tuple[str, ...]) -> Port:
    port = _record(Port, fields, dtype=DType(DType(fields["dtype"]).numpy.name))  # numpy then knows the name
    for size in (*port.shape, *(port.strides or ())):
        value = parsed(size, dims) if isinstance(size, str) else size
        is_known = is_open(value) and all(each.name in dims for each in dimensions_in(value))
        if not (is_known or (isinstance(value, int) and value >= 0)):
            raise ValueError(f"{port.name!r} has the size {size!r}")
    return port
