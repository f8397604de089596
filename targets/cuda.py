"""nvcc, and the architectures that `--arch` names."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opkiln.errors import InvalidArgument, MissingTool
from opkiln.targets.tools import run_tool

_OLDEST = 61  # dp4a


def parse_architectures(arch: str | Sequence[str]) -> tuple[str, ...]:
    """From text such as "sm_80,sm_90", or a list of such names, the oldest first. 80 and 8.0 mean sm_80."""
    words = re.split(r"[,;\s]+", arch) if isinstance(arch, str) else arch
    found = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(word).lower()) for word in words if word]
    if not found or not all(found):
        raise InvalidArgument(f"--arch {arch!r} is no list of GPU architectures; write it like sm_80,sm_90")
    numbers = sorted({int(match[1] + match[2]) for match in found if match})
    if numbers[0] < _OLDEST:
        raise InvalidArgument(f"--arch sm_{numbers[0]} lacks dp4a; choose sm_{_OLDEST} or newer")
    return tuple(f"sm_{number}" for number in numbers)


def find_cuda_tool(name: str, purpose: str) -> str:
    """A program of the CUDA toolkit, on PATH or in the toolkit's usual places."""
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    for candidate in (name, *(os.path.join(home, "bin", name) for home in homes)):
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise MissingTool(
        f"{name} is needed {purpose} but was not found; "
        "install the CUDA toolkit (12 or newer), and put its bin folder on PATH or set CUDA_HOME"
    )


@dataclass(frozen=True)
class Nvcc:
    """It runs in the folder of its files and gets bare names, since it passes paths through a shell."""

    command: tuple[str, ...]
    architectures: tuple[str, ...]

    @classmethod
    def find(cls, architectures: tuple[str, ...], host_compiler: Sequence[str] = ()) -> "Nvcc":
        """$CUDACXX, as for CMake, or else the toolkit's."""
        named = os.environ.get("CUDACXX")
        path = shutil.which(named) if named else find_cuda_tool("nvcc", "to build for cuda")
        if path is None:
            raise MissingTool(f"$CUDACXX names {named!r}, which was not found; set it to nvcc's path, or unset it")
        known = _known_architectures(path)
        if unknown := [name for name in architectures if name not in known]:
            raise InvalidArgument(f"{path} cannot build for {', '.join(unknown)}; give --arch from {', '.join(known)}")
        options = [f"-ccbin={word}" for word in host_compiler[:1]] + [f"-Xcompiler={w}" for w in host_compiler[1:]]
        return cls((os.path.abspath(path), *options), architectures)

    def compile(self, source: Path) -> Path:
        """Machine code for each architecture, and PTX for newer ones. All come from one PTX, which halves the time."""
        virtual, output = self.architectures[0].replace("sm_", "compute_"), source.with_suffix(".o")
        options = [
            f"-gencode=arch={virtual},code=[{','.join([*self.architectures, virtual])}]",
            "-std=c++17",
            "-O2",
            "-fmad=false",  # a contraction would change quantized bits; products call fmaf themselves
            "-Xcompiler=-fPIC,-ffp-contract=off,-fno-exceptions,-fno-threadsafe-statics",
            "--keep",  # else the object holds temporary files' names, which differ from run to run
            "--threads=0",
        ]
        run_tool([*self.command, *options, "-c", source.name, "-o", output.name], source.parent)
        return output

    def link_shared(self, objects: Sequence[Path], output: Path) -> Path:
        """With a private copy of the CUDA runtime, so that it needs only the driver."""
        linker = f"-Xlinker=-soname,{output.name},--exclude-libs,ALL,--as-needed,-z,noexecstack"
        options = ["-shared", "-cudart=static", "--no-device-link", "-cudadevrt=none", linker]
        run_tool([*self.command, *options, *(path.name for path in objects), "-o", output.name], output.parent)
        return output

    def link_program(self, inputs: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
        """Of C sources, objects and archives, which get links beside it. It needs only the driver and libc."""
        names = [f"part{number}{path.suffix}" for number, path in enumerate(inputs)]
        for name, path in zip(names, inputs, strict=True):
            output.with_name(name).symlink_to(path.absolute())
        options = ["-O1", "-cudart=static", "--no-device-link", "-cudadevrt=none", "-Xlinker=--as-needed,-s"]
        run_tool([*self.command, *options, *flags, *names, "-o", output.name], output.parent)
        return output


@cache
def _known_architectures(nvcc: str) -> list[str]:
    return run_tool([nvcc, "--list-gpu-code"]).split()
