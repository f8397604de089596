"""Puts a tile's constant distances into the offsets of its loads and stores, which saves an addition for each.

An offset is added without wrapping, so LLVM uses one only where it knows that the address before it is a real one. Its
loop optimiser forgets that. Here the accesses that lie constant distances apart count from the lowest among them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.sym import Analyzer

from opkiln.schedules.intrinsics import (
    constant_of,
    is_call,
    lanes_of,
    load_at,
    nodes_of,
    ramp,
    sequence,
    substituted,
    with_body,
)
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr
from opkiln.schedules.wasm.barriers import anchor

Load = tvm.ir.TensorLoad


def with_offsets(body: Stmt) -> Stmt:
    """For unrolled code. TVM tells LLVM that no two anchors alias, so memory that is written and read gets none."""
    memory = {node.buffer: node.data for node in nodes_of(body, tirx.DeclBuffer) if node.buffer.scope() != "local"}
    read = {memory.get(node.source) for node in nodes_of(body, Load)}
    both = read & {memory.get(node.buffer) for node in nodes_of(body, tirx.BufferStore)}
    return _Anchoring({buffer for buffer, pointer in memory.items() if pointer not in both}).stretch(body)


class _Anchoring:
    def __init__(self, buffers: set[Any]) -> None:
        self._buffers, self._simplified = buffers, Analyzer().simplify

    def stretch(self, body: Stmt) -> Stmt:
        """Statements that all run if one does. A loop or a branch among them holds a stretch of its own."""
        statements = [*self._flattened(body)]
        places = {each: self._place(each) for statement in statements for each in self._accesses(statement)}
        distances = defaultdict(set)
        for place in filter(None, places.values()):
            distances[place[0]].add(place[2])
        anchors, result = {}, []

        def target(access: Any) -> tuple[Any, list[Expr]]:
            buffer = _buffer_of(access)
            if not (place := places.get(access)) or len(distances[place[0]]) < 2:
                return buffer, list(access.indices)
            group, start, distance = place
            lowest = min(distances[group])
            if group not in anchors:
                anchors[group] = tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name)
                address = tirx.address_of(load_at(buffer, start + lowest))
                result.append(tirx.DeclBuffer(anchors[group], data=anchor(address)))
            return anchors[group], [ramp(distance - lowest, lanes_of(access.indices[0]))]

        for statement in statements:
            if isinstance(statement, tirx.BufferStore):
                value = tvm_ffi.structural_map(statement.value, (Load, lambda node: tirx.BufferLoad(*target(node))))
                buffer, indices = target(statement)
                result.append(tirx.BufferStore(buffer, value, indices))
            else:
                result.append(self._nested(statement))
        return sequence(result)

    def _flattened(self, statement: Stmt) -> Iterator[Stmt]:
        if isinstance(statement, tirx.SeqStmt):
            for each in statement.seq:
                yield from self._flattened(each)
        elif isinstance(statement, tirx.IfThenElse) and isinstance(
            known := self._simplified(statement.condition), tirx.IntImm
        ):
            if (chosen := statement.then_case if known.value else statement.else_case) is not None:
                yield from self._flattened(chosen)
        elif isinstance(statement, tirx.For) and constant_of(statement.extent) == 1:
            # LLVM would move all loads out of it, ahead of their uses, before it saw that it runs once.
            yield from self._flattened(substituted(statement.body, {statement.loop_var: statement.min}))
        else:
            yield statement

    def _nested(self, node: Stmt) -> Stmt:
        if isinstance(node, tirx.For):
            return with_body(node, self.stretch(node.body))
        if isinstance(node, tirx.IfThenElse):
            otherwise = None if node.else_case is None else self.stretch(node.else_case)
            return tirx.IfThenElse(node.condition, self.stretch(node.then_case), otherwise)
        return node

    def _accesses(self, statement: Stmt) -> Sequence[Any]:
        """Those that happen whenever the statement runs."""
        if not isinstance(statement, tirx.BufferStore):
            return []
        inner = nodes_of(statement.value, Load, tvm.ir.Call)
        if any(is_call(node, "if_then_else") for node in inner):
            return [statement]
        return [statement, *(node for node in inner if isinstance(node, Load))]

    def _place(self, access: Any) -> tuple[Any, Expr, int] | None:
        """What the accesses of a group share, the index that they count from, and this one's distance from it."""
        buffer, (index,) = _buffer_of(access), access.indices
        if isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1:
            index = index.base
        if buffer not in self._buffers or lanes_of(index) > 1 or nodes_of(index, Load):
            return None
        start, distance = self._simplified(index), 0
        while isinstance(start, tirx.Add | tirx.Sub) and isinstance(start.b, tirx.IntImm):
            start, distance = start.a, distance + (start.b.value if isinstance(start, tirx.Add) else -start.b.value)
        if isinstance(start, tirx.IntImm):
            return None
        return (buffer, _Structure(start)), start, distance


def _buffer_of(access: Any) -> Any:
    return access.source if isinstance(access, Load) else access.buffer


class _Structure:
    """An expression that equals any other with the same operations on the same variables."""

    def __init__(self, expression: Expr) -> None:
        self._expression, self._hash = expression, tvm_ffi.structural_hash(expression)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and tvm_ffi.structural_equal(self._expression, other._expression)
