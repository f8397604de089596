"""The .cu file of a CUDA library: its kernels, and entry points that check the arguments and enqueue them."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.cuda_kernels import Choice, KernelSet
from opkiln.codegen.emit.interface import entry_points, forwarded, parameters, variables
from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.steps import FunctionWriter
from opkiln.codegen.emit.text import braced, c_file, indent, paragraphs
from opkiln.codegen.program import (
    MOST_SIDE_BY_SIDE,
    WORKSPACE_ALIGNMENT,
    Call,
    Function,
    Pointer,
    Repeat,
    SetupCall,
    Step,
    every_step,
)
from opkiln.schedules.sizes import Size

HEADER_NAME = "module.h"  # NAME.h could hide one of CUDA's own headers
WAIT = "int32_t {}_wait(const void *workspace, const opkiln_context *context)"
LAST_ERROR = "const char *{}_last_error(void)"
_HEADERS = ("cuda_runtime.h", "math.h", "math_constants.h", "pthread.h", "type_traits")


def verdict_bytes(function: Function) -> int:
    """Set-ups run on the device, so their status is kept at the start of the workspace."""
    return WORKSPACE_ALIGNMENT if any(isinstance(step, SetupCall) for step in every_step(function.steps)) else 0


def device_file(module: str, definitions: Sequence[list[str]], before: list[str], after: list[str]) -> str:
    """Kernels with all that they call, and `after` them the rest of the module's namespace."""
    text = "".join(line for definition in definitions for line in definition)
    headers = [*_HEADERS, *(["cuda_fp16.h"] if "half" in text else [])]
    lines = paragraphs(
        [f"/* The kernels and launcher of {module}. It is compiled without FMA contraction. */"],
        [*(f"#include <{header}>" for header in headers), *before],
        [f"namespace {module}_cuda {{"],
        [c_file("cuda_device.h").rstrip()],
        [c_file("cuda_matrix.h").rstrip()] if "await_copies" in text else [],
        *definitions,
        after,
        ["}"],
    )
    return "\n".join(lines) + "\n"


def launcher_text(
    manifest: Manifest,
    functions: Sequence[Function],
    pool: ConstantPool,
    kernels: KernelSet,
    writer: Callable[..., "CudaWriter"],
) -> str:
    """Also fills the pool."""
    space = f"{manifest.name}_cuda"
    writers = [
        writer(kernels, signature, function, f"function{number}", pool)
        for number, (signature, function) in enumerate(zip(manifest.functions, functions, strict=True))
    ]
    launchers = [each.lines() for each in writers]
    constants = [
        f"#define CONSTANT_BYTES {pool.size}",
        f"#define HOST_CONSTANTS {pool.symbol}",
        c_file("cuda_context.h").rstrip(),
    ]
    level = [f"#define MOST_SIDE_BY_SIDE {MOST_SIDE_BY_SIDE}", c_file("cuda_level.h").rstrip()]
    inner = paragraphs(
        [c_file("cuda_launch.h").rstrip()],
        constants,
        level if any(call.beside_previous for function in functions for call in function.calls) else [],
        *launchers,
        braced("static int32_t load_kernels()", [*kernels.loads(), "return OPKILN_OK;"]),
    )
    outer = paragraphs(
        [f"int32_t {manifest.supported_symbol}(void) {{ return {space}::is_supported(); }}"],
        [f"{LAST_ERROR.format(manifest.name)} {{ return {space}::last_error; }}"],
        *(each.entry_points(space) for each in writers),
    )
    declarations = [f'#include "{HEADER_NAME}"', "", f'extern "C" {pool.declaration}']
    return "\n".join([device_file(manifest.name, kernels.definitions, declarations, inner), *outer, ""])


def _overlaps(step: Step | None) -> bool:
    return isinstance(step, Call) and step.beside_previous


class CudaWriter(FunctionWriter):
    """Once a kernel of set-ups has been launched, later kernels are gated by its verdict."""

    setup_qualifiers = "static __device__"

    def __init__(
        self, kernels: KernelSet, signature: Signature, function: Function, label: str, pool: ConstantPool
    ) -> None:
        super().__init__(signature, function, label, pool)
        self._kernels, self._verdict_bytes, self._gated = kernels, verdict_bytes(function), False

    def entry_points(self, space: str) -> list[str]:
        wait = ["if (!workspace) return OPKILN_NULL_POINTER;"] if self._verdict_bytes else []
        wait.append(f"return {space}::wait_for({space}::stream_of(context), {'workspace' if wait else 'NULL'});")
        zeroing = f"return {space}::zeroed(state, bytes);"
        run = entry_points(self.signature, [forwarded(self.signature, f"{space}::{self.label}")], zeroing)
        return paragraphs(run, braced(WAIT.format(self.signature.prefix), wait))

    def _prologue(self) -> list[str]:
        stream = "const cudaStream_t stream = stream_of(context);"
        return [stream, "void *constants = NULL;", "TRY(find_constants(&constants));"]

    def _setups(self, name: str, statements: Sequence[str]) -> list[str]:
        """One thread runs them, until one refuses its values or an earlier one has."""
        declared = [*parameters(self.signature), *map("int64_t {}".format, self._inner_variables)]
        opening = f"static __global__ void {name}({', '.join(declared)}, const void *constants)"
        start = f"int32_t status = {'*(int32_t *)workspace' if self._gated else 'OPKILN_OK'};"
        self._helpers.append(braced(opening, [start, *statements, "*(int32_t *)workspace = status;"]))
        self._gated, self._kernels.shared_bytes[name] = True, 0
        values = [*variables(self.signature), *self._inner_variables]
        return [f"TRY(launch({name}, 1, 1, 0, stream, {', '.join(values)}, constants));"]

    def _repeat(self, repeat: Repeat) -> list[str]:
        """A body may run any number of times, so the verdict must be in place before it."""
        has_setups = any(isinstance(step, SetupCall) for step in every_step(repeat.steps))
        first = self._setups(f"{self.label}_start", []) if has_setups and not self._gated else []
        return [*first, *super()._repeat(repeat)]

    def _with_value(self, pointer: Pointer, c_type: str, statement: Callable[[str], str]) -> list[str]:
        """The host decides what is launched next, so it waits for the value."""
        verdict = "workspace" if self._gated else "NULL"
        copy = f"cudaMemcpyAsync(&value, {self._argument(pointer)}.bytes, sizeof value, cudaMemcpyDeviceToHost, stream)"
        lines = [
            f"{c_type} value;",
            f"TRY(status_of({copy}));",
            f"TRY(wait_for(stream, {verdict}));",
            statement("value"),
        ]
        return ["{", *indent(lines), "}"]

    def _walk(self, steps: Sequence[Step]) -> list[str]:
        """Calls that may overlap stand in a block of their own."""
        runs: list[list[Step]] = []
        for step, following in zip_longest(steps, steps[1:]):
            continues = runs and not _overlaps(runs[-1][-1]) and not _overlaps(following)
            runs += [] if _overlaps(step) or continues else [[]]
            runs[-1].append(step)
        lines = []
        for run in runs:
            if not _overlaps(run[-1]):
                lines += super()._walk(run)
                continue
            body = self._level()
            for call in run:
                body += [*super()._walk([call]), f"TRY(level.{'join' if call is run[-1] else 'next'}());"]
            lines += ["{", *indent(body), "}"]
        return lines

    def _level(self) -> list[str]:
        return ["Level level(stream);"]

    def _call(self, name: str, call: Call) -> list[str]:
        return self._launches(call, self._gated)

    def _launches(self, call: Call, gated: bool) -> list[str]:
        arguments = ", ".join([*map(self._argument, call.arguments), *(["at(workspace)"] if gated else [])])
        lines = []
        for number, choice in enumerate(self._kernels.choices(call, gated)):
            tests = list(map(self._test, choice.limits))
            tests += [f"is_aligned({self._argument(pointer)}, {size})" for pointer, size in choice.alignments]
            opening = f"{'else ' if number else ''}if ({' && '.join(tests)})" if tests else "else" if number else ""
            launch = self._launch(choice, arguments)
            lines += [opening, *indent([launch])] if opening else [launch]
        return lines

    def _launch(self, choice: Choice, arguments: str) -> str:
        extents = f"{self._size(choice.blocks)}, {choice.threads}, {choice.shared_bytes}"
        return f"TRY(launch({choice.symbol}, {extents}, stream, {arguments}));"

    def _argument(self, argument: Pointer | Size) -> str:
        bases = {"constant": "(char *)constants"}
        if self._verdict_bytes:
            bases["workspace"] = f"(char *)workspace + {self._verdict_bytes}"
        return f"at({self._spelled(argument, bases)})" if isinstance(argument, Pointer) else self._size(argument)
