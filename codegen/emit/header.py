"""NAME.h, which is enough to call the library, in C99 and C++."""

from collections.abc import Sequence

from opkiln.codegen.emit.interface import C_MAXIMUM, parameters, state_prototypes, workspace_prototype
from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.tensor_macros import tensor_macros
from opkiln.codegen.emit.text import Identifiers, braced, c_file, comment, indent, paragraphs, port_text
from opkiln.codegen.program import WORKSPACE_ALIGNMENT
from opkiln.codegen.status import Status
from opkiln.targets.systems import SYSTEMS

_RULES = f"""\
/* A run function returns OPKILN_OK, or another status before it writes any output.
   Tensors are row-major, need only their element's alignment, and must not overlap. Strides count elements.
   The workspace is {WORKSPACE_ALIGNMENT}-byte aligned, is sized for the context's threads, and may hold anything.
   Calls with different workspaces may run at the same time. */"""


def header_text(manifest: Manifest, stack_bytes: int | None = None, extra: Sequence[str] = ()) -> str:
    """`extra` holds a driver's own comments and declarations."""
    name, guard = manifest.name, f"OPKILN_MODULE_{manifest.name}_H"
    shared = (SYSTEMS[manifest.system].import_library or "").format(name) or manifest.library_name
    libraries = " or ".join(filter(None, [manifest.archive_name, shared]))
    stack = [
        "/* The most stack that a call takes on any thread, besides what the context's parallel_for takes. */",
        f"#define {name.upper()}_STACK_BYTES {stack_bytes}",
    ]
    lines = paragraphs(
        [f"/* {name}, compiled by opkiln for {manifest.target}. Link {libraries}. Do not edit. */"],
        [f"#ifndef {guard}", f"#define {guard}"],
        ["#include <stddef.h>", "#include <stdint.h>"],
        ["#ifdef __cplusplus", 'extern "C" {', "#endif"],
        ["#ifndef OPKILN_CONTEXT_DEFINED", "#define OPKILN_CONTEXT_DEFINED", c_file("context.h").rstrip(), "#endif"],
        # C allows a macro to be repeated exactly, so headers of releases with fewer statuses mix with this one.
        [f"#define {status.c_name} {status.value} /* {status.meaning} */" for status in Status],
        _status_names(name),
        [f"#define {C_MAXIMUM}(a, b) ((a) > (b) ? (a) : (b))"],
        [_RULES],
        stack if stack_bytes is not None else [],
        ["/* 1 if this machine can run the module, else 0. */", f"int32_t {manifest.supported_symbol}(void);"],
        *(paragraphs(tensor_macros(signature), _declarations(signature)) for signature in manifest.functions),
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


def _declarations(signature: Signature) -> list[str]:
    names = Identifiers()
    tensors = [names.claim("in", port.name) for port in signature.inputs]
    tensors += ["state" if port.role == "state" else names.claim("out", port.name) for port in signature.outputs]
    dims = [names.claim("dim", dim) for dim in signature.dims]
    notes = [f"{port.name}: {port_text(port)}" for port in signature.ports] + list(signature.dims)
    *described, workspace = parameters(signature, [*tensors, *dims, "workspace"])
    lines = [f"{parameter}, {comment(note)}" for parameter, note in zip(described, notes, strict=True)]
    return [
        *_size_notes(signature),
        *_state_declarations(signature),
        f"#define {signature.prefix.upper()}_WORKSPACE_BYTES {signature.workspace_bytes} /* for one thread */",
        f"{workspace_prototype(signature, dims)};",
        f"int32_t {signature.symbol}(",
        *indent([*lines, f"{workspace},", "const opkiln_context *context);"]),
    ]


def _size_notes(signature: Signature) -> list[str]:
    lines, bounds = [], signature.bounds or {}
    for index, name in enumerate(signature.dims):
        for end, value in zip(("LEAST", "MOST"), bounds.get(name, ()), strict=False):
            lines.append(f"#define {signature.prefix.upper()}_DIM{index}_{end} {value} {comment(name)}")
    for name in (name for name in bounds if name not in signature.dims):
        source = "the call reports it, and outputs need room for the most" if name in signature.measured else None
        lines.append(
            comment(f"{name} is from {bounds[name][0]} to {bounds[name][1]}: {source or 'the state holds it'}")
        )
    return lines + [comment(f"{rule.what}: {rule.at({})}") for rule in signature.rules or ()]


def _state_declarations(signature: Signature) -> list[str]:
    if not signature.states:
        return []
    return [
        f"/* The state is {WORKSPACE_ALIGNMENT}-byte aligned. Reset it before a stream's first call.",
        "   It holds no pointer, so it may be copied. A call that is refused leaves it as it was. */",
        f"#define {signature.prefix.upper()}_STATE_BYTES {signature.outputs[-1].shape[0]}",
        *(f"{prototype};" for prototype in state_prototypes(signature)),
    ]
