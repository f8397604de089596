"""Small pieces for writing vector instructions in TIR."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div

ROUNDING_SHIFT = 1.5 * 2**23  # adding it leaves the nearest even integer in the low bits of a float


def is_call(node: Expr, name: str) -> bool:
    return isinstance(node, tvm.ir.Call) and node.op.name.rpartition(".")[2] == name


def nodes_of(code: Any, *kinds: type, order: str = "post") -> list[Any]:
    """Those of these kinds within an expression or a statement."""
    found: list[Any] = []
    tvm_ffi.structural_walk(code, (kinds, found.append), order=order)
    return found


def substituted(node: Any, values: Mapping[Expr, Expr]) -> Any:
    """An expression or a statement with these values in place of its variables."""
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda variable: values.get(variable, variable)))


def sequence(statements: Sequence[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(list(statements))
    return statements[0] if statements else tirx.Evaluate(0)


def with_body(loop: Any, body: Any) -> Any:
    """The same loop, with its annotations, around another statement."""
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=loop.annotations)


def with_llvm(definitions: str, body: Any) -> Any:
    """A statement with the functions that it calls, which are written in LLVM's language."""
    return tirx.AttrStmt(0, "pragma_import_llvm", definitions, body) if definitions else body


def constant_of(value: Expr) -> float | None:
    """The number in every lane, if it is known."""
    scalar = value.value if isinstance(value, tirx.Broadcast) else value
    return scalar.value if isinstance(scalar, tirx.IntImm | tirx.FloatImm) else None


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def with_element(value: Expr, element: str) -> str:
    """The type with as many lanes as the value."""
    return dtype_of(value).replace(DType.of(value), element)


def rounded_float(node: Expr) -> Expr | None:
    """The float32 of `int32(round(x))`."""
    rounds = isinstance(node, tirx.Cast) and is_call(node.value, "round")
    return node.value.args[0] if rounds and (DType.of(node.value), DType.of(node)) == ("float32", "int32") else None


def saturated(cast: Expr) -> Expr | None:
    """The value that a cast narrows, if it is first clamped to exactly the narrow type's range."""
    upper = cast.value
    if not (isinstance(upper, tirx.Min) and isinstance(upper.a, tirx.Max)):
        return None
    return upper.a.a if (constant_of(upper.a.b), constant_of(upper.b)) == DType.of(cast).limits else None


def intrinsic(name: str, dtype: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments)


def int32(index: Expr) -> Expr:
    return tirx.const(index, "int32") if isinstance(index, int) else index


def splat(value: float, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype), lanes) if lanes > 1 else tirx.const(value, dtype)


def ramp(start: Expr, lanes: int) -> Expr:
    start = int32(start)
    return tirx.Ramp(start, tirx.const(1, dtype_of(start)), lanes) if lanes > 1 else start


def load_at(buffer: Any, start: Expr, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [ramp(start, lanes)])


def store(place: Expr, value: Expr) -> Any:
    """Write where a load reads."""
    return tirx.BufferStore(place.source, value, list(place.indices))


def vector_load(first: Expr, lanes: int) -> Expr:
    """The elements from a scalar load's on."""
    return load_at(first.source, first.indices[0], lanes)


def shuffle(vectors: Sequence[Expr], indices: Sequence[int]) -> Expr:
    repeats = ceil_div(len(indices), sum(map(lanes_of, vectors)))  # TVM wants no more lanes out than in
    return tirx.Shuffle(list(vectors) * repeats, [tirx.const(index, "int32") for index in indices])


def in_steps(value: Expr, *steps: Callable[[Expr], Expr]) -> Expr:
    """Name each step's result. A kernel takes a named step for several vectors at once, which hides its latency."""
    return named(value, lambda name: in_steps(steps[0](name), *steps[1:])) if steps else value


def by_register(value: Expr, lanes: int, instruction: Callable[[Expr], Expr]) -> Expr:
    """Apply an instruction that takes exactly `lanes` lanes to a vector of any length."""
    count = lanes_of(value)
    if count == lanes:
        return instruction(value)

    def pieces(whole: Expr) -> Expr:
        starts = range(0, count, lanes)
        parts = [instruction(shuffle([whole], [min(start + i, count - 1) for i in range(lanes)])) for start in starts]
        return shuffle(parts, range(count))

    return named(value, pieces)


def prefetch(load: Expr, cache: int) -> Expr:
    """A statement that starts to fetch a load's line into the first or the second cache. It never faults."""
    read, locality, data = (tirx.const(value, "int32") for value in (0, 4 - cache, 1))
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(load), read, locality, data))


def in_order(total: Expr) -> Expr:
    """Keep LLVM from regrouping a chain of int32 additions, which takes more registers. It costs no instruction."""
    floats = f"float32x{lanes_of(total)}"
    return tirx.reinterpret(dtype_of(total), intrinsic("arithmetic.fence", floats, tirx.reinterpret(floats, total)))
