"""How a machine is described to the LLVM inside TVM. TVM is imported only when a function is called."""

import re
from functools import cache
from typing import Any

from opkiln.targets.machines import CPUS, Cpu

# LLVM lists what a core does well among its features. One that is not matched here counts as an instruction.
_TUNING = re.compile(r"fast|slow|fuse|fusion|false-deps|no-bypass|postra|balance-fp|select|vmlx-|^a\d+$")


def llvm_target(cpu: Cpu) -> dict[str, Any]:
    """The argument of `tvm.target.Target` that schedules for `cpu.core` with only the instruction set's features."""
    architecture = cpu.architecture
    attributes = [*(f"+{feature}" for feature in cpu.features), *architecture.llvm_attributes]
    plain_core = next((row.core for row in CPUS if row.name == cpu.name), cpu.core)
    if cpu.core != plain_core:
        # Naming a core switches on all that it has, and TVM cannot name one for tuning alone.
        allowed = _instructions(cpu.triple, plain_core, *attributes)
        extra = _instructions(cpu.triple, cpu.core) - allowed
        attributes = [*(f"-{feature}" for feature in sorted(extra)), *(f"+{feature}" for feature in sorted(allowed))]
    description = _description(
        cpu.triple, cpu.core, *attributes, *architecture.core_attributes.get(cpu.assumed_core, ())
    )
    return description | ({"mfloat-abi": "hard"} if architecture.hard_float_macro else {})


def core_names(cpu: Cpu) -> list[str]:
    """The cores of this architecture that LLVM can schedule for."""
    from tvm.target import Target, codegen

    names = map(str, codegen.llvm_get_cpu_archlist(Target(_description(cpu.triple, cpu.core))))
    wanted = set(cpu.architecture.core_feature.split())
    return sorted(name for name in names if wanted <= _instructions(cpu.triple, name))


@cache
def _instructions(triple: str, core: str, *attributes: str) -> frozenset[str]:
    from tvm.target import Target, codegen

    features = map(str, codegen.llvm_get_cpu_features(Target(_description(triple, core, *attributes))))
    return frozenset(feature for feature in features if not _TUNING.search(feature))


def _description(triple: str, core: str, *attributes: str) -> dict[str, Any]:
    # Code for MinGW may call GNU's functions, such as sincos, and code for MSVC needs a symbol of its runtime.
    triple = re.sub("-(mingw32|windows-gnu)$", "-windows-itanium", triple)
    # A compiler for microcontrollers has one name for both calling conventions, and was checked for hard float.
    triple = re.sub(r"^(thumb[^-]*)-.*", r"\1-unknown-none-eabihf", triple)
    if triple.split("-")[1] == "linux":
        # LLVM reads a triple's parts by position. With no vendor it misses the ABI, and miscalls armv7's helpers.
        triple = triple.replace("-", "-unknown-", 1)
    # TVM warns of a triple whose vectors it does not know. It uses their width only to align large local arrays.
    width = {"vector-width": 128} if triple.startswith(("wasm", "thumb")) else {}
    return {"kind": "llvm", "mtriple": triple, "mcpu": core, "mattr": list(attributes), **width}
