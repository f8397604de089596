"""What a machine's processor is and can do, and this one's system and cache folder."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from opkiln.errors import Error
from opkiln.targets.machines import ARCHITECTURES, Architecture, Cpu
from opkiln.targets.systems import LINUX, MACOS, WINDOWS, System
from opkiln.targets.tools import run_tool

CPUINFO = Path("/proc/cpuinfo")
_TILE_REQUEST = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
HOST_SYSTEMS = {"linux": LINUX, "darwin": MACOS, "win32": WINDOWS}


@dataclass(frozen=True)
class Processor:
    architecture: Architecture
    name: str  # the same on every machine of one kind, so that it can key tuning records
    features: frozenset[str]
    one_integer_multiplier: bool = False

    def runs(self, cpu: Cpu) -> bool:
        return cpu.architecture == self.architecture and set(cpu.features) <= self.features


def _architecture_of(machine: str) -> Architecture:
    by_uname = {uname: architecture for architecture in ARCHITECTURES for uname in architecture.unames}
    if (architecture := by_uname.get(machine.lower())) is None:
        raise Error(f"opkiln has no target for a {machine} processor; it needs one of {', '.join(by_uname)}")
    return architecture


def read_processor(machine: str, cpuinfo: str) -> Processor:
    """The processor of the Linux system whose `uname -m` and /proc/cpuinfo are given."""
    architecture = _architecture_of(machine)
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


def cache_folder() -> Path:
    if chosen := os.environ.get("OPKILN_CACHE_DIR"):
        return Path(chosen).expanduser()
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path("~/.cache").expanduser()) / "opkiln"


def host_system() -> System:
    if sys.platform not in HOST_SYSTEMS:
        raise Error(f"opkiln runs on Linux, macOS and Windows, not on {sys.platform}; use a virtual machine")
    return HOST_SYSTEMS[sys.platform]


def _as_permitted(processor: Processor) -> Processor:
    """A sandbox may show AMX and refuse it. This asks as a library does; see features/x86_64.c."""
    if "amx-tile" in processor.features and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _TILE_REQUEST)):
        return replace(processor, features=processor.features - {"amx-tile"})
    return processor


@cache
def host_processor() -> Processor:
    """This machine's processor."""
    if host_system() == LINUX:
        return _as_permitted(read_processor(platform.machine(), CPUINFO.read_text(encoding="utf-8")))
    numpy_core = import_module("numpy._core._multiarray_umath")  # it has asked the processor, for its own loops
    architecture, found = _architecture_of(platform.machine()), numpy_core.__cpu_features__
    features = [own for name, implied in architecture.numpy_names.items() if found.get(name) for own in implied]
    is_mac = host_system() == MACOS
    name = run_tool(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]).strip() if is_mac else platform.processor()
    return Processor(architecture, name or architecture.name, frozenset(features), name.startswith("AMD64 Family 23 "))
