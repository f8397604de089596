"""Facts about operating systems, and the lack of one: how objects are made into libraries and programs there."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ObjectFormat:
    """`data` is the assembly that defines {symbol}, unseen outside a library, as the {size} bytes of {content}."""

    name: str
    data: tuple[str, ...]
    kernel_linkage: str = "hidden"  # in LLVM's words
    combine_flags: tuple[str, ...] = ()  # link objects into one. With none, an archive holds them one by one.


ELF = ObjectFormat(
    "ELF",
    data=(
        '.section .rodata.opkiln_constants,"a",%progbits',
        *(".balign {alignment}", ".globl {symbol}", ".hidden {symbol}", ".type {symbol}, %object"),
        *("{symbol}:", "{content}", ".size {symbol}, {size}"),
        '.section .note.GNU-stack,"",%progbits',
    ),
    combine_flags=("-r", "-nostdlib", "-no-pie", "-Wl,--build-id=none", "-Wl,--gc-sections"),
)
WASM = ObjectFormat(
    "WebAssembly",
    data=(
        '.section .rodata.opkiln_constants,"",@',
        *(".balign {alignment}", ".globl {symbol}", ".hidden {symbol}", ".type {symbol}, @object"),
        *("{symbol}:", "{content}", ".size {symbol}, {size}"),
    ),
)


@dataclass(frozen=True)
class System:
    name: str  # what --system and the manifest call it
    title: str
    macro: str  # what a C compiler for it predefines
    format: ObjectFormat
    zig: str  # what follows the architecture in zig's -target. {abi} is the architecture's `zig_abi`.
    zig_programs: str | None = None  # the same for static programs, if it differs
    triple: str | None = None  # what follows the architecture for LLVM beside zig, if the machine's own does not serve
    compile_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ("-lm",)
    shared_library: str | None = None  # its file's name, where {} is the module's. Not every system has them.
    shared_library_flags: tuple[str, ...] = ()  # {} is the library's file name
    module_flags: tuple[str, ...] = ()  # more of those, for a module's own library
    stack_flag: str = ""  # where a library brings its own stack, of {} bytes
    program: str = "{}"
    program_flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name


LINUX = System(
    "linux",
    "Linux",
    "__linux__",
    ELF,
    zig="linux-gnu{abi}.2.17",  # the oldest glibc that has arm64
    zig_programs="linux-musl{abi}",
    compile_flags=("-fPIC",),
    shared_library="lib{}.so",
    shared_library_flags=("-shared", "-Wl,-z,noexecstack", "-Xlinker", "-soname", "-Xlinker", "{}"),
    module_flags=("-Wl,-z,now",),  # lazy binding takes stack
    program_flags=("-static", "-pthread"),
)
ANDROID = replace(
    LINUX,
    name="android",
    title="Android",
    macro="__ANDROID__",
    shared_library_flags=(*LINUX.shared_library_flags, "-Wl,-z,max-page-size=16384"),  # older NDKs assume 4 KiB
)
WASI = System(
    "wasi",
    "WebAssembly",
    "__wasi__",
    WASM,
    zig="wasi",
    shared_library="{}.wasm",
    shared_library_flags=("-mexec-model=reactor", "-s"),
    stack_flag="-Wl,-z,stack-size={}",
    program="{}.wasm",
)
EMSCRIPTEN = replace(
    WASI,
    name="emscripten",
    title="Emscripten",
    macro="__EMSCRIPTEN__",
    shared_library_flags=("--no-entry", "-sSTANDALONE_WASM", "-sALLOW_MEMORY_GROWTH", "-sMAXIMUM_MEMORY=4GB"),
    stack_flag="-sTOTAL_STACK={}",
)
BARE_METAL = System(
    "none", "bare metal", "__ELF__", ELF, zig="freestanding-{abi}", compile_flags=("-ffunction-sections",), libraries=()
)

SYSTEMS = {system.name: system for system in (LINUX, ANDROID, WASI, EMSCRIPTEN, BARE_METAL)}
