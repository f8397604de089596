"""libNAME_tvm_ffi.so: the module behind TVM-FFI's calling convention, so that DLPack tensors can call it.

It is a library of its own because it needs a heap, and libtvm_ffi in the process that loads it.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from opkiln.codegen.emit.interface import Entry, Interface
from opkiln.codegen.emit.status import Status, describe_status
from opkiln.codegen.emit.text import braced, c_file, paragraphs, port_text
from opkiln.codegen.program import Port, derived_sizes
from opkiln.schedules.sizes import parsed, spelled
from opkiln.targets.ffi_headers import ffi_include_flags
from opkiln.targets.toolchain import Toolchain

_TYPE_CODES = {"i": "kDLInt", "u": "kDLUInt", "f": "kDLFloat", "b": "kDLBool"}
_PARAMETERS = "void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result"
_LONGEST_DESCRIPTION = 400


def write_tvm_ffi_library(interface: Interface, toolchain: Toolchain, work: Path, folder: Path) -> Path:
    """Wrap the header and the static library that `folder` already holds."""
    source = work / "tvm_ffi.c"
    source.write_text(_wrapper_text(interface), encoding="ascii")
    flags = [*ffi_include_flags(), "-iquote", str(folder.absolute())]
    inputs = [toolchain.compile(source, work / "tvm_ffi.o", flags), folder / f"lib{interface.name}.a"]
    # Its own copy of the module stays hidden, so that it cannot be mistaken for another build of the same name.
    return toolchain.link_shared(inputs, folder / f"lib{interface.name}_tvm_ffi.so", ["-Wl,--exclude-libs,ALL"])


def _wrapper_text(interface: Interface) -> str:
    """Each function is exported under its C symbol, and a module's only one also as `main`."""
    cases = [f"case {status.c_name}: return {_string(describe_status(status))};" for status in Status]
    workspace_bytes = max(entry.workspace_bytes for entry in interface.entries)
    first, *others = interface.entries
    main = braced(
        f"int __tvm_ffi_main({_PARAMETERS})", [f"return __tvm_ffi_{first.symbol}(self, arguments, count, result);"]
    )
    lines = paragraphs(
        [c_file("tvm_ffi_checks.c").rstrip()],
        [f'#include "{interface.name}.h"'],
        braced("static const char *status_text(int32_t status)", [*braced("switch (status)", cases), 'return "?";']),
        *(_function(entry, workspace_bytes) for entry in interface.entries),
        [] if others else main,
    )
    return "\n".join(lines) + "\n"


def _function(entry: Entry, workspace_bytes: int) -> list[str]:
    ports = (*entry.inputs, *entry.outputs)
    # A stride cannot be read from a tensor with one row, so only sizes count as shown.
    scalars = [index for index, dim in enumerate(entry.dims) if not any(dim in port.shape for port in ports)]
    usage = f"{entry.symbol}({', '.join([*(port.name for port in ports), *(entry.dims[i] for i in scalars)])})"
    sizes = [*entry.dims, *derived_sizes(ports, entry.dims)]
    rows = [_port_row("input", port, sizes) for port in entry.inputs]
    rows += [_port_row("output", port, sizes) for port in entry.outputs]
    counts = f"{len(entry.inputs)}, {len(ports)}, {len(sizes)}, {len(scalars)}"
    variables = {dim: f"dims[{i}]" for i, dim in enumerate(entry.dims)}
    values = [*(f"(void *)data[{i}]" for i in range(len(ports))), *variables.values()]
    body = [
        *braced("const port ports[] =", rows, "};"),
        f"const signature expected = {{{_string(usage)}, {counts}, ports, {_array('int32_t', map(str, scalars))}}};",
        f"char *data[{len(ports) + 1}];",
        f"int64_t dims[{len(sizes) + 1}];",
        "if (check_arguments(&expected, arguments, count, data, dims)) return -1;",
        *(
            f"if (!agrees(DIM({i}), {spelled(parsed(sizes[i]), variables.__getitem__)}, dims)) "
            f'return raise_error("ValueError", "a tensor does not have the size or stride %s", {_string(sizes[i])});'
            for i in range(len(entry.dims), len(sizes))
        ),
        f"void *workspace = take_workspace({workspace_bytes});",
        'if (!workspace) return raise_error("MemoryError", "there is no memory for the workspace");',
        f"const int32_t status = {entry.symbol}({', '.join([*values, 'workspace', 'NULL'])});",
        "return_workspace(workspace);",
        f'return status ? raise_error("RuntimeError", "{entry.symbol} returned %s", status_text(status)) : 0;',
    ]
    return braced(f"int __tvm_ffi_{entry.symbol}({_PARAMETERS})", body)


def _port_row(role: str, port: Port, dims: Sequence[str]) -> str:
    def sizes(values: Iterable[int | str]) -> str:
        return _array("int64_t", (f"DIM({dims.index(v)})" if isinstance(v, str) else str(v) for v in values))

    dtype = np.dtype(port.dtype)
    description = _string(f"{role} {port.name!r} ({port_text(port)})")
    data_type = f"{{{_TYPE_CODES[dtype.kind]}, {dtype.itemsize * 8}, 1}}"
    return f"{{{description}, {data_type}, {len(port.shape)}, {sizes(port.shape)}, {sizes(port.strides or ())}}},"


def _array(c_type: str, values: Iterable[str]) -> str:
    listed = ", ".join(values)
    return f"(const {c_type}[]){{{listed}}}" if listed else "NULL"


def _string(text: str) -> str:
    """A C string of ASCII characters, whatever the text holds. A question mark could start a trigraph."""
    plain = text[:_LONGEST_DESCRIPTION].encode("unicode_escape").decode("ascii")
    return '"' + plain.replace("\\", "\\\\").replace('"', '\\"').replace("?", "\\?") + '"'
