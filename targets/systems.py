"""Facts about operating systems, and the lack of one: how objects are made into libraries and programs there."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ObjectFormat:
    """`data` is the assembly that defines {symbol}, unseen outside a library, as the {size} bytes of {content}."""

    name: str
    magic: str  # a pattern for how a shared library starts
    data: tuple[str, ...]
    kernel_linkage: str = "hidden"  # in LLVM's words
    combine_flags: tuple[str, ...] = ()  # link objects into one. With none, an archive holds them one by one.
    archive_flags: str = "rcsD"


ELF = ObjectFormat(
    "ELF",
    r"\x7fELF",
    data=(
        '.section .rodata.opkiln_constants,"a",%progbits',
        *(".balign {alignment}", ".globl {symbol}", ".hidden {symbol}", ".type {symbol}, %object"),
        *("{symbol}:", "{content}", ".size {symbol}, {size}"),
        '.section .note.GNU-stack,"",%progbits',
    ),
    combine_flags=("-r", "-nostdlib", "-no-pie", "-Wl,--build-id=none", "-Wl,--gc-sections"),
)
MACH_O = ObjectFormat(
    "Mach-O",
    r"\xcf\xfa\xed\xfe",
    data=(
        ".section __TEXT,__const",
        *(".balign {alignment}", ".globl _{symbol}", ".private_extern _{symbol}", "_{symbol}:", "{content}"),
        ".byte 0",  # Apple's linker drops an empty section, and the symbol with it
    ),
    archive_flags="rcs",  # Apple's ar has no D, and reads ZERO_AR_DATE
)
COFF = ObjectFormat(
    "COFF",
    "MZ",
    data=('.section .rdata,"dr"', ".balign {alignment}", ".globl {symbol}", "{symbol}:", "{content}", ".byte 0"),
    kernel_linkage="dso_local",  # a DLL exports only what is listed, and MSVC's linker warns of `hidden`
)
WASM = ObjectFormat(
    "WebAssembly",
    r"\0asm",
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
    kernel: str = ""  # which machines start its programs: those whose own system has the same
    zig_headers: str = ""  # those of another system that serve, where zig has none
    zig_programs: str | None = None  # the same for static programs, if it differs
    triple: str | None = None  # what follows the architecture for LLVM beside zig, if the machine's own does not serve
    kernel_attributes: str = ""  # in LLVM's words
    probes_stack: bool = False  # a large frame must touch its pages in order
    converts_float16: bool = False  # its C library does, by a calling convention of its own
    compile_flags: tuple[str, ...] = ()
    thread_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ("-lm",)
    shared_library: str | None = None  # its file's name, where {} is the module's. Not every system has them.
    shared_library_flags: tuple[str, ...] = ()  # {} is the library's file name
    module_flags: tuple[str, ...] = ()  # more of those, for a module's own library
    import_library: str | None = None  # what programs link in place of the shared library
    stack_flag: str = ""  # where a library brings its own stack, of {} bytes
    archiver: str | None = None  # beside a compiler that cannot be asked for its tools
    program: str = "{}"
    program_flags: tuple[str, ...] = ()
    has_tvm_ffi: bool = False  # a module can be wrapped for TVM's runtime there
    is_freestanding: bool = False  # it has no threads, files or clock, and perhaps no C library

    def __str__(self) -> str:
        return self.name


LINUX = System(
    "linux",
    "Linux",
    "__linux__",
    ELF,
    zig="linux-gnu{abi}.2.17",  # the oldest glibc that has arm64
    kernel="linux",
    zig_programs="linux-musl{abi}",
    compile_flags=("-fPIC",),
    thread_flags=("-pthread",),
    shared_library="lib{}.so",
    shared_library_flags=("-shared", "-Wl,-z,noexecstack", "-Xlinker", "-soname", "-Xlinker", "{}"),
    module_flags=("-Wl,-z,now",),  # lazy binding takes stack
    program_flags=("-static", "-pthread"),
    has_tvm_ffi=True,
)
ANDROID = replace(
    LINUX,
    name="android",
    title="Android",
    macro="__ANDROID__",
    zig="linux-musl{abi}",
    triple="unknown-linux-android24",
    shared_library_flags=(*LINUX.shared_library_flags, "-Wl,-z,max-page-size=16384"),  # older NDKs assume 4 KiB
)
MACOS = System(
    "macos",
    "macOS",
    "__ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__",
    MACH_O,
    zig="macos.11.0",
    kernel="macos",
    triple="apple-macosx11.0",
    kernel_attributes='uwtable "frame-pointer"="non-leaf"',
    converts_float16=True,
    libraries=(),
    shared_library="lib{}.dylib",
    shared_library_flags=("-shared", "-Wl,-dead_strip", "-Xlinker", "-install_name", "-Xlinker", "@rpath/{}"),
)
IOS = replace(
    MACOS,
    name="ios",
    title="iOS",
    macro="__ENVIRONMENT_IPHONE_OS_VERSION_MIN_REQUIRED__",
    zig="ios.14.0",
    kernel="ios",
    zig_headers="any-darwin-any",
    triple="apple-ios14.0",
)
IOS_SIMULATOR = replace(IOS, zig="ios.14.0-simulator", triple="apple-ios14.0-simulator")  # all that x86-64 has of iOS
WINDOWS = System(
    "windows",
    "Windows",
    "__MINGW32__",  # the driver is GNU C. MSVC links what such a compiler makes.
    COFF,
    zig="windows-gnu",
    kernel="windows",
    triple="w64-windows-gnu",
    kernel_attributes="uwtable",
    probes_stack=True,
    libraries=(),
    shared_library="{}.dll",
    shared_library_flags=("-shared", "-s"),
    import_library="{}.lib",
    program="{}.exe",
    program_flags=("-static",),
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
    # Above -O1, Binaryen would reorder the kernels' instructions.
    shared_library_flags=("-O1", "--no-entry", "-sSTANDALONE_WASM", "-sALLOW_MEMORY_GROWTH", "-sMAXIMUM_MEMORY=4GB"),
    stack_flag="-sTOTAL_STACK={}",
    archiver="emar",
)
BARE_METAL = System(
    "none",
    "bare metal",
    "__ELF__",
    ELF,
    zig="freestanding-{abi}",
    compile_flags=("-ffunction-sections",),
    libraries=(),
    program_flags=("-nostartfiles", "-Wl,--gc-sections"),
    is_freestanding=True,
)

SYSTEMS = {system.name: system for system in (LINUX, ANDROID, MACOS, IOS, WINDOWS, WASI, EMSCRIPTEN, BARE_METAL)}
