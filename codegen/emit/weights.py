"""A module's constants as a file of their own, and the C with which its library takes them."""

import hashlib
import struct
from pathlib import Path

from opkiln.codegen.emit.constants import ALIGNMENT, ConstantPool, included_file
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.emit.text import braced
from opkiln.codegen.status import Status
from opkiln.targets.toolchain import Toolchain

MAGIC, VERSION = "OPKILN-W", 1
# The mark, the version, where the constants start, how many bytes they take, and their SHA-256.
_HEADER = struct.Struct("<8sIIQ32s8x")


def _header(pool: ConstantPool) -> bytes:
    digest = hashlib.sha256()
    for part in pool.parts():
        digest.update(part)
    return _HEADER.pack(MAGIC.encode(), VERSION, _HEADER.size, pool.size, digest.digest())


def file_bytes(pool: ConstantPool) -> int:
    return _HEADER.size + pool.size


def file_parts(pool: ConstantPool) -> list[bytes | memoryview]:
    return [_header(pool), *pool.parts()]


def write_weights(pool: ConstantPool, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(file_parts(pool))


def _prototype(manifest: Manifest) -> str:
    return f"int32_t {manifest.weights_symbol}(const void *weights, size_t bytes)"


def declarations(manifest: Manifest) -> list[str]:
    return [
        f"/* Pass the whole of {manifest.weights_name}, {ALIGNMENT}-byte aligned, before the first run.",
        "   It is not copied, so it must stay while calls are made. Do not call this while one runs. */",
        f"#define {manifest.name.upper()}_WEIGHTS_BYTES {manifest.weights_bytes}",
        f"{_prototype(manifest)};",
    ]


def definitions(manifest: Manifest, pool: ConstantPool) -> list[str]:
    """The pool's symbol as a pointer, and the function that sets it. Only the header is read, so pages stay on disk."""
    is_other = f"bytes != {file_bytes(pool)}u || memcmp(weights, header, sizeof header)"
    statements = [
        f"static const unsigned char header[] = {{{', '.join(map(str, _header(pool)))}}};",
        f"if (!weights) return {Status.NULL_POINTER.c_name};",
        f"if ({is_other}) return {Status.WRONG_WEIGHTS.c_name};",
        f"if ((uintptr_t)weights % {ALIGNMENT}) return {Status.MISALIGNED_WORKSPACE.c_name};",
        f"{pool.symbol} = (const char *)weights + sizeof header;",
        f"return {Status.OK.c_name};",
    ]
    return [f"static const char *{pool.symbol};", *braced(_prototype(manifest), statements)]


def linked_weights(manifest: Manifest, toolchain: Toolchain, folder: Path) -> list[Path]:
    """Objects that hold the weights' file in `folder` and pass it at start-up, for a program that travels alone."""
    source, symbol = folder / "weights_setter.c", f"{manifest.name}_weights"
    lines = [
        *("#include <stddef.h>", "#include <stdint.h>", f"{_prototype(manifest)};", f"extern const char {symbol}[];"),
        *braced(
            "__attribute__((constructor)) static void set_weights(void)",
            [f"{manifest.weights_symbol}({symbol}, {manifest.weights_bytes}u);"],
        ),
    ]
    source.write_text("\n".join(lines) + "\n", encoding="ascii")
    held = included_file(folder / manifest.weights_name, symbol, toolchain)
    return [toolchain.compile(source, source.with_suffix(".o")), held]
