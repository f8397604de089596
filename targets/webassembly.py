"""Linking WebAssembly binaries, and adding the sections that features/wasm32.mjs reads."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from opkiln.targets.toolchain import Toolchain

_LEAST_STACK_BYTES = 1 << 20  # pages that are never touched cost nothing


def link_binary(
    toolchain: Toolchain, code: Sequence[Path], exported: Sequence[str], output: Path, stack_bytes: int = 0
) -> Path:
    stack = max(_LEAST_STACK_BYTES, 1 << stack_bytes.bit_length())
    flags = [toolchain.system.stack_flag.format(stack), *(f"-Wl,--export={symbol}" for symbol in exported)]
    return toolchain.link_shared(code, output, flags)


def write_variants(variants: Mapping[str, Path], setter: str, weights: bytes | None, facts: str, output: Path) -> str:
    """One binary of several, of which the best comes first. Returns an id that also covers `facts`."""
    *richer, least = variants
    parts = [
        variants[least].read_bytes(),
        *(_section(f"opkiln.{name}", variants[name].read_bytes()) for name in richer),
    ]
    build_id = hashlib.sha256(b"".join([*parts, facts.encode()])).hexdigest()[:16]
    contents = json.dumps({"id": build_id, "variants": [*variants], "weights": setter})
    parts += [_section("opkiln", contents.encode()), b"" if weights is None else _section("opkiln.weights", weights)]
    output.write_bytes(b"".join(parts))
    return build_id


def _section(name: str, content: bytes) -> bytes:
    return b"\0" + _counted(_counted(name.encode()) + content)


def _counted(content: bytes) -> bytes:
    """After its length, seven bits at a time."""
    *lower, top = (len(content) >> shift & 127 for shift in range(0, max(len(content).bit_length(), 1), 7))
    return bytes([*(128 | bits for bits in lower), top]) + content
