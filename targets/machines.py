"""Facts about instruction sets, and no decisions. A new machine is a new row."""

from dataclasses import dataclass, replace
from typing import Literal

Architecture = Literal["x86_64", "aarch64", "arm"]
IntegerDot = Literal["pmaddwd", "vpdpbusd", "smlal", "sdot", "smmla"]


@dataclass(frozen=True)
class Cpu:
    """One instruction set that kernels are compiled for."""

    name: str
    architecture: Architecture
    features: tuple[str, ...]  # LLVM's names
    vector_bytes: int
    vector_registers: int
    integer_dot: IntegerDot  # the widest instruction that sums integer products exactly
    triple: str
    core: str  # what LLVM orders instructions for
    multiplies_by_lane: bool = False  # a multiply can take one lane of a register, so nothing is broadcast
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    one_integer_multiplier: bool = False  # for vectors, beside several adders
    portable: bool = False  # keep the tiles, but replace each special instruction by its description

    @property
    def lanes(self) -> int:
        """How many 32-bit values one register holds."""
        return self.vector_bytes // 4

    @property
    def extensions(self) -> tuple[str, ...]:
        """The features that a processor must have."""
        return tuple(feature for feature in self.features if feature != "reserve-x18")


@dataclass(frozen=True)
class Gpu:
    """NVIDIA GPUs of the given architectures."""

    name: str = "cuda"
    architectures: tuple[str, ...] = ("sm_80", "sm_90")


Machine = Cpu | Gpu

_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")  # what x86-64-v3 adds to x86-64-v2
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

X86_SSE2 = Cpu("x86-sse2", "x86_64", ("sse2",), 16, 16, "pmaddwd", "x86_64-linux-gnu", "x86-64")
X86_AVX2 = replace(X86_SSE2, name="x86-avx2", features=_AVX2, vector_bytes=32, core="x86-64-v3")
X86_AVX512 = replace(
    X86_AVX2, name="x86-avx512", features=_AVX512, vector_bytes=64, vector_registers=32, l2_bytes=1 << 20
)
X86_AVX512_VNNI = replace(X86_AVX512, name="x86-avx512-vnni", features=(*_AVX512, "avx512vnni"), integer_dot="vpdpbusd")

# Android reserves x18, and LLVM uses it even under an Android triple.
_NEON = ("neon", "reserve-x18")
ARM64_NEON = Cpu(
    "arm64-neon", "aarch64", _NEON, 16, 32, "smlal", "aarch64-linux-gnu", "generic", True, l2_bytes=256 << 10
)
ARM64_DOTPROD = replace(ARM64_NEON, name="arm64-dotprod", features=(*_NEON, "dotprod"), integer_dot="sdot")
ARM64_I8MM = replace(ARM64_NEON, name="arm64-i8mm", features=(*_NEON, "dotprod", "i8mm"), integer_dot="smmla")
ARMV7_NEON = Cpu(
    "armv7-neon", "arm", ("neon",), 16, 16, "smlal", "armv7a-linux-gnueabihf", "generic", True, l2_bytes=256 << 10
)

CPUS = (X86_SSE2, X86_AVX2, X86_AVX512, X86_AVX512_VNNI, ARM64_NEON, ARM64_DOTPROD, ARM64_I8MM, ARMV7_NEON)

CORES_WITH_ONE_INTEGER_MULTIPLIER = ("znver1", "znver2")
