"""What a Linux machine's processor is and can do, read from /proc/cpuinfo."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opkiln.errors import Error
from opkiln.targets.machines import Architecture, Cpu

CPUINFO = Path("/proc/cpuinfo")
_ARCHITECTURES: dict[str, Architecture] = {"x86_64": "x86_64", "aarch64": "aarch64", "armv7l": "arm", "armv8l": "arm"}
# Where Linux's name differs.
_LLVM_FEATURES = {"abm": "lzcnt", "bmi1": "bmi", "avx512_vnni": "avx512vnni", "asimd": "neon", "asimddp": "dotprod"}


@dataclass(frozen=True)
class Processor:
    architecture: Architecture
    name: str  # the same on every machine of one kind, so that it can key tuning records
    features: frozenset[str]
    one_integer_multiplier: bool = False

    def runs(self, cpu: Cpu) -> bool:
        return cpu.architecture == self.architecture and set(cpu.extensions) <= self.features


def read_processor(machine: str, cpuinfo: str) -> Processor:
    """The processor of the system whose `uname -m` and /proc/cpuinfo are given."""
    if machine not in _ARCHITECTURES:
        raise Error(f"opkiln has no target for a {machine} processor; it needs x86-64, arm64 or armv7")
    fields = [(key.strip(), value.strip()) for key, _, value in (line.partition(":") for line in cpuinfo.splitlines())]

    def values(*keys: str) -> list[str]:
        return [value for key, value in fields if key in keys]

    # Arm processors give part numbers in place of a name, and one chip may hold two kinds of core.
    parts = {f"{maker}:{part}" for maker, part in zip(values("CPU implementer"), values("CPU part"), strict=False)}
    # A virtual machine may give several generations one model name, but not one pair of numbers.
    described = zip(values("model name"), values("cpu family"), values("model"), strict=False)
    models = {f"{' '.join(text.split())} ({family}:{model})" for text, family, model in described}
    name = "+".join(sorted(parts or models)) or machine
    per_core = [{_LLVM_FEATURES.get(flag, flag) for flag in flags.split()} for flags in values("flags", "Features")]
    features = frozenset(set.intersection(*per_core) if per_core else ())
    early_zen = "AuthenticAMD" in values("vendor_id") and "23" in values("cpu family")
    return Processor(_ARCHITECTURES[machine], name, features, early_zen)


@cache
def host_processor() -> Processor:
    """This machine's processor."""
    if platform.system() != "Linux":
        raise Error(f"opkiln runs on Linux, not on {platform.system()}; use a Linux container or virtual machine")
    return read_processor(platform.machine(), CPUINFO.read_text(encoding="utf-8"))
