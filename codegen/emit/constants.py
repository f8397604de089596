"""A module's constants as one block of bytes, which the assembler includes as it is."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from opkiln.codegen.program import Function
from opkiln.schedules.sizes import rounded_up
from opkiln.targets.machines import Cpu
from opkiln.targets.toolchain import Toolchain

ALIGNMENT = 64


class ConstantPool:
    """Equal bytes are stored once, whichever functions and variants use them."""

    def __init__(self, module: str) -> None:
        self.symbol = f"{module}_constants"
        self.size = 0
        self._offsets: dict[bytes, int] = {}
        self._arrays: list[np.ndarray] = []

    @classmethod
    def of(cls, module: str, variants: Mapping[Cpu, Sequence[Function]]) -> "ConstantPool":
        pool = cls(module)
        for array in (array for functions in variants.values() for each in functions for array in each.constants):
            pool.offset_of(array)
        return pool

    def offset_of(self, array: np.ndarray) -> int:
        """Where the array lies in the block. It is added if it is new."""
        array = np.ravel(array).view(np.uint8)
        digest = hashlib.sha256(array.data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self._arrays.append(array)
            self.size += rounded_up(array.nbytes, ALIGNMENT)
        return self._offsets[digest]

    @property
    def declaration(self) -> str:
        return f'const char {self.symbol}[] __attribute__((visibility("hidden")));'

    def parts(self) -> Iterator[bytes | memoryview]:
        """The block, piece by piece."""
        for array in self._arrays:
            yield from (array.data, bytes(-array.nbytes % ALIGNMENT))

    def compile(self, toolchain: Toolchain, folder: Path) -> Path:
        """The object that defines `symbol` as the bytes."""
        with (folder / "constants.bin").open("wb") as file:
            file.writelines(self.parts())
        return included_file(folder / "constants.bin", self.symbol, toolchain)


def included_file(path: Path, symbol: str, toolchain: Toolchain) -> Path:
    """An object beside the file that defines `symbol` as its bytes."""
    size = path.stat().st_size
    content = f'.incbin "{path.name}"' if size else ""
    text = "\n".join([*toolchain.system.format.data, ""])
    source = path.with_name("constants.s")
    source.write_text(text.format(symbol=symbol, size=size, content=content, alignment=ALIGNMENT), encoding="ascii")
    return toolchain.compile(source, source.with_suffix(".o"))
