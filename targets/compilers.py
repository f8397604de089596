"""Finding a C compiler's command line, and asking it what it builds for."""

import os
import re
import shlex
import shutil
from functools import cache

from opkiln.errors import InvalidArgument, MissingTool
from opkiln.targets import host, zig
from opkiln.targets.machines import ARCHITECTURES, Architecture
from opkiln.targets.systems import LINUX, System
from opkiln.targets.tools import run_tool

Command = tuple[str, ...]


def split_command(text: str, origin: str) -> Command:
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


def environment_compiler(architecture: Architecture, system: System | None) -> Command | None:
    """$CC is often set for one architecture and then forgotten, so it must not block the others."""
    if not (text := os.environ.get("CC", "").strip()):
        return None
    command = split_command(text, "$CC")
    fits = architecture.is_built_with(macros_of(command)) and system in (None, system_of(command, architecture))
    return command if fits else None


def installed_compiler(architecture: Architecture, system: System) -> Command | None:
    """The usual one, if it is on PATH."""
    for name in _usual_names(architecture, system):
        if (path := shutil.which(name)) is None:
            continue
        # On Windows, `clang` may be the one that stands in for MSVC.
        found = system_of(command := (path, *architecture.compiler_flags), architecture)
        if found and found.kernel == system.kernel:
            return command
    return None


def _usual_names(architecture: Architecture, system: System) -> tuple[str, ...]:
    if (architecture, system) == (host.host_processor().architecture, host.host_system()):
        return ("cc", "gcc", "clang")
    return (architecture.cross_compiler,) if system == architecture.systems[0] and architecture.cross_compiler else ()


def zig_compiler(architecture: Architecture, system: System, for_programs: bool = False) -> Command:
    """The last resort."""
    if (command := zig.zig_command(architecture, system, for_programs)) is None:
        raise _no_compiler(architecture, system)
    return command


def _no_compiler(architecture: Architecture, system: System) -> MissingTool:
    message = f"no C compiler for {architecture} on {system.title} was found; run {zig.INSTALL}, or name one with --cc"
    if (names := _usual_names(architecture, system)) and host.host_system() == LINUX:
        packages = "gcc libc6-dev" if "cc" in names else architecture.packages
        message += f", or on Debian or Ubuntu: apt install {packages}"
    return MissingTool(message)


def system_of(command: Command, architecture: Architecture) -> System | None:
    """Android also defines Linux's macro, so the last that fits counts."""
    return next((each for each in reversed(architecture.systems) if each.macro in macros_of(command)), None)


@cache
def triple_of(command: Command) -> str:
    return run_tool([*command, "-dumpmachine"]).strip()


def definitions_of(command: Command) -> str:
    return run_tool([*command, "-dM", "-E", "-x", "c", "-"])


@cache
def macros_of(command: Command) -> frozenset[str]:
    """The predefined macros, as NAME and as NAME=VALUE. Unlike the triple, they follow flags such as -m32."""
    defined = re.findall(r"^#define (\w+) ?(.*)", definitions_of(command), re.MULTILINE)
    return frozenset(each for name, value in defined for each in (name, f"{name}={value}"))
