"""Loops and instructions that are built directly, for what no schedule expresses: pipelines and matrix instructions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from opkiln.schedules.combining import combine
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, is_call, sequence, store
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Combiner, Expr


def address(element: Expr) -> Expr:
    """For a call among `Statements`."""
    return tirx.call_extern("handle", "&", element)


def narrow_extent(extent: Expr) -> Expr:
    """Loops count in int32, also where indices are wider."""
    return extent if isinstance(extent, int) else extent.astype("int32")


def _is_marked(node: Expr, name: str) -> bool:
    return is_call(node, "call_extern") and node.args[0].value == name


class Statements:
    """What one thread does, in order. Its memory is a grid's pointers and arrays, and it places its own barriers."""

    def __init__(self) -> None:
        self._bodies: list[list[Stmt]] = [[]]

    def call(self, function: str, *arguments: Expr) -> None:
        self._bodies[-1].append(tirx.Evaluate(tirx.call_extern("void", function, *arguments)))

    def set(self, place: Expr, value: Expr) -> None:
        """Write where a load reads."""
        self.call(
            "=",
            place,
            tirx.const(value, place.ty.dtype) if isinstance(value, int | float) else value.astype(place.ty.dtype),
        )

    def copy(self, lanes: int, to: Expr, source: Expr, inside: Expr = None) -> None:
        """Neighbouring elements from these on, in one access. Where `inside` is false, zeros take their place."""
        if lanes == 1:
            zero = tirx.const(0, to.ty.dtype)
            self.set(to, source if inside is None else tirx.if_then_else(inside, source, zero))
        elif inside is None:
            self.call(f"copy<{lanes}>", address(to), address(source))
        else:
            self.call(f"copy_if<{lanes}>", address(to), address(source), inside, 0)

    def copy_ahead(self, lanes: int, to: Expr, source: Expr, inside: Expr) -> None:
        """To shared memory, where it may arrive as late as `await_copies`. Less than a word passes a register."""
        if (size := lanes * DType.of(to).bytes) < 4:
            self.copy(lanes, to, source, inside)
        else:
            self.call(f"copy_async<{size}>", address(to), address(source), inside)

    def barrier(self) -> None:
        self.call("__syncthreads")

    @contextmanager
    def loop(self, name: str, extent: Expr, unrolled: bool = True) -> Iterator[Expr]:
        variable = tirx.Var(name, "int32")
        self._bodies.append([])
        yield variable
        kind, body = tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL, self._closed()
        self._bodies[-1].append(tirx.For(variable, int32(0), int32(narrow_extent(extent)), kind, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = self._closed()
        self._bodies[-1].append(tirx.IfThenElse(tirx.convert(condition), body, None))

    def _closed(self) -> Stmt:
        return sequence(self._bodies.pop())

    def body(self, buffers: Mapping[str, Any]) -> Stmt:
        """With the function's buffers in place of the tensors of the same names."""

        def load(node: Expr) -> Expr:
            if is_call(node, "tensor_load"):
                return tirx.BufferLoad(buffers[node.args[0].name], list(node.args[1:]))
            return tirx.address_of(node.args[1]) if _is_marked(node, "&") else node

        def assignment(node: Stmt) -> Stmt:
            if not _is_marked(node.value, "="):
                return node
            _, place, value = node.value.args
            return store(place, value)

        return tvm_ffi.structural_map(sequence(self._bodies[0]), [(ir.Call, load), (tirx.Evaluate, assignment)])


def across_lanes(code: Statements, place: Expr, combiner: Combiner, lanes: int) -> None:
    """Each of that many neighbouring threads gets the combination of their values."""
    for power in reversed(range(lanes.bit_length() - 1)):
        code.set(place, combine(combiner, place, tirx.call_extern(DType.of(place), "from_lane_xor", place, 1 << power)))
