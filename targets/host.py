"""What a Linux machine's processor is and can do, read from /proc/cpuinfo."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opkiln.errors import Error
from opkiln.targets.machines import ARCHITECTURES, Architecture, Cpu
from opkiln.targets.systems import LINUX, System

CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Processor:
    architecture: Architecture
    name: str  # the same on every machine of one kind, so that it can key tuning records
    features: frozenset[str]
    one_integer_multiplier: bool = False

    def runs(self, cpu: Cpu) -> bool:
        return cpu.architecture == self.architecture and set(cpu.features) <= self.features


def read_processor(machine: str, cpuinfo: str) -> Processor:
    """The processor of the system whose `uname -m` and /proc/cpuinfo are given."""
    by_uname = {uname: architecture for architecture in ARCHITECTURES for uname in architecture.unames}
    if (architecture := by_uname.get(machine)) is None:
        raise Error(f"opkiln has no target for a {machine} processor; it needs one of {', '.join(by_uname)}")
    fields = [(key.strip(), value.strip()) for key, _, value in (line.partition(":") for line in cpuinfo.splitlines())]

    def values(*keys: str) -> list[str]:
        return [value for key, value in fields if key in keys]

    # Arm processors give part numbers in place of a name, and one chip may hold two kinds of core.
    parts = {f"{maker}:{part}" for maker, part in zip(values("CPU implementer"), values("CPU part"), strict=False)}
    # A virtual machine may give several generations one model name, but not one pair of numbers.
    described = zip(values("model name"), values("cpu family"), values("model"), strict=False)
    models = {f"{' '.join(text.split())} ({family}:{model})" for text, family, model in described}
    name = "+".join(sorted(parts or models)) or machine
    renamed = architecture.cpuinfo_names
    per_core = [{renamed.get(flag, flag) for flag in flags.split()} for flags in values("flags", "Features")]
    features = frozenset(set.intersection(*per_core) if per_core else ())
    early_zen = "AuthenticAMD" in values("vendor_id") and "23" in values("cpu family")
    return Processor(architecture, name, features, early_zen)


def host_system() -> System:
    return LINUX


@cache
def host_processor() -> Processor:
    """This machine's processor."""
    if platform.system() != "Linux":
        raise Error(f"opkiln runs on Linux, not on {platform.system()}; use a Linux container or virtual machine")
    return read_processor(platform.machine(), CPUINFO.read_text(encoding="utf-8"))
