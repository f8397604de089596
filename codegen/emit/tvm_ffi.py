"""libNAME_tvm_ffi.so: the module behind TVM-FFI's calling convention, so that DLPack tensors can call it.

It is a library of its own because it needs a heap, and libtvm_ffi in the process that loads it.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from opkiln.codegen.emit.interface import C_MAXIMUM, is_given
from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.text import braced, c_file, paragraphs, port_text
from opkiln.codegen.program import Port, derived_sizes
from opkiln.codegen.status import Status, describe_status
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import spelled
from opkiln.targets.toolchain import Toolchain, ffi_include_flags

_PARAMETERS = "void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result"
_LONGEST_DESCRIPTION = 400


def write_tvm_ffi_library(manifest: Manifest, toolchain: Toolchain, work: Path, folder: Path) -> Path:
    """Wrap the header and the static library that `folder` already holds."""
    if not all(is_given(each, size) for each in manifest.functions for size in each.derived_sizes.values()):
        raise InvalidArgument("--export tvm-ffi needs outputs whose shapes follow from the inputs'; call this from C")
    source = work / "tvm_ffi.c"
    source.write_text(_wrapper_text(manifest), encoding="ascii")
    flags = [*ffi_include_flags(), "-iquote", str(folder.absolute())]
    inputs = [toolchain.compile(source, work / "tvm_ffi.o", flags), folder / manifest.archive_name]
    # Its own copy of the module stays hidden, so that it cannot be mistaken for another build of the same name.
    return toolchain.link_shared(inputs, folder / f"lib{manifest.name}_tvm_ffi.so", ["-Wl,--exclude-libs,ALL"])


def _wrapper_text(manifest: Manifest) -> str:
    """Each function is exported under its C symbol, and a module's only one also as `main`."""
    cases = [f"case {status.c_name}: return {_string(describe_status(status))};" for status in Status]
    workspace_bytes = max(signature.workspace_bytes for signature in manifest.functions)
    first, *others = manifest.functions
    main = braced(
        f"int __tvm_ffi_main({_PARAMETERS})", [f"return __tvm_ffi_{first.symbol}(self, arguments, count, result);"]
    )
    lines = paragraphs(
        [c_file("tvm_ffi_checks.c").rstrip()],
        [f'#include "{manifest.name}.h"'],
        braced("static const char *status_text(int32_t status)", [*braced("switch (status)", cases), 'return "?";']),
        *(_function(signature, workspace_bytes) for signature in manifest.functions),
        [] if others else main,
    )
    return "\n".join(lines) + "\n"


def _function(signature: Signature, workspace_bytes: int) -> list[str]:
    ports = signature.ports
    # A stride cannot be read from a tensor with one row, so only sizes count as shown.
    scalars = [index for index, dim in enumerate(signature.dims) if not any(dim in port.shape for port in ports)]
    usage = f"{signature.symbol}({', '.join([*(port.name for port in ports), *(signature.dims[i] for i in scalars)])})"
    sizes = [*signature.dims, *derived_sizes(ports, signature.dims)]
    rows = [_port_row("input", port, sizes) for port in signature.inputs]
    rows += [_port_row("output", port, sizes) for port in signature.outputs]
    counts = f"{len(signature.inputs)}, {len(ports)}, {len(sizes)}, {len(scalars)}"
    variables = {dim: f"dims[{i}]" for i, dim in enumerate(signature.dims)}
    values = [*(f"(void *)data[{i}]" for i in range(len(ports))), *variables.values()]
    body = [
        *braced("const port ports[] =", rows, "};"),
        f"const signature expected = {{{_string(usage)}, {counts}, ports, {_array('int32_t', map(str, scalars))}}};",
        f"char *data[{len(ports) + 1}];",
        f"int64_t dims[{len(sizes) + 1}];",
        "if (check_arguments(&expected, arguments, count, data, dims)) return -1;",
        *(
            f"if (!agrees(DIM({i}), {spelled(parsed(sizes[i]), variables.__getitem__, C_MAXIMUM)}, dims)) "
            f'return raise_error("ValueError", "a tensor does not have the size or stride %s", {_string(sizes[i])});'
            for i in range(len(signature.dims), len(sizes))
        ),
        f"void *workspace = take_workspace({workspace_bytes});",
        'if (!workspace) return raise_error("MemoryError", "there is no memory for the workspace");',
        f"const int32_t status = {signature.symbol}({', '.join([*values, 'workspace', 'NULL'])});",
        "return_workspace(workspace);",
        f'return status ? raise_error("RuntimeError", "{signature.symbol} returned %s", status_text(status)) : 0;',
    ]
    return braced(f"int __tvm_ffi_{signature.symbol}({_PARAMETERS})", body)


def _port_row(role: str, port: Port, dims: Sequence[str]) -> str:
    def sizes(values: Iterable[int | str]) -> str:
        return _array("int64_t", (f"DIM({dims.index(v)})" if isinstance(v, str) else str(v) for v in values))

    dtype = DType(port.dtype)
    description = _string(f"{role} {port.name!r} ({port_text(port)})")
    data_type = f"{{{dtype.dlpack_code}, {dtype.bits}, 1}}"
    return f"{{{description}, {data_type}, {len(port.shape)}, {sizes(port.shape)}, {sizes(port.strides or ())}}},"


def _array(c_type: str, values: Iterable[str]) -> str:
    listed = ", ".join(values)
    return f"(const {c_type}[]){{{listed}}}" if listed else "NULL"


def _string(text: str) -> str:
    """A C string of ASCII characters, whatever the text holds. A question mark could start a trigraph."""
    plain = text[:_LONGEST_DESCRIPTION].encode("unicode_escape").decode("ascii")
    return '"' + plain.replace("\\", "\\\\").replace('"', '\\"').replace("?", "\\?") + '"'
