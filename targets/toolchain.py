"""The C compiler and binary tools for a target."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from opkiln.errors import Error, InvalidArgument
from opkiln.targets import host
from opkiln.targets.machines import ARCHITECTURES, SYSTEMS, Architecture, Cpu, System
from opkiln.targets.table import Target
from opkiln.targets.tools import find_tool, run_tool

# These follow the user's flags, which must not change a result, hide the interface or fail on a warning.
_OWN_FLAGS = ("-O2", "-fPIC", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=default", "-Wno-error")


@dataclass(frozen=True)
class Toolchain:
    """A C compiler that is known to build for `target`, whose machines carry the compiler's system in `triple`."""

    target: Target
    command: tuple[str, ...]
    triple: str  # as the compiler states it
    system: System

    @classmethod
    def find(cls, target: Target, cc: str | None = None) -> "Toolchain":
        """Use the command line `cc`, else $CC if that builds for the target, else the usual compiler."""
        command = _split(cc, "--cc") if cc is not None else _default_compiler(target.architecture)
        triple = _triple(command)

        def for_system(cpu: Cpu) -> Cpu:
            return replace(cpu, triple=f"{cpu.triple.partition('-')[0]}-{triple.partition('-')[2]}")

        variants = tuple(map(for_system, target.cpus)) or target.variants
        return cls(replace(target, variants=variants), command, triple, _system(command, target))

    def identity(self) -> list[str]:
        """The command, the programs that it starts and its version: what else than the source decides a library."""
        names = ("as", "ld", "objcopy", "ar")
        helpers = [run_tool([*self.command, f"-print-prog-name={name}"]).strip() for name in names]
        return [*self.command, *helpers, run_tool([*self.command, "-dM", "-E", "-x", "c", os.devnull])]

    def compile(self, source: Path, output: Path, flags: Sequence[str] = ()) -> Path:
        """Compile C (.c) or assembly (.s, .S) to a position-independent object.

        The compiler runs in the source's folder: `.incbin` finds files there, and the object records no path.
        """
        options = ["-std=c99"] if source.suffix == ".c" else []
        self._run([*options, *flags, "-c", f"./{source.name}", "-o", output.absolute()], source.parent)
        return output

    def combine(self, objects: Sequence[Path], output: Path, exported: Sequence[str]) -> Path:
        """Link objects into one that holds only what the exported symbols need, and in which all others are local."""
        keep = ["-Wl,--gc-sections", *(f"-Wl,-u,{symbol}" for symbol in exported)]
        self._run(["-r", "-nostdlib", "-no-pie", "-Wl,--build-id=none", *keep, *objects, "-o", output])
        globals_ = [f"--keep-global-symbol={symbol}" for symbol in exported]
        run_tool([_binary_tool(self.command, "objcopy"), "--strip-debug", *globals_, output])
        return output

    def disassemble(self, objects: Sequence[Path]) -> str:
        return (
            run_tool([_binary_tool(self.command, "objdump"), "-d", "--no-show-raw-insn", *objects]) if objects else ""
        )

    def archive(self, objects: Sequence[Path], output: Path) -> Path:
        """Write a static library that holds no dates, owners or modes."""
        output.unlink(missing_ok=True)  # ar would add to it
        run_tool([_binary_tool(self.command, "ar"), "rcsD", output, *objects])
        return output

    def link_shared(self, inputs: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
        """Link objects or C sources into a shared library."""
        options = [flag.format(output.name) for flag in self.system.shared_library_flags]
        self._run([*options, *inputs, *flags, "-lm", "-o", output])
        return output

    def link_program(self, inputs: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
        """Link objects, archives or C sources into a static program, which runs whatever a device's C library is."""
        self._run(["-static", "-pthread", *inputs, *flags, "-lm", "-o", output])
        return output

    def _run(self, arguments: Sequence[str | Path], folder: Path | None = None) -> None:
        run_tool([*self.command, *_OWN_FLAGS, *arguments], folder)


def ffi_include_flags() -> list[str]:
    """The compiler flags for a file that includes tvm/ffi/c_api.h."""
    from tvm_ffi import libinfo

    return ["-isystem", libinfo.find_include_path(), "-isystem", libinfo.find_dlpack_include_path()]


def _split(text: str, origin: str) -> tuple[str, ...]:
    """A compiler's command line as words. The program's path is made absolute, as it runs in other folders."""
    try:
        words = [text] if shutil.which(text) else shlex.split(text)
    except ValueError as error:
        raise InvalidArgument(f"{origin} {text!r} is no command line: {error}") from error
    program = shutil.which(os.path.expanduser(words[0])) if words else None
    if program is None:
        packages = {each.cross_compiler: each.packages for each in ARCHITECTURES}
        packages |= {"gcc": "gcc", "clang": "clang lld", "musl-gcc": "musl-tools"}
        package = packages.get(words[0]) if words else None
        remedy = (
            f"on Debian or Ubuntu: apt install {package}" if package else "name a C compiler on PATH or by its path"
        )
        raise InvalidArgument(f"the compiler in {origin} {text!r} was not found; {remedy}")
    return (os.path.abspath(program), *words[1:])


def _default_compiler(architecture: Architecture) -> tuple[str, ...]:
    # $CC is often set for one architecture and then forgotten, so it must not block the others.
    if text := os.environ.get("CC", "").strip():
        command = _split(text, "$CC")
        if architecture.macros <= _macros(command):
            return command
    if architecture == host.host_processor().architecture:
        return (find_tool(["cc", "gcc", "clang"], "gcc libc6-dev", "to link the library"),)
    purpose = f"to build for {architecture} (unless --cc names another compiler)"
    return (find_tool([architecture.cross_compiler], architecture.packages, purpose),)


def _system(command: tuple[str, ...], target: Target) -> System:
    """The compiler's system, once the compiler is known to fit the target."""
    macros, architecture = _macros(command), target.architecture
    systems = [system for system in SYSTEMS if system.macro in macros]
    if not architecture.macros <= macros:
        problem = f"does not build {architecture} code, which the target {target.name} needs"
    elif not systems:
        problem = f"does not build for {' or '.join(each.name for each in SYSTEMS)}, the systems that opkiln supports"
    elif architecture.hard_float_macro and architecture.hard_float_macro not in macros:
        problem = f"uses the soft-float calling convention, and the target {target.name} needs hard float"
    else:
        return systems[-1]
    raise InvalidArgument(
        f"the compiler {shlex.join(command)} ({_triple(command)}) {problem}; "
        f"pass --cc with one that does, such as {architecture.cross_compiler} (apt install {architecture.packages})"
    )


@cache
def _triple(command: tuple[str, ...]) -> str:
    return run_tool([*command, "-dumpmachine"]).strip()


@cache
def _macros(command: tuple[str, ...]) -> frozenset[str]:
    """The predefined macros. Unlike the triple, they follow flags such as -m32 and -mfloat-abi."""
    lines = run_tool([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    return frozenset(line.split()[1] for line in lines if line.startswith("#define "))


@cache
def _binary_tool(command: tuple[str, ...], name: str) -> str:
    """The binary tool that goes with the compiler. LLVM's read every architecture, GNU's only their own."""
    clang = "__clang__" in _macros(command)
    for candidate in (f"llvm-{name}", name) if clang else (name,):
        if path := shutil.which(run_tool([*command, f"-print-prog-name={candidate}"]).strip()):
            return path
    package = "llvm" if clang else "binutils"
    raise Error(f"found no {name} to go with {command[0]}; on Debian or Ubuntu: apt install {package}")
