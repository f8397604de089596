"""The optional thread pool: its source for C programs, and a library of it for Python."""

import tempfile
from functools import cache
from pathlib import Path

from opkiln.codegen.emit.text import c_file
from opkiln.targets.toolchain import Toolchain

POOL_FILES = ("opkiln_pool.h", "opkiln_pool.c")


def write_pool(folder: Path) -> Path:
    """Write the source and its header, and return the source's path."""
    for name in POOL_FILES:
        (folder / name).write_text(c_file(name), encoding="ascii", newline="\n")
    return folder / POOL_FILES[1]


@cache
def pool_library(toolchain: Toolchain) -> bytes:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as name:
        output = Path(name, (toolchain.system.shared_library or "").format("opkiln_pool"))
        flags = toolchain.system.thread_flags
        code = toolchain.compile(write_pool(Path(name)), Path(name, "opkiln_pool.o"), flags)
        return toolchain.link_shared([code], output, flags).read_bytes()
