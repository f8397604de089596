"""Calls of the kernels whose sizes are run-time arguments, and the functions that are made of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opkiln.codegen.emit.status import Status
from opkiln.codegen.program import Call, Function, Pointer, Port, Scalar
from opkiln.codegen.settings import KnobsFor
from opkiln.codegen.sizes import Limit, Sizes, c_expression
from opkiln.schedules.sized_problems import SizedElementwise, SizedWorkload
from opkiln.targets.machines import Machine


@dataclass(frozen=True)
class Launch:
    workload: SizedWorkload
    pointers: tuple[Pointer, ...]  # each operand, then the output
    sizes: Sizes  # in the order of the workload's

    def call(self, layer: str, dims: Sequence[str], machine: Machine, knobs_for: KnobsFor | None = None) -> Call:
        from opkiln.codegen.lowering.launches import tuned  # these import TVM
        from opkiln.schedules.families import kernel_for

        kernel = tuned(kernel_for(self.workload, machine), knobs_for)
        family: Any = kernel.family()
        sizes = {name: c_expression(size, dims) for name, size in zip(self.workload.sizes, self.sizes, strict=True)}
        factors = {name: size if size.isalnum() else f"({size})" for name, size in sizes.items()}
        tasks = family.task_count(self.workload, machine, kernel.knobs, factors)
        steps = " * ".join(factors[extent] for extent in ("batch", "rows", "columns") if extent in factors)
        scalars = [Scalar("int64_t", size) for size in sizes.values()]
        return Call((layer,), kernel, (*self.pointers, *scalars), tasks, grain=1, steps=steps)


@dataclass(frozen=True)
class GeneralCall:
    """A call of one of an operator's `general_functions`."""

    function: int
    pointers: tuple[Pointer, ...]
    dims: Sizes


def pointers(inputs: int, constants: int, output: int = 0) -> tuple[Pointer, ...]:
    """Every input, every constant and one output."""
    operands = [*(Pointer("input", i) for i in range(inputs)), *(Pointer("constant", i) for i in range(constants))]
    return (*operands, Pointer("output", output))


def c_checks(limits: Iterable[Limit], dims: Sequence[str]) -> str:
    violations = dict.fromkeys(limit.c_violation(dims) for limit in limits if isinstance(limit.size, str))
    return "\n".join(f"if ({violation}) return {Status.BAD_DIMENSION.c_name};" for violation in violations)


def bare_function(name: str, workload: SizedWorkload, machine: Machine) -> Function:
    """A kernel with every operand an input and every size a dimension. Its caller has checked them."""
    extents = ("rows", "columns") if isinstance(workload, SizedElementwise) else ("batch", "rows", "columns")
    shapes: dict[str, Sizes] = {"rows": extents, "uniform": (), "table": (256,)}
    inputs = [Port(f"x{i}", operand.dtype, shapes[operand.kind]) for i, operand in enumerate(workload.operands)]
    output = Port("y", workload.output, (extents[0], "columns"))
    call = Launch(workload, pointers(len(inputs), 0), workload.sizes).call(name, workload.sizes, machine)
    return Function(name, inputs, [output], [call], dims=list(workload.sizes))
