"""One lowered function as static C: its steps in order, each called directly or shared among threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.interface import Entry
from opkiln.codegen.emit.manifest import Timer
from opkiln.codegen.emit.text import braced, comment, paragraphs, shape_text
from opkiln.codegen.program import Bands, Call, Function, Pointer, SetupCall, Stage
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.sizes import Size, is_open, most

# Handing out a chunk and waiting for it takes about a microsecond, in which a core does about this much.
STEPS_PER_CHUNK = 1 << 16
# Elementwise kernels wait for memory: a byte costs them about as much time as two multiply-adds cost a product.
STEPS_PER_BYTE = 2


@dataclass
class ModuleParts:
    """What the functions of one library share."""

    kernels: Mapping[Kernel, str]  # their symbols
    constants: ConstantPool
    timer_symbol: str | None  # set in a profiling build
    timers: list[Timer] = field(default_factory=list)
    uses_threads: bool = False


class FunctionWriter:
    """Writes `static int32_t LABEL(...)`, which takes what `NAME_run` takes.

    A step that threads may share is a function of its own, and finds the call's values in a frame.
    """

    def __init__(self, parts: ModuleParts, entry: Entry, function: Function, label: str, variant: str) -> None:
        self._parts, self._entry, self._function, self._label, self._variant = parts, entry, function, label, variant
        self._constant_offsets = [parts.constants.offset_of(array) for array in function.constants]
        self._helpers: list[list[str]] = []
        self._has_frame = False

    def lines(self) -> list[str]:
        body = []
        for number, step in enumerate(self._function.steps):
            name = f"{self._label}_step{number}"
            match step:
                case SetupCall():
                    body += self._setup(name, step)
                case Bands():
                    body += self._bands(name, step)
                case Call():
                    body += self._call(name, step)
        frame_type, frame = self._frame() if self._has_frame else ([], [])
        statements = paragraphs(self._entry.limit_checks(self._function.limits), frame, body, ["return OPKILN_OK;"])
        return paragraphs(
            frame_type, *self._helpers, braced(f"static {self._entry.definition(self._label)}", statements)
        )

    def _frame(self) -> tuple[list[str], list[str]]:
        """The frame's type, and the statements that make one."""
        entry, function = self._entry, self._function
        members = [pointer + name for pointer, name in zip(entry.tensor_types, entry.tensor_variables, strict=True)]
        members += [*(f"int64_t {dim}" for dim in entry.dim_variables), "void *workspace"]
        values = ", ".join(f".{name} = {name}" for name in (*entry.tensor_variables, *entry.dim_variables, "workspace"))
        scratch = (
            self._address(Pointer("workspace", offset=function.workspace_bytes)) if function.scratch_bytes else "0"
        )
        return braced("typedef struct", (f"{member};" for member in members), f"}} {self._label}_frame;"), [
            f"{self._label}_frame frame = {{{values}}};",
            f"const team threads = {{&frame, context, {scratch}, {function.scratch_bytes}}};",
        ]

    def _setup(self, name: str, setup: SetupCall) -> list[str]:
        self._helpers.append(braced(f"static int32_t {name}({setup.parameters})", setup.body.splitlines()))
        values = (
            f"(void *)({self._address(a)})" if isinstance(a, Pointer) else self._entry.c_size(a)
            for a in setup.arguments
        )
        arguments = ", ".join(values)
        call = [f"const int32_t status = {name}({arguments});", "if (status) return status;"]
        return [comment(f"{', '.join(setup.layers)}: set-up"), "{", *(f"  {line}" for line in call), "}"]

    def _call(self, name: str, call: Call) -> list[str]:
        if call.tasks == 0:
            return []
        chunks, tasks = _useful_chunks([call]), self._entry.c_size(call.tasks)
        if most(chunks) < 2 or most(call.tasks) < 2 * call.grain:
            guard = f"if ({tasks} > 0) " if is_open(call.tasks) else ""
            return [_describe(call), guard + self._kernel_call(call, self._arguments(call), "0", tasks)]
        self._step_function(name, [self._kernel_call(call, self._arguments(call, in_step=True), "begin", "end")])
        return [_describe(call), f"share(&threads, {name}, {tasks}, {call.grain}, {self._entry.c_size(chunks)});"]

    def _bands(self, name: str, bands: Bands) -> list[str]:
        """Bands are the tasks. A thread's first band computes all that it needs, and later ones reuse its last rows."""
        tables, carries, calls = [], [], []
        for number, stage in enumerate(bands.stages):
            row = f"stage{number}[band]"
            columns = _band_columns(stage)
            tables += _table(f"stage{number}", columns)
            if "bytes" in columns:
                carries.append(f"memmove(scratch + {row}.to, scratch + {row}.from, {row}.bytes);")
            arguments = self._arguments(stage.call, in_step=True)
            arguments = [f"{a} + {row}.shift{i}" if f"shift{i}" in columns else a for i, a in enumerate(arguments)]
            calls += [
                _describe(stage.call),
                f"first = band == begin ? {row}.begin : {row}.resume;",
                f"if (first < {row}.end) {self._kernel_call(stage.call, arguments, 'first', f'{row}.end')}",
            ]
        resuming = braced("if (band > begin)", carries) if carries else []
        loop = braced("for (int64_t band = begin, first; band < end; band++)", [*resuming, *calls])
        self._step_function(name, [*tables, *loop])
        chain = [stage.call for stage in bands.stages]
        count, layers = len(bands.stages[0].ranges), [layer for call in chain for layer in call.layers]
        return [
            comment(f"in {count} bands of rows: {', '.join(dict.fromkeys(layers))}"),
            f"share(&threads, {name}, {count}, 1, {_useful_chunks(chain)});",
        ]

    def _step_function(self, name: str, body: list[str]) -> None:
        self._has_frame = self._parts.uses_threads = True
        opening = f"static void {name}(const void *frame, char *scratch, int64_t begin, int64_t end)"
        self._helpers.append(braced(opening, [f"const {self._label}_frame *f = frame;", *body]))

    def _arguments(self, call: Call, in_step: bool = False) -> list[str]:
        return [
            self._address(a, in_step) if isinstance(a, Pointer) else self._entry.c_size(a, "f->" if in_step else "")
            for a in call.arguments
        ]

    def _address(self, pointer: Pointer, in_step: bool = False) -> str:
        holder, offset = "f->" if in_step else "", pointer.offset
        match pointer.space:
            case "constant":
                base, offset = self._parts.constants.symbol, offset + self._constant_offsets[pointer.index]
            case "scratch" if in_step:
                base = "scratch"
            case "scratch":  # the calling thread is worker 0
                base, offset = "(char *)workspace", offset + self._function.workspace_bytes
            case "workspace":
                base = f"(char *){holder}workspace"
            case space:
                base = f"(const char *){holder}{space}{pointer.index}"
        return f"{base} + {self._entry.c_size(offset, holder)}" if offset else base

    def _kernel_call(self, call: Call, arguments: Sequence[str], begin: str, end: str) -> str:
        parts = self._parts
        expression = f"{parts.kernels[call.kernel]}({', '.join([*arguments, begin, end])})"
        if parts.timer_symbol is None:
            return f"{expression};"
        family = call.kernel.family.name
        steps, moved = (0 if is_open(size) else size for size in (call.steps, call.bytes_moved))
        parts.timers.append(Timer(self._entry.name, self._variant, call.layers, family, steps, moved))
        return f"TIMED({parts.timer_symbol}[{len(parts.timers) - 1}], {expression});"


def _describe(call: Call) -> str:
    return comment(f"{call.kernel.family.name}{shape_text(call.kernel.workload.shape)}: {', '.join(call.layers)}")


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
