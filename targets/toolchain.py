"""The C compiler and binary tools for a target."""

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from opkiln.errors import Error, InvalidArgument
from opkiln.targets import compilers, zig
from opkiln.targets.compilers import Command
from opkiln.targets.systems import System
from opkiln.targets.table import Target
from opkiln.targets.tools import run_tool

# These follow the user's flags, which must not change a result, hide the interface or fail on a warning.
_OWN_FLAGS = ("-O2", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=default", "-Wno-error")


@dataclass(frozen=True)
class Toolchain:
    """A C compiler that is known to build for `target`, whose machines carry the compiler's system and triple."""

    target: Target
    command: Command
    triple: str
    system: System
    is_bundled: bool = False  # it is the `cross` extra's zig, whose target opkiln chooses

    @classmethod
    def find(cls, target: Target, cc: str | None = None) -> "Toolchain":
        """Use the command line `cc`, else $CC if that builds for the target, else the usual compiler, else zig."""
        architecture, system = target.architecture, target.system or target.usual_system
        if cc is not None:
            command: Command | None = compilers.split_command(cc, "--cc")
        else:
            command = compilers.environment_compiler(architecture, target.system)
            command = command or compilers.installed_compiler(architecture, system)
        if command is None:
            fitted = _on_system(target, system, system.triple)
            triple = fitted.cpus[0].triple if fitted.cpus else f"{architecture}-{system}"
            return cls(fitted, compilers.zig_compiler(architecture, system), triple, system, is_bundled=True)
        system, triple = _checked_system(command, target), compilers.triple_of(command)
        return cls(_on_system(target, system, triple.partition("-")[2]), command, triple, system)

    @property
    def for_programs(self) -> "Toolchain":
        """zig's glibc is only the stubs of a shared library, so its static programs take musl."""
        if not self.is_bundled:
            return self
        return replace(self, command=compilers.zig_compiler(self.target.architecture, self.system, for_programs=True))

    @property
    def has_binutils(self) -> bool:
        """Without them nothing is disassembled, and an archive's inner symbols are hidden rather than local."""
        return bool(self.system.format.combine_flags) and not zig.is_zig(self.command)

    def identity(self) -> list[str]:
        """The command, the programs that it starts and its version: what else than the source decides a library."""
        names = () if zig.is_zig(self.command) or self.system.archiver else ("as", "ld", "objcopy", "ar")
        helpers = [run_tool([*self.command, f"-print-prog-name={name}"]).strip() for name in names]
        return [*self.command, *helpers, compilers.definitions_of(self.command)]

    def compile(self, source: Path, output: Path, flags: Sequence[str] = ()) -> Path:
        """Compile C (.c) or assembly (.s, .S) to an object, which is position-independent where that can matter.

        The compiler runs in the source's folder: `.incbin` finds files there, and the object records no path.
        """
        options = ["-std=c99"] if source.suffix == ".c" else []
        self._run([*options, *flags, "-c", f"./{source.name}", "-o", output.absolute()], source.parent)
        return output

    def combine(self, objects: Sequence[Path], output: Path, exported: Sequence[str]) -> list[Path]:
        """The objects as a library should hold them: if they can be, as one that has only what `exported` needs."""
        if not self.has_binutils:
            return list(objects)
        keep = (f"-Wl,-u,{symbol}" for symbol in exported)
        self._run([*self.system.format.combine_flags, *keep, *objects, "-o", output])
        globals_ = [f"--keep-global-symbol={symbol}" for symbol in exported]
        # Firmware's other objects have no such note, and ld warns of an executable stack if only some do.
        note = ["--remove-section=.note.GNU-stack"] if self.system.is_freestanding else []
        run_tool([*_binary_tool(self.command, "objcopy"), "--strip-debug", *note, *globals_, output])
        return [output]

    def disassemble(self, objects: Sequence[Path]) -> str:
        """Only if it `has_binutils`."""
        command = [*_binary_tool(self.command, "objdump"), "-d", "--no-show-raw-insn"]
        return run_tool([*command, *objects]) if objects else ""

    def archive(self, objects: Sequence[Path], output: Path) -> Path:
        """Write a static library that holds no dates, owners or modes."""
        output.unlink(missing_ok=True)  # ar would add to it
        folder, members = _from_their_folder(objects)
        command = [*self._archiver(), self.system.format.archive_flags, output.absolute(), *members]
        run_tool(command, folder, {"ZERO_AR_DATE": "1"})
        return output

    def link_shared(self, inputs: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
        """Link objects or C sources into a shared library."""
        options = [flag.format(output.name) for flag in self.system.shared_library_flags]
        folder, names = _from_their_folder(inputs)
        with tempfile.TemporaryDirectory(prefix="opkiln-") as work:
            own = zig.library_flags(self.command[0], self.system, Path(work), self._run) if self.is_bundled else []
            self._run([*options, *names, *flags, *own, *self.system.libraries, "-o", output.absolute()], folder)
        return output

    def link_program(self, inputs: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
        """Link objects, archives or C sources into a program that needs nothing installed. It may get a suffix."""
        output = output.with_name(self.system.program.format(output.name))
        self.for_programs._run([*self.system.program_flags, *inputs, *flags, *self.system.libraries, "-o", output])
        return output

    def _archiver(self) -> Command:
        own = self.system.archiver
        return (str(Path(self.command[0]).with_name(own)),) if own else _binary_tool(self.command, "ar")

    def _run(self, arguments: Sequence[str | Path], folder: Path | None = None) -> None:
        command = [*self.command, *_OWN_FLAGS, *self.system.compile_flags]
        if not zig.is_zig(self.command):
            run_tool([*command, *arguments], folder)
            return
        # zig's global cache keeps the C libraries that it compiles on first use. This one would keep every model's
        # weights, and does not see that a file behind `.incbin` has changed.
        with tempfile.TemporaryDirectory(prefix="opkiln-") as own_cache:
            run_tool([*command, *zig.FLAGS, *arguments], folder, {"ZIG_LOCAL_CACHE_DIR": own_cache})


def ffi_include_flags() -> list[str]:
    """The compiler flags for a file that includes tvm/ffi/c_api.h."""
    from tvm_ffi import libinfo

    return ["-isystem", libinfo.find_include_path(), "-isystem", libinfo.find_dlpack_include_path()]


def _from_their_folder(paths: Sequence[Path]) -> tuple[Path, list[str | Path]]:
    """Where to run a tool, and the paths from there. Hundreds of whole ones would not fit a command on Windows."""
    folder = paths[0].absolute().parent
    return folder, [f"./{path.name}" if path.parent == folder else path for path in map(Path.absolute, paths)]


def _on_system(target: Target, system: System, rest_of_triple: str | None) -> Target:
    variants = [
        replace(
            cpu,
            system=system,
            triple=f"{cpu.triple.partition('-')[0]}-{rest_of_triple}" if rest_of_triple else cpu.triple,
        )
        for cpu in target.cpus
    ]
    return replace(target, variants=tuple(variants) or target.variants)


def _checked_system(command: Command, target: Target) -> System:
    """The compiler's system, once the compiler is known to fit the target."""
    macros, architecture = compilers.macros_of(command), target.architecture
    system, wanted = compilers.system_of(command, architecture), target.system
    if not architecture.is_built_with(macros):
        problem = f"does not build {architecture} code, which the target {target.name} needs"
    elif system is None or wanted not in (None, system):
        problem = f"does not build for {' or '.join(s.title for s in ([wanted] if wanted else architecture.systems))}"
    elif architecture.hard_float_macro and architecture.hard_float_macro not in macros:
        problem = f"uses the soft-float calling convention, and the target {target.name} needs hard float"
    else:
        return system
    usual = architecture.cross_compiler and wanted in (None, architecture.systems[0])
    line = shlex.join([architecture.cross_compiler, *architecture.compiler_flags])
    example = f", such as {line} (apt install {architecture.packages})" if usual else ""
    raise InvalidArgument(
        f"the compiler {shlex.join(command)} ({compilers.triple_of(command)}) {problem}; "
        f"pass --cc with one that does{example}, or leave it out and run {zig.INSTALL}"
    )


@cache
def _binary_tool(command: Command, name: str) -> Command:
    """The binary tool that goes with the compiler. LLVM's read every architecture, GNU's only their own."""
    if zig.is_zig(command):
        return (command[0], name)
    clang = "__clang__" in compilers.macros_of(command)
    for candidate in (f"llvm-{name}", name) if clang else (name,):
        if path := shutil.which(run_tool([*command, f"-print-prog-name={candidate}"]).strip()):
            return (path,)
    package = "llvm" if clang else "binutils"
    raise Error(f"found no {name} to go with {command[0]}; on Debian or Ubuntu: apt install {package}")
