"""The C file of a CPU library: it checks the arguments, picks a variant and calls the kernels."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from opkiln.codegen.emit import weights
from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.dispatch import dispatch_lines
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.interface import entry_points, forwarded, parameters, variables
from opkiln.codegen.emit.manifest import Manifest, Signature, Timer
from opkiln.codegen.emit.steps import FunctionWriter, described, switched
from opkiln.codegen.emit.text import braced, c_file, comment, indent, paragraphs
from opkiln.codegen.program import Bands, Call, Function, OpenBands, Pointer, Stage, every_step
from opkiln.codegen.status import Status
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.sizes import Size, is_open, most
from opkiln.targets.machines import Cpu
from opkiln.targets.stack_probes import stack_probe
from opkiln.targets.toolchain import Toolchain

CpuVariants = Mapping[Cpu, Sequence[Function]]

# Handing out a chunk and waiting for it takes about a microsecond, in which a core does about this much.
STEPS_PER_CHUNK = 1 << 16
# Elementwise kernels wait for memory: a byte costs them about as much time as two multiply-adds cost a product.
STEPS_PER_BYTE = 2

_STACK_WORDS_PER_VALUE = 4  # an argument is passed on, stored in the frame, and may be spilled
_VALUES_IN_STAGE = 6  # as many bytes as a stage of a chain takes in its table


class Driver:
    """`kernels` has each kernel's symbol. A driver that profiles times each call.

    With an `external` pool, which has all the constants already, the library's caller passes the weights.
    """

    def __init__(
        self,
        manifest: Manifest,
        variants: CpuVariants,
        kernels: Mapping[Kernel, str],
        profile: bool,
        external: ConstantPool | None = None,
    ) -> None:
        self.manifest, self.variants, self.kernels = manifest, variants, kernels
        self.functions = [function for functions in variants.values() for function in functions]
        self.pool, self._has_weights = external or ConstantPool(manifest.name), external is None
        self.timer_symbol = f"{manifest.name}_nanoseconds" if profile else None
        self.timers: list[Timer] = []
        self.uses_threads = self.uses_open_bands = False
        self.text = self._text()

    @property
    def used_kernels(self) -> list[Kernel]:
        return [*dict.fromkeys(call.kernel for function in self.functions for call in function.calls)]

    @property
    def stack_bytes(self) -> int:
        """A bound on what the driver adds to a kernel's stack."""

        def values(function: Function) -> int:
            widest = max((len(call.arguments) for call in function.calls), default=0)
            chains = [step for step in every_step(function.steps) if isinstance(step, OpenBands)]
            widest += max((sum(_VALUES_IN_STAGE + len(s.reads) for s in chain.stages) for chain in chains), default=0)
            return len(function.inputs) + len(function.outputs) + len(function.dims) + len(function.inner_dims) + widest

        machine = next(iter(self.variants))
        word_bytes = 4 if machine.one_core else 8  # the frames that threads share hold sizes of 64 bits
        words = _STACK_WORDS_PER_VALUE * max(map(values, self.functions))
        return machine.architecture.driver_stack_bytes + word_bytes * words

    def compile(self, toolchain: Toolchain, work: Path, flags: Sequence[str] = ()) -> list[Path]:
        """The objects of the driver and of the constants."""
        (work / f"{self.manifest.name}.h").write_text(header_text(self.manifest), encoding="ascii")
        (work / "driver.c").write_text(self.text, encoding="utf-8")
        constants = [self.pool.compile(toolchain, work)] if self._has_weights else []
        return [toolchain.compile(work / "driver.c", work / "driver.o", flags), *constants]

    def _text(self) -> str:
        name = self.manifest.name
        definitions = [self._definitions(*numbered) for numbered in enumerate(self.manifest.functions)]
        has_choices = any(function.has_rivals for function in self.functions)
        timing = [c_file("timer.c").rstrip(), "", f"int64_t {self.timer_symbol}[{max(len(self.timers), 1)}];"]
        embedded = [f"extern {self.pool.declaration}"]
        constants = embedded if self._has_weights else weights.definitions(self.manifest, self.pool)
        hosted = ["#include <float.h>", "#include <math.h>", "#include <string.h>"]
        is_freestanding = next(iter(self.variants)).system.is_freestanding
        lines = paragraphs(
            [f"/* The driver of {name}. It is compiled for the baseline processor, without FMA contraction. */"],
            ["#define _POSIX_C_SOURCE 200809L"],
            [f'#include "{name}.h"'],
            [c_file("freestanding.h").rstrip()] if is_freestanding else hosted,
            _assembly(stack_probe(next(iter(self.variants)))),
            dispatch_lines(list(self.variants)),
            [f"int32_t {self.manifest.supported_symbol}(void) {{ return variant() >= 0; }}"],
            [c_file("share.c").rstrip()] if self.uses_threads else [],
            [c_file("open_bands.c").rstrip()] if self.uses_open_bands else [],
            [c_file("choices.h").rstrip()] if has_choices else [],
            timing if self.timer_symbol else [],
            [*constants, *self._kernel_declarations()],
            *definitions,
        )
        return "\n".join(lines) + "\n"

    def _definitions(self, number: int, signature: Signature) -> list[str]:
        """A function in each variant, and the entry points that choose among them."""
        versions, cases = [], []
        for index, (machine, functions) in enumerate(self.variants.items()):
            writer = _CpuWriter(self, machine, signature, functions[number], f"function{number}_variant{index}")
            versions += [[f"/* {signature.symbol} on {machine.name} */"], writer.lines()]
            cases.append(f"case {index}: {forwarded(signature, writer.label)}")
        switch = braced("switch (variant())", [*cases, f"default: return {Status.UNSUPPORTED_MACHINE.c_name};"])
        unset = [] if self._has_weights else [f"if (!{self.pool.symbol}) return {Status.NO_WEIGHTS.c_name};"]
        return paragraphs(
            *versions, entry_points(signature, [*unset, *switch], "return memset(state, 0, bytes), OPKILN_OK;")
        )

    def _kernel_declarations(self) -> list[str]:
        declarations = {}
        for call in (call for function in self.functions for call in function.calls_and_rivals):
            types = ["const void *" if isinstance(argument, Pointer) else "int32_t" for argument in call.arguments]
            symbol = self.kernels[call.kernel]
            declarations[symbol] = f"KERNEL {symbol}({', '.join([*types, 'int64_t begin', 'int64_t end'])});"
        return ['#define KERNEL __attribute__((visibility("hidden"))) void', *declarations.values()]


class _CpuWriter(FunctionWriter):
    """A step that threads may share is a function of its own, and finds the call's values in a frame."""

    def __init__(self, driver: Driver, machine: Cpu, signature: Signature, function: Function, label: str) -> None:
        super().__init__(signature, function, label, driver.pool)
        self._driver, self._machine, self._shares = driver, machine, False
        self._own_scratch = (
            f"(char *)workspace + {self._size(function.workspace_bytes)}"  # the calling thread is worker 0
        )

    def _prologue(self) -> list[str]:
        if not ((inner := self._inner_variables) or self._shares):
            return []
        members = (f"{member};" for member in (*parameters(self.signature), *map("int64_t {}".format, inner)))
        self._helpers.insert(0, braced("typedef struct", members, f"}} {self.label}_frame;"))
        values, size = (
            (f".{name} = {name}" for name in (*variables(self.signature), *inner)),
            self.function.scratch_bytes,
        )
        team = f"const team threads = {{&frame, context, {self._own_scratch if size else 0}, {size}}};"
        return [f"{self.label}_frame frame = {{{', '.join(values)}}};", *[team] * self._shares]

    def _assignment(self, name: str, value: str) -> str:
        return f"frame.dim{self._dims.index(name)} = {super()._assignment(name, value)}"

    def _with_value(self, pointer: Pointer, c_type: str, statement: Callable[[str], str]) -> list[str]:
        return [statement(f"*(const {c_type} *)({self._value(pointer)})")]

    def _setups(self, name: str, statements: Sequence[str]) -> list[str]:
        return ["{", *indent(["int32_t status = OPKILN_OK;", *statements, "if (status) return status;"]), "}"]

    def _call(self, name: str, call: Call) -> list[str]:
        chunks, tasks = _useful_chunks([call]), self._size(call.tasks)
        if self._machine.one_core or most(chunks) < 2 or most(call.tasks) < 2 * call.grain:
            guard = f"if ({tasks} > 0) " if is_open(call.tasks) else ""
            return [guard + self._kernel_call(call, self._arguments(call), "0", tasks)]
        self._step_function(name, [self._kernel_call(call, self._arguments(call, in_step=True), "begin", "end")])
        return [f"share(&threads, {name}, {tasks}, {call.grain}, {self._size(chunks)});"]

    def _bands(self, name: str, bands: Bands | OpenBands) -> list[str]:
        """Bands are the tasks. A thread's first band computes all that it needs, and later ones reuse its last rows."""
        if isinstance(bands, OpenBands):
            return self._open_bands(name, bands)
        tables, carries, calls = [], [], []
        for number, stage in enumerate(bands.stages):
            versions = []
            for each in (stage, *stage.rivals):
                table = f"stage{number}_{each.call.option}" if each.call.option else f"stage{number}"
                tables += _table(table, _band_columns(each))
                versions.append(self._stage_call(each, f"{table}[band]"))
            if "bytes" in _band_columns(stage):
                row = f"stage{number}[band]"
                carries.append(f"memmove(scratch + {row}.to, scratch + {row}.from, {row}.bytes);")
            calls += [described(stage.call), *switched(stage.call, versions[0], versions[1:])]
        resuming = braced("if (band > begin)", carries) if carries else []
        loop = braced("for (int64_t band = begin, first; band < end; band++)", [*resuming, *calls])
        self._step_function(name, [*tables, *loop])
        chain = [stage.call for stage in bands.stages]
        count, layers = len(bands.stages[0].ranges), [layer for call in chain for layer in call.layers]
        shared = f"share(&threads, {name}, {count}, 1, {_useful_chunks(chain)});"
        return [
            comment(f"in {count} bands of rows: {', '.join(dict.fromkeys(layers))}"),
            f"{name}(&frame, threads.scratch, 0, {count});" if self._machine.one_core else shared,
        ]

    def _stage_call(self, stage: Stage, row: str) -> list[str]:
        columns, arguments = _band_columns(stage), self._arguments(stage.call, in_step=True)
        arguments = [f"{a} + {row}.shift{i}" if f"shift{i}" in columns else a for i, a in enumerate(arguments)]
        return [
            f"first = band == begin ? {row}.begin : {row}.resume;",
            f"if (first < {row}.end) {self._kernel_call(stage.call, arguments, 'first', f'{row}.end')}",
        ]

    def _open_bands(self, name: str, bands: OpenBands) -> list[str]:
        def listed(*sizes: Size) -> str:
            return ", ".join(self._size(size, "f->") for size in sizes)

        self._driver.uses_open_bands, rows, reads = True, [], list[str]()
        for number, stage in enumerate(bands.stages):
            call = stage.call
            arguments = [
                f"c->results[{a.index}] + {a.offset}"
                if isinstance(a, Pointer) and a.space == "scratch"
                else self._value(a, True)
                for a in call.arguments
            ]
            body = [described(call), "const chain *c = frame;", self._kernel_call(call, arguments, "begin", "end")]
            self._step_function(f"{name}_{number}", body, "((const chain *)frame)->frame")
            sizes = (call.tasks, call.grain, _useful_chunks([call]), stage.first_task, stage.tasks_in_row, stage.rows)
            values = listed(*sizes, stage.unit, *vars(stage.held).values(), len(stage.reads))
            rows.append(f"{{{name}_{number}, {values}, reads + {len(reads)}}},")
            reads += [f"{{{listed(*vars(read).values())}}}," for read in stage.reads]
        body = [
            f"const {self.label}_frame *f = t->frame;",
            *braced("const chain_read reads[] =", reads, "};"),
            *braced("const chain_stage stages[] =", rows, "};"),
            f"run_chain(t, stages, {len(rows)}, {self._size(bands.images, 'f->')}, {bands.budget}, {bands.room});",
        ]
        self._helpers.append(braced(f"static __attribute__((noinline)) void {name}(const team *t)", body))
        layers = dict.fromkeys(layer for stage in bands.stages for layer in stage.call.layers)
        return [comment(f"in bands of rows, if the images are large: {', '.join(layers)}"), f"{name}(&threads);"]

    def _step_function(self, name: str, body: list[str], frame: str = "frame") -> None:
        self._shares = self._driver.uses_threads = True
        opening = f"static void {name}(const void *frame, char *scratch, int64_t begin, int64_t end)"
        self._helpers.append(braced(opening, [f"const {self.label}_frame *f = {frame};", *body]))

    def _argument(self, argument: Pointer | Size) -> str:
        return f"(void *)({self._value(argument)})" if isinstance(argument, Pointer) else self._value(argument)

    def _arguments(self, call: Call, in_step: bool = False) -> list[str]:
        return [self._value(argument, in_step) for argument in call.arguments]

    def _value(self, argument: Pointer | Size, in_step: bool = False) -> str:
        holder, scratch = ("f->", "scratch") if in_step else ("", self._own_scratch)
        return self._spelled(argument, {"constant": self.pool.symbol, "scratch": scratch}, holder)

    def _kernel_call(self, call: Call, arguments: Sequence[str], begin: str, end: str) -> str:
        driver, family = self._driver, call.kernel.family.name
        expression = f"{driver.kernels[call.kernel]}({', '.join([*arguments, begin, end])})"
        if driver.timer_symbol is None:
            return f"{expression};"
        steps, moved = (0 if is_open(size) else size for size in (call.steps, call.bytes_moved))
        if not call.option:  # a rival adds to the timer of the call before it
            driver.timers.append(Timer(self.signature.name, self._machine.name, call.layers, family, steps, moved))
        return f"TIMED({driver.timer_symbol}[{len(driver.timers) - 1}], {expression});"


def _assembly(lines: Sequence[str]) -> list[str]:
    return ["__asm__(", *indent([f'"{line}\\n"' for line in lines]), ");"] if lines else []


def _useful_chunks(calls: Sequence[Call]) -> Size:
    """How many threads the work is worth."""
    return sum(max(call.steps, STEPS_PER_BYTE * call.bytes_moved, key=most) for call in calls) // STEPS_PER_CHUNK


def _band_columns(stage: Stage) -> dict[str, Sequence[int]]:
    """A stage's table by column, without the shifts and carries that are always zero."""
    begins, ends = zip(*stage.ranges, strict=True)
    columns: dict[str, Sequence[int]] = {"begin": begins, "resume": stage.resumes, "end": ends}
    if any(size for _, _, size in stage.carries):
        columns.update(zip(("to", "from", "bytes"), zip(*stage.carries, strict=True), strict=True))
    return columns | {f"shift{i}": shifts for i, shifts in enumerate(zip(*stage.shifts, strict=True)) if any(shifts)}


def _table(name: str, columns: Mapping[str, Sequence[int]]) -> list[str]:
    width = 32 if all(abs(value) < 2**31 for column in columns.values() for value in column) else 64
    rows = [f"{{{', '.join(map(str, row))}}}," for row in zip(*columns.values(), strict=True)]
    return braced(f"static const struct {{ int{width}_t {', '.join(columns)}; }} {name}[] =", rows, "};")
