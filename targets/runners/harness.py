"""Linking libraries with harness.c into one program, which is static unless it is for a GPU."""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from opkiln.errors import InvalidArgument
from opkiln.targets.cuda import Nvcc
from opkiln.targets.machines import Architecture, Gpu
from opkiln.targets.table import Target
from opkiln.targets.toolchain import Toolchain
from opkiln.targets.webassembly import link_binary
from opkiln.targets.zig import is_zig

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Entry:
    """One function of a library, as far as a caller in C must know it."""

    symbol: str
    workspace_symbol: str
    supported_symbol: str
    buffers: int  # inputs and outputs
    dims: int

    def __post_init__(self) -> None:
        for symbol in (self.symbol, self.workspace_symbol, self.supported_symbol):
            if not re.fullmatch(r"[A-Za-z_]\w*", symbol, re.ASCII):
                raise InvalidArgument(f"the manifest's symbol {symbol!r} is not a C name; build the module again")


@dataclass(frozen=True)
class Timers:
    """A profiling library's array of nanoseconds."""

    symbol: str
    count: int


@dataclass(frozen=True)
class Harness:
    """A program that any runner of its architecture can run."""

    path: Path
    target: str
    architecture: Architecture
    symbols: tuple[str, ...]
    timer_count: int = 0


def link_harness(
    toolchain: Toolchain,
    libraries: Sequence[Path],
    entries: Sequence[Entry],
    folder: Path,
    context_source: str = "const void *harness_context(int32_t threads) { (void)threads; return NULL; }",
    timers: Timers | None = None,
) -> Harness:
    """Link archives or objects with distinct symbols into a program in `folder`, which may be shared.

    To run on several threads, `context_source` defines harness.h's `harness_context`, and a library holds the pool.
    """
    own, toolchain = Path(tempfile.mkdtemp(prefix="harness-", dir=folder)), toolchain.for_programs
    if toolchain.target.architecture.runs_in_javascript:
        exported = [symbol for entry in entries for symbol in (entry.symbol, entry.workspace_symbol)]
        exported += [timers.symbol] if timers else []
        binary = link_binary(toolchain, libraries, exported, own / "harness.wasm")
        return web_harness(toolchain.target, binary, entries, own, timers=timers)
    target, gpu = toolchain.target, toolchain.target.variants[0]
    table = _table(entries, isinstance(gpu, Gpu)) + _timer_table(timers) + context_source + "\n"
    (own / "table.c").write_text(table, encoding="utf-8")
    if isinstance(gpu, Gpu):
        for header in _HERE.glob("*.h"):
            shutil.copy(header, own)
        inputs = [_HERE / "harness.c", own / "table.c", *libraries]
        program = Nvcc.find(gpu.architectures).link_program(inputs, own / "harness", ["-DHARNESS_GPU", "-I."])
    else:
        (own / "harness.o").write_bytes(_harness_object(toolchain))
        inputs = [own / "harness.o", own / "table.c", *libraries]
        flags = ["-I", str(_HERE), "-s", *_board_flags(toolchain, own)]
        program = toolchain.link_program(inputs, own / "harness", flags)
    symbols = tuple(entry.symbol for entry in entries)
    return Harness(program.absolute(), target.name, target.architecture, symbols, timers.count if timers else 0)


def web_harness(
    target: Target,
    binary: Path,
    entries: Sequence[Entry],
    folder: Path,
    weights: Path | None = None,
    timers: Timers | None = None,
) -> Harness:
    """harness.mjs calls a binary's functions itself. Its program is a file in `folder` that says which."""
    files = {"binary": str(binary.absolute()), "weights": weights and str(weights.absolute())}
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix="harness-", delete=False) as program:
        json.dump(files | {"entries": [*map(asdict, entries)], "timers": timers and asdict(timers)}, program)
    symbols, count = tuple(entry.symbol for entry in entries), timers.count if timers else 0
    return Harness(Path(program.name).absolute(), target.name, target.architecture, symbols, count)


@cache
def _harness_object(toolchain: Toolchain) -> bytes:
    source = _HERE / ("board.c" if toolchain.system.is_freestanding else "harness.c")
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        return toolchain.compile(source, Path(folder, "harness.o"), ["-O1"]).read_bytes()


def _board_flags(toolchain: Toolchain, folder: Path) -> list[str]:
    if (board := toolchain.target.cpus[0].board) is None:
        return []
    memory = {"boot": board.boot_address, "memory": board.memory_address, "memory_bytes": board.memory_bytes}
    definitions = "".join(f"board_{name} = {value:#x};\n" for name, value in memory.items())
    (folder / "board.ld").write_text(definitions + (_HERE / "board.ld").read_text(encoding="ascii"), encoding="ascii")
    libm = [] if is_zig(toolchain.command) else ["-lm"]  # zig's own support library has what kernels call
    return ["-T", str(folder / "board.ld"), *libm]


def _timer_table(timers: Timers | None) -> str:
    symbol, count = (timers.symbol, timers.count) if timers else ("NULL", 0)
    declaration = f"extern int64_t {symbol}[];\n" if timers else ""
    return f"{declaration}int64_t *const harness_timers = {symbol};\nconst size_t harness_timer_count = {count};\n"


def _table(entries: Sequence[Entry], is_for_gpu: bool) -> str:
    lines, rows = ['#include "harness.h"', "const int64_t *harness_choices;"], []
    for index, entry in enumerate(entries):
        dims = [f"dims[{i}]" for i in range(entry.dims)]
        buffers = [f"buffers[{i}]" for i in range(entry.buffers + 1)]
        parameters = ["void *"] * entry.buffers + ["int64_t"] * entry.dims + ["void *", "const void *"]
        lines += [
            f"int32_t {entry.symbol}({', '.join(parameters)});",
            f"size_t {entry.workspace_symbol}({'int64_t, ' * entry.dims}int32_t);",
            f"int32_t {entry.supported_symbol}(void);",
            f"static int32_t run{index}(void *const *buffers, const int64_t *dims, const void *context) {{",
            f"  harness_choices = dims + {entry.dims};",
            f"  return {entry.symbol}({', '.join([*buffers[:-1], *dims, buffers[-1], 'context'])});",
            "}",
            f"static size_t size{index}(const int64_t *dims, int32_t threads) {{",
            f"  return {entry.workspace_symbol}({', '.join([*dims, 'threads'])});",
            "}",
        ]
        wait = f"{entry.symbol.removesuffix('_run')}_wait" if is_for_gpu else "NULL"
        lines += [f"int32_t {wait}(const void *, const void *);"] if is_for_gpu else []
        rows.append(f"  {{run{index}, size{index}, {entry.supported_symbol}, {wait}}},")
    return "\n".join([*lines, "const harness_function harness_functions[] = {", *rows, "};", ""])
