"""NAME.h, which is enough to call the library, in C99 and C++."""

from collections.abc import Sequence

from opkiln.codegen.emit.interface import Entry, Interface
from opkiln.codegen.emit.status import Status
from opkiln.codegen.emit.tensor_macros import tensor_macros
from opkiln.codegen.emit.text import Identifiers, braced, c_file, comment, indent, paragraphs, port_text
from opkiln.codegen.program import WORKSPACE_ALIGNMENT

_RULES = f"""\
/* A run function returns OPKILN_OK, or another status before it writes any output.
   Tensors are row-major, need only their element's alignment, and must not overlap. Strides count elements.
   The workspace is {WORKSPACE_ALIGNMENT}-byte aligned, is sized for the context's threads, and may hold anything.
   Calls with different workspaces may run at the same time. */"""


def header_text(interface: Interface, stack_bytes: int | None, extra: Sequence[str] = ()) -> str:
    """`extra` holds a driver's own comments and declarations."""
    name, guard = interface.name, f"OPKILN_MODULE_{interface.name}_H"
    stack = [
        "/* The most stack that a call takes on any thread, besides what the context's parallel_for takes. */",
        f"#define {name.upper()}_STACK_BYTES {stack_bytes}",
    ]
    lines = paragraphs(
        [f"/* {name}, compiled by opkiln for {interface.target}. Link lib{name}.a or lib{name}.so. Do not edit. */"],
        [f"#ifndef {guard}", f"#define {guard}"],
        ["#include <stddef.h>", "#include <stdint.h>"],
        ["#ifdef __cplusplus", 'extern "C" {', "#endif"],
        ["#ifndef OPKILN_CONTEXT_DEFINED", "#define OPKILN_CONTEXT_DEFINED", c_file("context.h").rstrip(), "#endif"],
        # C allows a macro to be repeated exactly, so headers of releases with fewer statuses mix with this one.
        [f"#define {status.c_name} {status.value} /* {status.meaning} */" for status in Status],
        _status_names(name),
        [_RULES],
        stack if stack_bytes is not None else [],
        ["/* 1 if this machine can run the module, else 0. */", f"int32_t {interface.supported_symbol}(void);"],
        *(paragraphs(tensor_macros(entry), _declarations(entry)) for entry in interface.entries),
        extra,
        ["#ifdef __cplusplus", "}", "#endif"],
        ["#endif"],
    )
    return "\n".join(lines) + "\n"


def _status_names(module: str) -> list[str]:
    """Each module has its own function, which knows all of that module's statuses whatever other headers come first."""
    cases = [f'case {status.c_name}: return "{status.c_name}";' for status in Status]
    switch = braced("switch (status)", [*cases, 'default: return "unknown status";'])
    return braced(f"static inline const char *{module}_status_name(int32_t status)", switch)


def _declarations(entry: Entry) -> list[str]:
    names = Identifiers()
    tensors = [names.claim("in", port.name) for port in entry.inputs]
    tensors += [names.claim("out", port.name) for port in entry.outputs]
    dims = [names.claim("dim", dim) for dim in entry.dims]
    notes = [f"{port.name}: {port_text(port)}" for port in (*entry.inputs, *entry.outputs)] + list(entry.dims)
    *described, workspace, context = entry.parameters(tensors, dims)
    parameters = [f"{parameter}, {comment(note)}" for parameter, note in zip(described, notes, strict=True)]
    return [
        f"#define {entry.prefix.upper()}_WORKSPACE_BYTES {entry.workspace_bytes} /* for one thread */",
        f"{entry.workspace_signature(dims)};",
        f"int32_t {entry.symbol}(",
        *indent([*parameters, f"{workspace},", f"{context});"]),
    ]
