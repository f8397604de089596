"""The kernels of a CUDA module: for each call the fastest that fits, and twins for what only the run will show."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

from opkiln.codegen.emit.text import comment
from opkiln.codegen.program import Call, Pointer
from opkiln.codegen.settings import Dump, ignore
from opkiln.schedules.cuda import GpuFamily
from opkiln.schedules.cuda.family import has_long_indices, short_spans
from opkiln.schedules.cuda.source import KernelText
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Size, is_open, least, most


@dataclass(frozen=True)
class Choice:
    """A kernel that can serve a call, if its sizes meet the limits and the caller's pointers are aligned."""

    symbol: str
    blocks: Size
    threads: int
    shared_bytes: int
    limits: list[Limit]
    alignments: list[tuple[Pointer, int]]


class KernelSet:
    """Kernels with equal text are defined once."""

    def __init__(self, source: Callable[[Kernel], KernelText], dump: Dump = ignore) -> None:
        self._source, self._dump = cache(source), dump
        self._symbols: dict[tuple[KernelText, bool], str] = {}
        self.definitions: list[list[str]] = []
        self.shared_bytes: dict[str, int] = {}  # that each kernel's launch provides

    def choices(self, call: Call, gated: bool) -> list[Choice]:
        """The best first; the last is certain. A gated kernel does nothing once a set-up has refused its values."""
        family, choices = cast(GpuFamily, call.kernel.family()), []
        pointers = [argument for argument in call.arguments if isinstance(argument, Pointer)]
        for knobs, needed in family.choices(call.kernel.workload, call.kernel.knobs):
            if any(most(limit.size) < limit.least for limit in needed):
                continue
            limits = [limit for limit in needed if least(limit.size) < limit.least or limit.size % limit.multiple]
            limits += [] if has_long_indices(call.kernel.workload, knobs) else short_spans(call.kernel.workload)
            kernel = replace(call.kernel, knobs=knobs)
            # Vectors are no wider than the offsets of views allow.
            while any(not is_open(p.offset) and p.offset % size for p, size in self._alignments(kernel, pointers)):
                kernel = replace(kernel, knobs=family.halved(kernel.knobs))
            needs = self._alignments(kernel, pointers)
            open_ = [(p, size) for p, size in needs if self._may_be_unaligned(p)]
            symbol = self._symbol(kernel, gated)
            choices.append(Choice(symbol, kernel.tasks.count, knobs.threads, self.shared_bytes[symbol], limits, open_))
            if not (limits or open_):
                return choices
        raise AssertionError(f"{family.name} has no kernel for every size and alignment")

    def loads(self) -> list[str]:
        """What the first call does, so that no later one waits for the driver to load a kernel."""
        return [f"TRY(load({symbol}, {size}));" for symbol, size in self.shared_bytes.items()]

    def _may_be_unaligned(self, pointer: Pointer) -> bool:
        return pointer.space in ("input", "output") or is_open(pointer.offset)

    def _alignments(self, kernel: Kernel, pointers: list[Pointer]) -> list[tuple[Pointer, int]]:
        return [(p, size) for p, size in zip(pointers, self._source(kernel).alignments, strict=True) if size > 1]

    def _symbol(self, kernel: Kernel, gated: bool) -> str:
        source = self._source(kernel)
        key = (replace(source, alignments=(), tir=""), gated)
        if key not in self._symbols:
            symbol = f"{kernel.family.name.removeprefix('cuda-').replace('-', '_')}_{len(self._symbols)}"
            self._symbols[key], self.shared_bytes[symbol] = symbol, source.shared_bytes
            self._dump(f"{symbol}.tir", f"# {kernel.knobs}\n{source.tir}")
            parameters = source.parameters + (", const int32_t *__restrict__ verdict" if gated else "")
            opening = f"static __global__ void __launch_bounds__{source.bounds} {symbol}({parameters}) {{"
            gate = ["  if (*verdict != OPKILN_OK) return;"] if gated else []
            self.definitions.append([comment(str(kernel.knobs)), opening, *gate, source.body, "}"])
        return self._symbols[key]
