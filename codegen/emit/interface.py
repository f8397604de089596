"""A function's signature in C, for the header and for every target's entry points.

Inside a definition the arguments are `input0`.., `output0`.. and `dim0`..
"""

from collections.abc import Sequence

from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.emit.text import braced, paragraphs
from opkiln.codegen.program import WORKSPACE_ALIGNMENT
from opkiln.codegen.status import Status
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import Size, dimensions_in, spelled

C_MAXIMUM = "OPKILN_MAX"  # a macro of every header


def tensor_variables(signature: Signature) -> list[str]:
    return [f"input{i}" for i in range(len(signature.inputs))] + [f"output{i}" for i in range(len(signature.outputs))]


def dim_variables(signature: Signature) -> list[str]:
    return [f"dim{i}" for i in range(len(signature.dims))]


def variables(signature: Signature) -> list[str]:
    """What `NAME_run` takes before its context."""
    return [*tensor_variables(signature), *dim_variables(signature), "workspace"]


def parameters(signature: Signature, names: Sequence[str] = ()) -> list[str]:
    """The declarations of `variables`, or of other names for them."""
    types = [f"const {DType(port.dtype).c_name} *" for port in signature.inputs]
    types += ["void *" if port.role == "state" else f"{DType(port.dtype).c_name} *" for port in signature.outputs]
    types += ["int64_t "] * len(signature.dims) + ["void *"]
    return [c_type + name for c_type, name in zip(types, names or variables(signature), strict=True)]


def c_size(signature: Signature, size: Size, variable: str = "dim{}") -> str:
    return spelled(size, lambda name: variable.format(signature.dims.index(name)), C_MAXIMUM)


def is_given(signature: Signature, size: Size) -> bool:
    """Whether it follows from the arguments alone."""
    return all(each.name in signature.dims for each in dimensions_in(size))


def run_prototype(signature: Signature, symbol: str) -> str:
    """Of a function that takes what `NAME_run` takes."""
    return f"int32_t {symbol}({', '.join(parameters(signature))}, const opkiln_context *context)"


def forwarded(signature: Signature, symbol: str) -> str:
    """The statement that hands a call on to such a function."""
    return f"return {symbol}({', '.join(variables(signature))}, context);"


def workspace_prototype(signature: Signature, dims: Sequence[str]) -> str:
    return f"size_t {signature.workspace_symbol}({''.join(f'int64_t {name}, ' for name in dims)}int32_t threads)"


def state_prototypes(signature: Signature) -> tuple[str, str]:
    prefix = signature.prefix
    return f"size_t {prefix}_state_bytes(void)", f"int32_t {prefix}_reset(void *state)"


def entry_points(signature: Signature, body: Sequence[str], zeroing: str) -> list[str]:
    """A function's symbols. `NAME_run` checks its arguments before `body`; `zeroing` clears `bytes` of `state`."""
    size_of_state, reset = state_prototypes(signature)
    state = [
        f"{size_of_state} {{ return {signature.outputs[-1].shape[0] if signature.states else 0}; }}",
        *braced(
            reset,
            [
                f"const size_t bytes = {signature.prefix}_state_bytes();",
                f"if (!state) return {Status.NULL_POINTER.c_name};",
                zeroing,
            ],
        ),
    ]
    shared, each = str(signature.workspace_for(0)), signature.workspace_bytes_per_thread
    if signature.shared_bytes:
        size = c_size(signature, parsed(signature.shared_bytes))
        bounds = zip(dim_variables(signature), map((signature.bounds or {}).get, signature.dims), strict=True)
        inside = " && ".join(f"{dim} >= {ends[0]} && {dim} <= {ends[1]}" for dim, ends in bounds if ends)
        shared = f"({inside or 1} ? {C_MAXIMUM}({size}, 0) : {shared})"
    total = f"return (size_t){shared} + (size_t){each} * (threads > 1 ? threads : 1);"
    return paragraphs(
        state if signature.states else [],
        braced(workspace_prototype(signature, dim_variables(signature)), [total]),
        braced(run_prototype(signature, signature.symbol), [*_argument_checks(signature), *body]),
    )


def _argument_checks(signature: Signature) -> list[str]:
    """Statements that return a status for what no kernel could use. An empty tensor may be NULL."""
    checks = [(f"{dim} < 0", Status.BAD_DIMENSION) for dim in dim_variables(signature)]
    for variable, port in zip(tensor_variables(signature), signature.ports, strict=True):
        extents = (parsed(size, signature.dims) for size in port.shape if isinstance(size, str))
        filled = (f"{c_size(signature, size)} > 0" for size in extents if is_given(signature, size))
        if 0 not in port.shape:
            checks.append((" && ".join([f"!{variable}", *filled]), Status.NULL_POINTER))
        if port.role == "state":
            checks.append((f"(uintptr_t){variable} % {WORKSPACE_ALIGNMENT}", Status.MISALIGNED_WORKSPACE))
    if signature.workspace_bytes:
        checks.append(("!workspace", Status.NULL_POINTER))
        checks.append((f"(uintptr_t)workspace % {WORKSPACE_ALIGNMENT}", Status.MISALIGNED_WORKSPACE))
    return [f"if ({condition}) return {status.c_name};" for condition, status in checks]
