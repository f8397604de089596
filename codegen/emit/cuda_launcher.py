"""The .cu file of a CUDA library: its kernels, and entry points that check the arguments and enqueue them."""

from collections.abc import Sequence
from itertools import groupby

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.cuda_kernels import Choice, KernelSet
from opkiln.codegen.emit.interface import Entry, Interface
from opkiln.codegen.emit.text import braced, c_file, comment, indent, paragraphs, shape_text
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Call, Function, Pointer, SetupCall
from opkiln.codegen.settings import Settings
from opkiln.schedules.sizes import Size

HEADER_NAME = "module.h"  # NAME.h could hide one of CUDA's own headers
_HEADERS = ("cuda_runtime.h", "math.h", "math_constants.h", "pthread.h", "type_traits")


def verdict_bytes(function: Function) -> int:
    """Set-ups run on the device, so their status is kept at the start of the workspace."""
    return WORKSPACE_ALIGNMENT if any(isinstance(step, SetupCall) for step in function.steps) else 0


def wait_signature(entry: Entry) -> str:
    return f"int32_t {entry.prefix}_wait(const void *workspace, const opkiln_context *context)"


def last_error_signature(interface: Interface) -> str:
    return f"const char *{interface.name}_last_error(void)"


def launcher_text(interface: Interface, functions: Sequence[Function], pool: ConstantPool, settings: Settings) -> str:
    """Also fills the pool."""
    kernels, space = KernelSet(settings), f"{interface.name}_cuda"
    writers = [
        _FunctionWriter(entry, function, f"function{number}", kernels, pool)
        for number, (entry, function) in enumerate(zip(interface.entries, functions, strict=True))
    ]
    launchers = [writer.lines() for writer in writers]
    has_half = any("half" in line for definition in kernels.definitions for line in definition)
    headers = [*_HEADERS, *(["cuda_fp16.h"] if has_half else [])]
    constants = [
        f"#define CONSTANT_BYTES {pool.size}",
        f"#define HOST_CONSTANTS {pool.symbol}",
        c_file("cuda_constants.h").rstrip(),
    ]
    lines = paragraphs(
        [f"/* The kernels and launcher of {interface.name}. It is compiled without FMA contraction. */"],
        [f'#include "{HEADER_NAME}"', *(f"#include <{header}>" for header in headers)],
        [pool.declaration.replace("extern", 'extern "C"', 1)],
        [f"namespace {space} {{"],
        [c_file("cuda_device.h").rstrip()],
        *kernels.definitions,
        [c_file("cuda_launch.h").rstrip()],
        constants if pool.size else [],
        *launchers,
        ["}"],
        [f"int32_t {interface.supported_symbol}(void) {{ return {space}::is_supported(); }}"],
        [f"{last_error_signature(interface)} {{ return {space}::last_error; }}"],
        *(writer.entry_points(space) for writer in writers),
    )
    return "\n".join(lines) + "\n"


class _FunctionWriter:
    def __init__(self, entry: Entry, function: Function, label: str, kernels: KernelSet, pool: ConstantPool) -> None:
        self._entry, self._function, self._label, self._kernels = entry, function, label, kernels
        self._constant_offsets = [pool.offset_of(array) for array in function.constants]
        self._has_verdict = verdict_bytes(function) > 0
        self._variables = [*entry.tensor_variables, *entry.dim_variables, "workspace"]

    def lines(self) -> list[str]:
        start = ["const cudaStream_t stream = stream_of(context);", "void *constants = NULL;"]
        if any(array.nbytes for array in self._function.constants):
            start.append("TRY(find_constants(&constants));")
        setup_kernels: list[list[str]] = []
        calls = []
        for _, run in groupby(self._function.steps, type):
            steps, gated = list(run), bool(setup_kernels)
            if setups := [step for step in steps if isinstance(step, SetupCall)]:
                name = f"{self._label}_setup{len(setup_kernels)}"
                setup_kernels.append(self._setup_kernel(name, setups, gated))
                calls.append(f"TRY(launch({name}, 1, 1, stream, {', '.join(self._variables)}, constants));")
            else:
                calls += [line for step in steps for line in self._call(step, gated)]
        checks = [*self._entry.argument_checks(), *self._entry.limit_checks(self._function.limits)]
        body = paragraphs(checks, start, calls, ["return OPKILN_OK;"])
        return paragraphs(*setup_kernels, braced(f"static {self._entry.definition(self._label)}", body))

    def entry_points(self, space: str) -> list[str]:
        entry, verdict = self._entry, "workspace" if self._has_verdict else "NULL"
        wait = [f"return {space}::wait_for({space}::stream_of(context), {verdict});"]
        if self._has_verdict:
            wait.insert(0, "if (!workspace) return OPKILN_NULL_POINTER;")
        run = f"return {space}::{self._label}({', '.join(self._variables)}, context);"
        return paragraphs(
            entry.workspace_function(),
            braced(entry.definition(entry.symbol), [run]),
            braced(wait_signature(entry), wait),
        )

    def _setup_kernel(self, symbol: str, setups: Sequence[SetupCall], gated: bool) -> list[str]:
        """One thread runs neighbouring set-ups, until one refuses its values or an earlier one has."""
        helpers, body = [], [f"int32_t status = {'*(int32_t *)workspace' if gated else 'OPKILN_OK'};"]
        for number, setup in enumerate(setups):
            name = f"{symbol}_{number}"
            helpers.append(braced(f"static __device__ int32_t {name}({setup.parameters})", setup.body.splitlines()))
            arguments = ", ".join(map(self._argument, setup.arguments))
            body += [comment(", ".join(setup.layers)), f"if (status == OPKILN_OK) status = {name}({arguments});"]
        entry = self._entry
        parameters = [*entry.parameters(entry.tensor_variables, entry.dim_variables)[:-1], "const void *constants"]
        opening = f"static __global__ void {symbol}({', '.join(parameters)})"
        return paragraphs(*helpers, braced(opening, [*body, "*(int32_t *)workspace = status;"]))

    def _call(self, call: object, gated: bool) -> list[str]:
        assert isinstance(call, Call), "a GPU runs no bands"
        if call.tasks == 0:
            return []
        lines = [comment(f"{', '.join(call.layers)} {shape_text(call.kernel.workload.shape)}")]
        for number, choice in enumerate(self._kernels.choices(call, gated)):
            aligned = [f"is_aligned({self._argument(pointer)}, {size})" for pointer, size in choice.alignments]
            test = (
                "" if choice.is_certain else f"if ({' && '.join([*map(self._entry.c_test, choice.limits), *aligned])})"
            )
            opening = f"{'else' if number else ''} {test}".strip()
            launch = self._launch(call, choice, gated)
            lines += [opening, *indent([launch])] if opening else [launch]
        return lines

    def _launch(self, call: Call, choice: Choice, gated: bool) -> str:
        arguments = [*map(self._argument, call.arguments), *(["at(workspace)"] if gated else [])]
        blocks = self._entry.c_size(choice.blocks)
        return f"TRY(launch({choice.symbol}, {blocks}, {choice.threads}, stream, {', '.join(arguments)}));"

    def _argument(self, argument: Pointer | Size) -> str:
        if not isinstance(argument, Pointer):
            return self._entry.c_size(argument)
        base, offset = f"{argument.space}{argument.index}", argument.offset
        if argument.space == "constant":
            base, offset = "constants", offset + self._constant_offsets[argument.index]
        elif argument.space == "workspace":
            base, offset = "workspace", offset + verdict_bytes(self._function)
        return f"at({base}, {self._entry.c_size(offset)})" if offset else f"at({base})"
