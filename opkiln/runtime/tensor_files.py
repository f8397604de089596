"""Tensors in files: a .npz by name, or one tensor to a .npy or raw .bin file."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opkiln.codegen.emit.text import port_text
from opkiln.codegen.program import Port
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import listed
from opkiln.runtime.folders import replacing

Placed = list[tuple[Path, list[Port]]]  # each file, and the ports that it is for


def place_files(arguments: Sequence[str], ports: Sequence[Port], role: str) -> Placed:
    """Match FILE and NAME=FILE arguments with ports. A .npz is for all, and other bare files go in the ports' order."""
    named = [_split(argument, ports) for argument in arguments]
    unclaimed = [port for port in ports if all(port is not claimed for claimed, _ in named)]
    names = listed(ports)
    placed: Placed = []
    for port, path in named:
        if path.suffix.lower() not in (".npz", ".npy", ".bin"):
            raise InvalidArgument(f"cannot tell the format of {path}; a tensor file's name ends in .npz, .npy or .bin")
        if port is None and "=" in path.name and not path.exists():
            raise InvalidArgument(f"{str(path)!r} starts with no {role}'s name; the {role}s are {names}")
        if port is None and path.suffix.lower() == ".npz":
            placed.append((path, list(ports)))
        elif port is None and not unclaimed:
            raise InvalidArgument(f"{path} is a file too many; the {role}s are {names}")
        else:
            placed.append((path, [port or unclaimed.pop(0)]))
    return placed


def read_tensors(arguments: Sequence[str], ports: Sequence[Port], role: str = "input") -> dict[str, np.ndarray]:
    """What the files hold, by name. Names, shapes and types are the caller's to check."""
    tensors: dict[str, np.ndarray] = {}
    for path, file_ports in place_files(arguments, ports, role):
        for name, array in _read(path, file_ports).items():
            if array.dtype == "V2" and any(name in port.names and port.dtype == "bfloat16" for port in ports):
                array = array.view("bfloat16")  # a .npy file has no name for it
            if tensors.setdefault(name, array) is not array:
                raise InvalidArgument(f"the {role} {name!r} is given twice, the second time in {path}; give it once")
    return tensors


def place_outputs(arguments: Sequence[str], ports: Sequence[Port]) -> Placed:
    """As `place_files`, but an output is left out only by naming the others."""
    placed = place_files(arguments, ports, "output")
    covered = {port.name for _, file_ports in placed for port in file_ports}
    if len(covered) < len(ports) and any(_split(argument, ports)[0] is None for argument in arguments):
        names = ", ".join(repr(port.name) for port in ports)
        raise InvalidArgument(f"there are {len(ports)} outputs ({names}); give a .npz, a file for each, or NAME=FILE")
    return placed


def write_tensors(placed: Placed, tensors: Mapping[str, np.ndarray]) -> None:
    with replacing([path for path, _ in placed]) as drafts:
        for draft, (_, ports) in zip(drafts, placed, strict=True):
            _write(draft, {port.name: tensors[port.name] for port in ports})


def _split(argument: str, ports: Sequence[Port]) -> tuple[Port | None, Path]:
    """Names and paths may both hold "=", so only a port's name counts as one."""
    named = {name: port for port in ports for name in port.names}
    for name in sorted(named, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return named[name], Path(argument.removeprefix(f"{name}=")).expanduser()
    return None, Path(argument)


def _read(path: Path, ports: Sequence[Port]) -> dict[str, np.ndarray]:
    try:
        match path.suffix.lower():
            case ".npz":
                with zipfile.ZipFile(path) as archive:
                    return {
                        n.removesuffix(".npy"): np.lib.format.read_array(archive.open(n)) for n in archive.namelist()
                    }
            case ".npy":
                with path.open("rb") as file:
                    return {ports[0].name: np.lib.format.read_array(file)}
        content = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgument(f"cannot read {path} as a {path.suffix} file of numbers: {error}") from error
    return {ports[0].name: _raw_tensor(path, content, ports[0])}


def _raw_tensor(path: Path, content: bytes, port: Port) -> np.ndarray:
    """Dense little-endian values with no header. The size can tell one run-time dimension."""
    dtype, open_sizes = np.dtype(port.dtype).newbyteorder("<"), [size for size in port.shape if isinstance(size, str)]
    unit = dtype.itemsize * math.prod(size for size in port.shape if isinstance(size, int))
    what = f"{port.name!r} ({port_text(port)})"
    if len(open_sizes) > 1:
        raise InvalidArgument(f"the size of {path} cannot tell {' from '.join(open_sizes)} in {what}; give a .npy file")
    count = len(content) // unit if open_sizes and unit else 1
    if len(content) != count * unit:
        needed = f"a multiple of {unit}" if open_sizes else unit
        raise InvalidArgument(f"{path} has {len(content)} bytes, and {what} needs {needed}")
    return np.frombuffer(content, dtype).reshape([count if isinstance(size, str) else size for size in port.shape])


def _write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    if path.suffix.lower() == ".npz":
        # np.savez takes names as keywords, so it cannot store one called "file".
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        return
    (array,) = tensors.values()
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        else:
            file.write(array.tobytes())
