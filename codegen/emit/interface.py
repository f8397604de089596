"""A module as its caller sees it. Header, manifest and every target's driver are written from this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opkiln.codegen.emit.status import Status
from opkiln.codegen.emit.text import Identifiers, braced, c_type
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Function, Port
from opkiln.schedules.sizes import DIMENSION_NAME, Limit, Size, is_open, spelled
from opkiln.targets.machines import Machine

Variants = Mapping[Machine, Sequence[Function]]  # the same functions, lowered for each machine; the best comes first


@dataclass(frozen=True)
class Entry:
    """One exported function. Inside its definition the arguments are `input0`.., `output0`.. and `dim0`.."""

    name: str
    prefix: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dims: tuple[str, ...]
    shared_bytes: int  # the workspace holds this, and then the scratch of each thread
    scratch_bytes: int
    alias: str | None = None

    @property
    def symbol(self) -> str:
        return f"{self.prefix}_run"

    @property
    def workspace_symbol(self) -> str:
        return f"{self.prefix}_workspace_bytes"

    @property
    def workspace_bytes(self) -> int:
        """For one thread."""
        return self.shared_bytes + self.scratch_bytes

    @property
    def tensor_variables(self) -> list[str]:
        return [f"input{i}" for i in range(len(self.inputs))] + [f"output{i}" for i in range(len(self.outputs))]

    @property
    def dim_variables(self) -> list[str]:
        return [f"dim{i}" for i in range(len(self.dims))]

    @property
    def tensor_types(self) -> list[str]:
        return [f"const {c_type(p.dtype)} *" for p in self.inputs] + [f"{c_type(p.dtype)} *" for p in self.outputs]

    def parameters(self, tensors: Sequence[str], dims: Sequence[str]) -> list[str]:
        """The declarations of `NAME_run`'s parameters, under the given names."""
        return [
            *(pointer + name for pointer, name in zip(self.tensor_types, tensors, strict=True)),
            *(f"int64_t {name}" for name in dims),
            "void *workspace",
            "const opkiln_context *context",
        ]

    def definition(self, symbol: str) -> str:
        """The first line of a function that takes what `NAME_run` takes."""
        return f"int32_t {symbol}({', '.join(self.parameters(self.tensor_variables, self.dim_variables))})"

    def workspace_signature(self, dims: Sequence[str]) -> str:
        return f"size_t {self.workspace_symbol}({''.join(f'int64_t {name}, ' for name in dims)}int32_t threads)"

    def workspace_function(self) -> list[str]:
        """The definition of `NAME_workspace_bytes`."""
        total = f"return (size_t){self.shared_bytes} + (size_t){self.scratch_bytes} * (threads > 1 ? threads : 1);"
        return braced(self.workspace_signature(self.dim_variables), [total])

    def c_size(self, size: Size, prefix: str = "") -> str:
        return spelled(size, lambda name: f"{prefix}dim{self.dims.index(name)}")

    def c_test(self, limit: Limit) -> str:
        """Whether a size meets the limit. Products are judged as doubles, since they could overflow int64."""
        size = self.c_size(limit.size, "" if str(limit.size) in self.dims else "(double)")
        test = f"{size} >= {limit.least} && {size} <= {limit.most}"
        return test if limit.multiple == 1 else f"{test} && ({self.c_size(limit.size)}) % {limit.multiple} == 0"

    def limit_checks(self, limits: Iterable[Limit]) -> list[str]:
        tests = dict.fromkeys(self.c_test(limit) for limit in limits if is_open(limit.size))
        return [f"if (!({test})) return {Status.BAD_DIMENSION.c_name};" for test in tests]

    def argument_checks(self) -> list[str]:
        """Statements that return a status for what no kernel could use. An empty tensor may be NULL."""
        checks = [(f"{dim} < 0", Status.BAD_DIMENSION) for dim in self.dim_variables]
        for variable, port in zip(self.tensor_variables, (*self.inputs, *self.outputs), strict=True):
            names = {*port.shape, *(name for size in port.shape for name in DIMENSION_NAME.findall(str(size)))}
            sizes = [dim for dim, name in zip(self.dim_variables, self.dims, strict=True) if name in names]
            if 0 not in port.shape:
                checks.append((" && ".join([f"!{variable}", *sizes]), Status.NULL_POINTER))
        if self.workspace_bytes:
            checks.append(("!workspace", Status.NULL_POINTER))
            checks.append((f"(uintptr_t)workspace % {WORKSPACE_ALIGNMENT}", Status.MISALIGNED_WORKSPACE))
        return [f"if ({condition}) return {status.c_name};" for condition, status in checks]


@dataclass(frozen=True)
class Interface:
    name: str
    target: str
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, name: str, target: str, variants: Variants) -> "Interface":
        """One interface for all variants, with a workspace that fits any of them."""
        prefixes, entries = Identifiers(), []
        for versions in zip(*variants.values(), strict=True):
            first = versions[0]
            entries.append(
                Entry(
                    first.name,
                    prefixes.claim(name, first.name),
                    tuple(first.inputs),
                    tuple(first.outputs),
                    tuple(first.dims),
                    max(version.workspace_bytes for version in versions),
                    max(version.scratch_bytes for version in versions),
                    alias=first.alias,
                )
            )
        return cls(name, target, tuple(entries))

    @property
    def supported_symbol(self) -> str:
        return f"{self.name}_supported"

    @property
    def exported(self) -> list[str]:
        return [self.supported_symbol, *(s for entry in self.entries for s in (entry.symbol, entry.workspace_symbol))]
