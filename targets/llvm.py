"""How a machine is described to the LLVM inside TVM. TVM is imported only when a function is called."""

from functools import cache
from typing import Any

from opkiln.targets.machines import CPUS, Cpu


def llvm_target(cpu: Cpu) -> dict[str, Any]:
    """The argument of `tvm.target.Target` that schedules for `cpu.core` with only the instruction set's features."""
    attributes = [f"+{feature}" for feature in cpu.features]
    plain_core = next((row.core for row in CPUS if row.name == cpu.name), cpu.core)
    if cpu.core != plain_core:
        # Naming a core switches on all that it has, and TVM cannot name one for tuning alone.
        allowed = _features(cpu.triple, plain_core, *attributes)
        extra = _features(cpu.triple, cpu.core) - allowed
        attributes = [*(f"-{feature}" for feature in sorted(extra)), *(f"+{feature}" for feature in sorted(allowed))]
    return _description(cpu.triple, cpu.core, *attributes)


def core_names(cpu: Cpu) -> list[str]:
    """The cores of this architecture that LLVM can schedule for."""
    from tvm.target import Target, codegen

    return sorted(str(name) for name in codegen.llvm_get_cpu_archlist(Target(_description(cpu.triple, cpu.core))))


@cache
def _features(triple: str, core: str, *attributes: str) -> frozenset[str]:
    from tvm.target import Target, codegen

    return frozenset(map(str, codegen.llvm_get_cpu_features(Target(_description(triple, core, *attributes)))))


def _description(triple: str, core: str, *attributes: str) -> dict[str, Any]:
    description = {"kind": "llvm", "mtriple": triple, "mcpu": core, "mattr": list(attributes)}
    return description | ({"mfloat-abi": "hard"} if triple.startswith("arm") else {})
