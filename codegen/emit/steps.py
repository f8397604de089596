"""The walk over a lowered function's steps, which the CPU's driver and the CUDA launcher share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar

from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.emit.interface import run_prototype
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.emit.text import braced, comment, paragraphs, shape_text
from opkiln.codegen.program import Bands, Call, Function, Pointer, SetupCall
from opkiln.codegen.status import Status
from opkiln.schedules.sizes import Limit, Size, is_open, spelled


class FunctionWriter(ABC):
    """Writes `static int32_t LABEL(...)`, which takes what `NAME_run` takes, checks the limits and runs the steps.

    A `holder` is what stands before the call's variables where a helper finds them in a structure.
    """

    setup_qualifiers: ClassVar[str] = "static"

    def __init__(self, signature: Signature, function: Function, label: str, pool: ConstantPool) -> None:
        self.signature, self.function, self.label, self.pool = signature, function, label, pool
        self._constant_offsets = [pool.offset_of(array) for array in function.constants]
        self._helpers: list[list[str]] = []  # definitions that come before the function's own

    def lines(self) -> list[str]:
        body = self._walk()
        tests = dict.fromkeys(self._test(limit) for limit in self.function.limits if is_open(limit.size))
        checks = [f"if (!({test})) return {Status.BAD_DIMENSION.c_name};" for test in tests]
        statements = paragraphs(checks, self._prologue(), body, ["return OPKILN_OK;"])
        return paragraphs(*self._helpers, braced(f"static {run_prototype(self.signature, self.label)}", statements))

    def _walk(self) -> list[str]:
        lines = []
        for _, neighbours in groupby(enumerate(self.function.steps), lambda numbered: type(numbered[1])):
            setups = []
            for number, step in neighbours:
                name = f"{self.label}_step{number}"
                match step:
                    case SetupCall():
                        setups += self._setup(name, step)
                    case Bands():
                        lines += self._bands(name, step)
                    case Call() if step.tasks != 0:
                        lines += [described(step), *self._call(name, step)]
            lines += self._setups(f"{name}_setups", setups) if setups else []
        return lines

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

    def _bands(self, name: str, bands: Bands) -> list[str]:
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
        return spelled(size, lambda name: f"{holder}dim{self.signature.dims.index(name)}")

    def _test(self, limit: Limit) -> str:
        """Whether a size meets the limit. Products are judged as doubles, since they could overflow int64."""
        size = self._size(limit.size, "" if str(limit.size) in self.signature.dims else "(double)")
        test = f"{size} >= {limit.least} && {size} <= {limit.most}"
        return test if limit.multiple == 1 else f"{test} && ({self._size(limit.size)}) % {limit.multiple} == 0"


def described(call: Call) -> str:
    return comment(f"{call.kernel.family.name}{shape_text(call.kernel.workload.shape)}: {', '.join(call.layers)}")
