"""Facts about architectures and instruction sets, and no decisions. A new machine is a new row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opkiln.targets.systems import (
    ANDROID,
    BARE_METAL,
    EMSCRIPTEN,
    IOS,
    IOS_SIMULATOR,
    LINUX,
    MACOS,
    WASI,
    WINDOWS,
    System,
)

# For each --precision, the forms to which it lets a float product round its operands, the narrowest first.
PRECISIONS = {"f32": (), "tf32": ("tf32",), "bf16": ("bf16", "tf32"), "f16": ("f16", "tf32")}
# Only products use these.
_PRODUCT_FEATURES = frozenset(
    ("avxvnni", "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16", "dotprod", "i8mm", "fullfp16", "bf16")
)


@dataclass(frozen=True)
class Board:
    """One of QEMU's microcontroller boards."""

    name: str
    hertz: int
    boot_address: int  # of the vector table
    memory_address: int  # of its largest RAM
    memory_bytes: int = 16 << 20


@dataclass(frozen=True)
class Architecture:
    """What the instruction sets of one family share: their schedules, C compiler and runner."""

    name: str
    macros: frozenset[str]  # what a C compiler for it predefines: NAME or NAME=VALUE
    cross_compiler: str  # for the first of its systems; empty if only zig is looked for
    packages: str  # Debian's, for that compiler
    emulator: str
    stack_reservations: tuple[str, ...]  # patterns of assembly lines that take `bytes`, perhaps in a larger unit
    core_feature: str  # one or more, which tell its cores from the others that LLVM lists, such as 32-bit ones
    instructions: str = "opkiln.schedules.cpu.instructions:Instructions"  # these leave every choice to LLVM
    feature_check: str | None = None  # a file in features/. With none, every processor has every feature.
    address_bits: int = 64
    hard_float_macro: str | None = None  # if there is a soft-float calling convention too
    llvm_attributes: tuple[str, ...] = ()
    core_attributes: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    # For each, whether it issues a load beside vector arithmetic.
    in_order_cores: Mapping[str, bool] = field(default_factory=dict, hash=False)
    weakest_cores: Mapping[str | None, str] = field(default_factory=dict, hash=False)  # common ones, by their byte dot
    emulator_lacks: frozenset[str] = frozenset()  # features
    unames: tuple[str, ...] = ()  # what systems call it, in lower case
    cpuinfo_names: Mapping[str, str] = field(default_factory=dict, hash=False)  # of features, where LLVM's differ
    numpy_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)  # and what each implies
    also_runs: tuple["Architecture", ...] = ()
    systems: tuple[System, ...] = (LINUX,)  # that it can be built for, the usual one first
    compiler_flags: tuple[str, ...] = ()  # for the cross compiler
    zig_name: str | None = None  # if zig calls it otherwise
    zig_abi: str = ""
    foreign_macros: frozenset[str] = frozenset()  # what only a compiler for its relatives predefines
    boards: Mapping[str, Board] = field(default_factory=dict, hash=False)  # by core, if it runs on no system
    saved_stack_bytes: int = 512  # callee-saved registers, realignment, the return address and x86's red zone
    driver_stack_bytes: int = 4096  # its few nested frames, and the leaf functions of libc and libm that it calls
    zig_flags: tuple[str, ...] = ()
    large_data_flags: tuple[str, ...] = ()  # put large arrays last, where code reaches only 2 GiB
    runs_in_javascript: bool = False  # whose engines refuse a whole binary for one instruction that they lack

    def is_built_with(self, macros: frozenset[str]) -> bool:
        return self.macros <= macros and self.foreign_macros.isdisjoint(macros)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name  # caches key on a target's text, and the order within a set differs from process to process


@dataclass(frozen=True)
class Cpu:
    """One instruction set that kernels are compiled for."""

    name: str
    architecture: Architecture
    triple: str  # the C compiler's system replaces all but its first part
    features: tuple[str, ...]  # that a processor must have, by LLVM's names
    vector_bytes: int
    vector_registers: int
    core: str = "generic"  # what LLVM orders instructions for
    byte_dot: str | None = None  # the widest instruction that sums products of bytes exactly
    l1_bytes: int = 32 << 10
    l2_bytes: int = 256 << 10
    one_integer_multiplier: bool = False  # for vectors, beside several adders
    system: System = LINUX  # the C compiler's replaces it
    scarce_memory: bool = False  # so that bytes count for more than time
    one_core: bool = False
    narrow_floats: tuple[str, ...] = ()  # the precisions that it has products for
    precision: str = "f32"  # the one among them that a build may use

    @property
    def lanes(self) -> int:
        """How many 32-bit values one register holds."""
        return self.vector_bytes // 4

    @property
    def has_tiles(self) -> bool:
        """Registers that hold whole matrices."""
        return "amx-tile" in self.features

    def extends(self, other: "Cpu") -> bool:
        """Whether it is the other, but for any further instructions for products."""
        if not set(other.features) <= set(self.features) <= {*other.features, *_PRODUCT_FEATURES}:
            return False
        theirs = {key: getattr(other, key) for key in ("name", "features", "byte_dot", "narrow_floats", "precision")}
        return replace(self, **theirs) == other

    @property
    def board(self) -> Board | None:
        """The one with its core, or else with the architecture's usual core."""
        boards = self.architecture.boards
        return boards.get(self.core) or next(iter(boards.values()), None)

    def lanes_for(self, element_bytes: int) -> int:
        """A register of 4 bytes is no vector, and holds one value of any size."""
        return self.vector_bytes // element_bytes if self.lanes > 1 else 1

    @property
    def assumed_core(self) -> str:
        """The one that is named, or else the weakest common one for which this is the best row."""
        return self.architecture.weakest_cores.get(self.byte_dot, self.core) if self.core == "generic" else self.core

    @property
    def loads_beside_vectors(self) -> bool | None:
        """None for a core that reorders instructions itself."""
        return self.architecture.in_order_cores.get(self.assumed_core)

    @property
    def may_issue_in_order(self) -> bool:
        return self.loads_beside_vectors is not None


@dataclass(frozen=True)
class Gpu:
    """NVIDIA GPUs of the given architectures."""

    name: str = "cuda"
    architectures: tuple[str, ...] = ("sm_80", "sm_90")
    precision: str = "f32"

    @property
    def has_tensor_cores(self) -> bool:
        """With asynchronous copies, in every architecture."""
        return all(int(name.removeprefix("sm_")) >= 80 for name in self.architectures)

    @property
    def narrow_floats(self) -> tuple[str, ...]:
        return ("tf32", "f16", "bf16") if self.has_tensor_cores else ()

    def for_model(self, precision: str) -> "Gpu":
        """A half-precision model multiplies in its own type."""
        return replace(self, precision=precision) if precision in self.narrow_floats else self


Machine = Cpu | Gpu


_BYTES = r"(?P<bytes>0x[0-9a-f]+|\d+)\b"
_PROBE = r"(?:\s+\.seh.*\n)*\s+(?:callq|bl)\s+_+chkstk"

X86_64 = Architecture(
    "x86_64",
    macros=frozenset({"__x86_64__", "__SIZEOF_POINTER__=8"}),
    cross_compiler="x86_64-linux-gnu-gcc",
    packages="gcc-x86-64-linux-gnu libc6-dev-amd64-cross",
    emulator="qemu-x86_64",
    stack_reservations=(rf"\bsubq?\s+\${_BYTES}, ?%rsp", rf"\bmovl\s+\${_BYTES}, %eax.*\n{_PROBE}"),
    core_feature="64bit",
    instructions="opkiln.schedules.x86.instructions:X86",
    feature_check="x86_64.c",
    large_data_flags=("-mcmodel=medium",),
    emulator_lacks=frozenset({"avx512f", "avxvnni"}),
    unames=("x86_64", "amd64"),
    numpy_names={
        "SSE2": ("sse2",),
        "AVX2": ("avx2", "bmi", "bmi2", "lzcnt", "movbe"),  # which it does not list, and no processor with AVX2 lacks
        "FMA3": ("fma",),
        **{name: (name.lower(),) for name in ("F16C", "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI")},
    },
    systems=(LINUX, ANDROID, MACOS, IOS_SIMULATOR, WINDOWS),
    cpuinfo_names={"abm": "lzcnt", "bmi1": "bmi"}
    | {name: name.replace("_", "") for name in ("avx_vnni", "avx512_vnni", "avx512_bf16")}
    | {name: name.replace("_", "-") for name in ("amx_tile", "amx_int8", "amx_bf16")},
)
_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")  # what x86-64-v3 adds to x86-64-v2
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
X86_SSE2 = Cpu("x86-sse2", X86_64, "x86_64-linux-gnu", ("sse2",), 16, 16, "x86-64", l2_bytes=512 << 10)
X86_AVX2 = replace(X86_SSE2, name="x86-avx2", features=_AVX2, vector_bytes=32, core="x86-64-v3")
X86_AVX2_VNNI = replace(X86_AVX2, name="x86-avx2-vnni", features=(*_AVX2, "avxvnni"), byte_dot="vpdpbusd")
X86_AVX512 = replace(
    X86_AVX2, name="x86-avx512", features=_AVX512, vector_bytes=64, vector_registers=32, l2_bytes=1 << 20
)
X86_AVX512_VNNI = replace(X86_AVX512, name="x86-avx512-vnni", features=(*_AVX512, "avx512vnni"), byte_dot="vpdpbusd")
_AVX512_BF16 = (*X86_AVX512_VNNI.features, "avx512bf16")
X86_AVX512_BF16 = replace(X86_AVX512_VNNI, name="x86-avx512-bf16", features=_AVX512_BF16, narrow_floats=("bf16",))
X86_AMX = replace(
    X86_AVX512_BF16, name="x86-amx", features=(*_AVX512_BF16, "amx-tile", "amx-int8", "amx-bf16"), byte_dot="tdpbusd"
)

ARM = Architecture(
    "arm",
    macros=frozenset({"__ARMEL__"}),
    cross_compiler="arm-linux-gnueabihf-gcc",
    packages="gcc-arm-linux-gnueabihf libc6-dev-armhf-cross",
    emulator="qemu-arm",
    stack_reservations=(rf"\bsub(?:w|\.w)?\s+sp, (?:sp, )?#{_BYTES}",),
    core_feature="neon",
    instructions="opkiln.schedules.neon.armv7:Armv7",
    feature_check="arm.c",
    address_bits=32,
    hard_float_macro="__ARM_PCS_VFP",
    unames=("armv7l", "armv8l"),
    cpuinfo_names={"asimd": "neon"},
    zig_abi="eabihf",
    zig_flags=("-mcpu=generic+v7a+vfp3d16-neon-d32",),  # the driver must be able to say that NEON is missing
)
ARMV7_NEON = Cpu("armv7-neon", ARM, "armv7a-linux-gnueabihf", ("neon",), 16, 16)

AARCH64 = Architecture(
    "aarch64",
    macros=frozenset({"__AARCH64EL__", "__SIZEOF_POINTER__=8"}),
    cross_compiler="aarch64-linux-gnu-gcc",
    packages="gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    emulator="qemu-aarch64",
    stack_reservations=(
        rf"\bsub\s+\w+, sp, #{_BYTES}(?P<pages>, lsl #12)?",
        rf"\[sp, #-{_BYTES}\]!",
        rf"\bmov\s+x15, #{_BYTES}(?P<sixteens>.*\n){_PROBE}",
    ),
    core_feature="neon",
    instructions="opkiln.schedules.neon.arm64:Arm64",
    feature_check="aarch64.c",
    llvm_attributes=("+reserve-x18",),  # all but Linux reserve it, and LLVM uses it even under an Android triple
    # In LLVM's own model of the A55, a load of two vectors stalls for longer than two loads of one. It may also
    # run what is built for an A53, which does not mind.
    core_attributes=dict.fromkeys(("cortex-a53", "cortex-a55"), ("+slow-paired-128",)),
    in_order_cores={f"cortex-a{number}": number >= 55 for number in (34, 35, 53, 55, 320, 510, 520)},
    weakest_cores={None: "cortex-a53", "sdot": "cortex-a55", "smmla": "cortex-a510"},
    unames=("aarch64", "arm64"),
    numpy_names={"ASIMD": ("neon",), "ASIMDDP": ("dotprod",), "ASIMDHP": ("fullfp16",)},
    systems=(LINUX, ANDROID, MACOS, IOS, WINDOWS),
    cpuinfo_names={"asimd": "neon", "asimddp": "dotprod", "asimdhp": "fullfp16"},
    also_runs=(ARM,),
)
ARM64_NEON = Cpu("arm64-neon", AARCH64, "aarch64-linux-gnu", ("neon",), 16, 32)
ARM64_DOTPROD = replace(ARM64_NEON, name="arm64-dotprod", features=("neon", "dotprod"), byte_dot="sdot")
ARM64_I8MM = replace(ARM64_NEON, name="arm64-i8mm", features=("neon", "dotprod", "i8mm"), byte_dot="smmla")
ARM64_FP16 = replace(ARM64_DOTPROD, name="arm64-fp16", features=("neon", "dotprod", "fullfp16"), narrow_floats=("f16",))
ARM64_BF16 = replace(
    ARM64_I8MM, name="arm64-bf16", features=(*ARM64_I8MM.features, "fullfp16", "bf16"), narrow_floats=("bf16", "f16")
)

ARMV7E_M = Architecture(
    "armv7e-m",
    macros=frozenset({"__ARMEL__", "__ARM_FEATURE_DSP"}),
    cross_compiler="arm-none-eabi-gcc",
    packages="gcc-arm-none-eabi libnewlib-arm-none-eabi",
    emulator="qemu-system-arm",
    stack_reservations=ARM.stack_reservations,
    core_feature="mclass dsp",
    instructions="opkiln.schedules.cortex_m.instructions:Dsp",
    address_bits=32,
    hard_float_macro="__ARM_PCS_VFP",
    systems=(BARE_METAL,),
    compiler_flags=("-mcpu=cortex-m4", "-mfloat-abi=hard"),
    zig_name="thumb",
    zig_abi="eabihf",
    zig_flags=("-mcpu=cortex_m4+vfp4d16sp",),
    foreign_macros=frozenset({"__ARM_ARCH_ISA_ARM"}),
    boards={
        "cortex-m4": Board("mps2-an386", 25_000_000, 0, 0x2100_0000),
        "cortex-m7": Board("mps2-an500", 25_000_000, 0, 0x6000_0000),
        "cortex-m33": Board("mps2-an505", 20_000_000, 0x1000_0000, 0x8000_0000),
    },
    saved_stack_bytes=176,
    driver_stack_bytes=192,
)
ARMV81_M = replace(
    ARMV7E_M,
    name="armv8.1-m",
    macros=frozenset({"__ARMEL__", "__ARM_FEATURE_MVE"}),
    core_feature="mve.fp",
    instructions="opkiln.schedules.cortex_m.instructions:Helium",
    compiler_flags=("-mcpu=cortex-m55", "-mfloat-abi=hard"),
    zig_flags=("-mcpu=cortex_m55+mve_fp+fp_armv8d16",),
    boards={"cortex-m55": Board("mps3-an547", 32_000_000, 0, 0x6000_0000, 256 << 20)},
)
CORTEX_M4 = Cpu(
    "cortex-m4",
    ARMV7E_M,
    "thumbv7em-none-eabihf",
    ("dsp", "vfp4d16sp"),
    vector_bytes=4,
    vector_registers=32,  # of one float each
    core="cortex-m4",
    l1_bytes=1 << 30,  # all of its RAM is as near as a first cache
    l2_bytes=1 << 30,
    system=BARE_METAL,
    scarce_memory=True,
    one_core=True,
)
CORTEX_M55 = replace(
    CORTEX_M4,
    name="cortex-m55",
    architecture=ARMV81_M,
    triple="thumbv8.1m.main-none-eabihf",
    features=("mve.fp",),
    vector_bytes=16,
    vector_registers=8,
    core="cortex-m55",
)

WASM32 = Architecture(
    "wasm32",
    macros=frozenset({"__wasm32__"}),
    cross_compiler="",
    packages="",
    emulator="node",
    stack_reservations=(rf"__stack_pointer\s+(?:local\.\w+\s+\d+\s+)*i32\.const\s+{_BYTES}\s+i32\.sub",),
    core_feature="",  # the engine schedules for the core beneath it
    instructions="opkiln.schedules.wasm.instructions:Wasm",
    address_bits=32,
    llvm_attributes=("+bulk-memory", "+nontrapping-fptoint", "+sign-ext"),  # every engine with SIMD has these
    systems=(WASI, EMSCRIPTEN),
    zig_flags=("-mcpu=mvp+bulk_memory+nontrapping_fptoint+sign_ext",),
    runs_in_javascript=True,
)
# V8 has 15 registers on x86, and spills a sum in some loops that need them all.
WASM32_SIMD128 = Cpu("wasm32-simd128", WASM32, "wasm32-unknown-wasi", ("simd128",), 16, 14, "mvp", system=WASI)
WASM32_RELAXED = replace(WASM32_SIMD128, name="wasm32-relaxed", features=("simd128", "relaxed-simd"))

# Within an architecture, the poorest comes first.
CPUS = (
    *(X86_SSE2, X86_AVX2, X86_AVX2_VNNI, X86_AVX512, X86_AVX512_VNNI, X86_AVX512_BF16, X86_AMX),
    *(ARM64_NEON, ARM64_DOTPROD, ARM64_FP16, ARM64_I8MM, ARM64_BF16),
    ARMV7_NEON,
    *(CORTEX_M4, CORTEX_M55),
    *(WASM32_SIMD128, WASM32_RELAXED),
)
ARCHITECTURES = tuple(dict.fromkeys(cpu.architecture for cpu in CPUS))
CHOSEN_AT_RUN_TIME = {"x86-64": X86_64, "arm64": AARCH64, "wasm32": WASM32}  # each holds all of its rows
CORES_WITH_ONE_INTEGER_MULTIPLIER = ("znver1", "znver2")
