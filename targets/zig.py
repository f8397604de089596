"""The `cross` extra's zig, which has clang, lld and the C libraries of most systems."""

import importlib.util
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from opkiln.targets.machines import Architecture
from opkiln.targets.systems import ANDROID, IOS, MACOS, WINDOWS, System

INSTALL = 'pip install "opkiln[cross]"'
# The first are as other compilers are unasked. Even so, a Windows object would hold its temporary path.
FLAGS = ("-g0", "-fno-sanitize=undefined", "-fno-stack-protector", "-Xclang", "-object-file-name=opkiln")


def zig_command(architecture: Architecture, system: System, for_programs: bool = False) -> tuple[str, ...] | None:
    """None if it is not installed."""
    package = importlib.util.find_spec("ziglang")
    zig = shutil.which("zig", path=Path(package.origin).parent) if package and package.origin else None
    if zig is None:
        return None
    rest = (for_programs and system.zig_programs) or system.zig
    target = f"{architecture.zig_name or architecture.name}-{rest.format(abi=architecture.zig_abi)}"
    headers = ("-isystem", str(_libraries(zig) / "include" / system.zig_headers)) if system.zig_headers else ()
    return (zig, "cc", "-target", target, *architecture.zig_flags, *headers)


def is_zig(command: Sequence[str]) -> bool:
    return Path(command[0]).stem == "zig"


def library_flags(
    zig: str, system: System, folder: Path, run: Callable[[Sequence[str | Path]], None]
) -> list[str | Path]:
    """How a shared library gets the system's. What stands in for those is put into `folder`; `run` starts zig."""
    if system == WINDOWS:
        # zig would take over a minute to compile MinGW's start-up code, of which nothing is needed.
        (source := folder / "entry.c").write_text("int opkiln_entry(void) { return 1; }\n", encoding="ascii")
        imports = (f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("heap", "math", "private", "string", "utility"))
        return ["-nostdlib", "-rtlib=none", source, "-Wl,--entry,opkiln_entry", *imports, "-lkernel32"]
    if system == MACOS:
        return ["-rtlib=none"]  # libSystem has the compiler's helpers
    if system.kernel == IOS.kernel:
        # iOS has macOS's libSystem, in all that a module uses, but zig takes no text stubs for it.
        stubs = (_libraries(zig) / "darwin" / "libSystem.tbd").read_text(encoding="utf-8")
        symbols = sorted({"dyld_stub_binder", *re.findall(r" (_\w+)(?=[, ])", stubs)})
        (source := folder / "stubs.s").write_text("".join(f".globl {s}\n{s}:\nret\n" for s in symbols), "ascii")
        flags = ["-shared", "-rtlib=none", "-Wl,-install_name,/usr/lib/libSystem.B.dylib"]
        run([*flags, source, "-o", folder / "libSystem.dylib"])
        return ["-rtlib=none", folder / "libSystem.dylib"]
    if system == ANDROID:
        # Bionic's libc.so has musl's name and unversioned symbols, and its mathematics are a library of their own.
        (source := folder / "empty.c").touch()
        run(["-shared", "-nostdlib", "-Wl,-soname,libm.so", source, "-o", folder / "libm.so"])
        return ["-Wl,--no-as-needed", folder / "libm.so"]
    return []


def _libraries(zig: str) -> Path:
    return Path(zig).parent / "lib" / "libc"
