"""The walk over a lowered function's steps, which the CPU's driver and the CUDA launcher share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count, zip_longest
from typing import ClassVar

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.interface import C_MAXIMUM, run_prototype
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.emit.text import braced, comment, paragraphs, shape_text
from opkiln.codegen.program import Bands, Call, Function, OpenBands, Pointer, Repeat, SetupCall, Step
from opkiln.codegen.status import Status
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Size, dimensions_in, is_open, most, spelled


class FunctionWriter(ABC):
    """Writes `static int32_t LABEL(...)`, which takes what `NAME_run` takes, checks the limits and runs the steps.

    A `holder` is what stands before the call's variables where a helper finds them in a structure.
    """

    setup_qualifiers: ClassVar[str] = "static"

    def __init__(self, signature: Signature, function: Function, label: str, pool: ConstantPool) -> None:
        self.signature, self.function, self.label, self.pool = signature, function, label, pool
        self._constant_offsets = [pool.offset_of(array) for array in function.constants]
        self._helpers: list[list[str]] = []  # definitions that come before the function's own
        self._dims, self._numbers = [*signature.dims, *function.inner_dims], count()
        self._inner_variables = [f"dim{i}" for i in range(len(signature.dims), len(self._dims))]
        self._known, self._waiting = set[str](), [limit for limit in function.limits if is_open(limit.size)]

    def lines(self) -> list[str]:
        function, checks = self.function, self._checks(self.signature.dims)
        body = self._walk(function.steps)
        inner = [
            f"int64_t {variable} = {self._size(function.definitions.get(name, 0))}; {comment(name)}"
            for name, variable in zip(function.inner_dims, self._inner_variables, strict=True)
        ]
        statements = paragraphs(checks, inner, self._prologue(), body, ["return OPKILN_OK;"])
        return paragraphs(*self._helpers, braced(f"static {run_prototype(self.signature, self.label)}", statements))

    def _checks(self, names: Sequence[str]) -> list[str]:
        """Of the limits that waited for these dimensions. Those of one dimension come first, so none overflows."""
        self._known.update(names)
        ready = [limit for limit in self._waiting if self._known >= {each.name for each in dimensions_in(limit.size)}]
        self._waiting = [limit for limit in self._waiting if limit not in ready]
        tests = dict.fromkeys(map(self._test, sorted(ready, key=lambda limit: str(limit.size) not in self._known)))
        return [f"if (!({test})) return {Status.BAD_DIMENSION.c_name};" for test in tests]

    def _walk(self, steps: Sequence[Step]) -> list[str]:
        lines: list[str] = []
        setups: list[str] = []
        for step, following in zip_longest(steps, steps[1:]):
            name = f"{self.label}_step{next(self._numbers)}"
            match step:
                case SetupCall():
                    setups += self._setup(name, step)
                    if step.defines or not isinstance(following, SetupCall):
                        lines, setups = lines + self._setups(f"{name}_setups", setups), []
                    if step.defines:
                        size = next(each for each in reversed(step.arguments) if isinstance(each, Pointer))
                        lines += self._with_value(size, "int64_t", partial(self._assignment, step.defines))
                        lines += self._checks([step.defines])
                case Repeat():
                    lines += self._repeat(step)
                case Bands() | OpenBands():
                    lines += self._bands(name, step)
                case Call() if step.tasks != 0:
                    lines += [described(step), *self._call_or_rival(name, step)]
        return lines

    def _call_or_rival(self, name: str, call: Call) -> list[str]:
        own = self._call(name, call)
        return switched(call, own, [self._call(f"{name}_{rival.option}", rival) for rival in call.rivals])

    def _repeat(self, repeat: Repeat) -> list[str]:
        def leaving(flag: str) -> str:
            return f"if ({'!' * repeat.wanted}{flag}) break;"

        body = self._with_value(repeat.flag, "uint8_t", leaving) if repeat.flag else []
        body += [self._assignment(repeat.counter, "pass")] if repeat.counter else []
        opening = f"for (int64_t pass = 0; pass < {self._size(repeat.count)}; pass++)"
        return [comment(", ".join(repeat.layers)), *braced(opening, [*body, *self._walk(repeat.steps)])]

    def _assignment(self, name: str, value: str) -> str:
        return f"dim{self._dims.index(name)} = {value};"

    @abstractmethod
    def _with_value(self, pointer: Pointer, c_type: str, statement: Callable[[str], str]) -> list[str]:
        """Run a statement on a value that earlier steps have stored."""

    def _setup(self, name: str, setup: SetupCall) -> list[str]:
        opening = f"{self.setup_qualifiers} int32_t {name}({setup.parameters})"
        self._helpers.append(braced(opening, setup.body.splitlines()))
        call = f"{name}({', '.join(map(self._argument, setup.arguments))})"
        return [comment(f"{', '.join(setup.layers)}: set-up"), f"if (status == OPKILN_OK) status = {call};"]

    @abstractmethod
    def _prologue(self) -> list[str]:
        """What the steps need declared. It is asked for once they are written."""

    @abstractmethod
    def _setups(self, name: str, statements: Sequence[str]) -> list[str]:
        """Run the statements of neighbouring set-ups, which keep their verdict in a variable `status`."""

    @abstractmethod
    def _call(self, name: str, call: Call) -> list[str]: ...

    def _bands(self, name: str, bands: Bands | OpenBands) -> list[str]:
        raise AssertionError("only a CPU runs bands")

    @abstractmethod
    def _argument(self, argument: Pointer | Size) -> str:
        """A size, or an address that converts to whichever pointer is wanted."""

    def _spelled(self, argument: Pointer | Size, bases: dict[str, str], holder: str = "") -> str:
        """A size, or an address of bytes. `bases` has the start of each space that is no variable of the call."""
        if not isinstance(argument, Pointer):
            return self._size(argument, holder)
        space, index = argument.space, argument.index
        base = bases.get(space, f"(char *){holder}{space}{'' if space == 'workspace' else index}")
        offset = argument.offset + (self._constant_offsets[index] if space == "constant" else 0)
        return f"{base} + {self._size(offset, holder)}" if offset else base

    def _size(self, size: Size, holder: str = "") -> str:
        return spelled(size, lambda name: f"{holder}dim{self._dims.index(name)}", C_MAXIMUM)

    def _test(self, limit: Limit) -> str:
        """Whether a size meets the limit. Products that could overflow int64 are judged as doubles."""
        size = self._size(limit.size, "(double)" * (most(limit.size) >= 2**62))
        test = f"{size} >= {limit.least} && {size} <= {limit.most}"
        return test if limit.multiple == 1 else f"{test} && ({self._size(limit.size)}) % {limit.multiple} == 0"


def switched(call: Call, own: list[str], of_rivals: Sequence[list[str]]) -> list[str]:
    """Statements that run a call's own, or those of the rival that is chosen."""
    labels = ["default:", *(f"case {rival.option}:" for rival in call.rivals)]
    cases = (braced(label, lines, "} break;") for label, lines in zip(labels, [own, *of_rivals], strict=True))
    return braced(f"switch (harness_choices[{call.selector}])", [*chain(*cases)]) if call.rivals else own


def described(call: Call) -> str:
    return comment(f"{call.kernel.family.name}{shape_text(call.kernel.workload.shape)}: {', '.join(call.layers)}")
