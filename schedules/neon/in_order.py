"""Orders the inner loops of arm64 kernels for cores that issue instructions in order, such as the Cortex-A53 and A55.

On an A53 each change between loads and arithmetic costs cycles, so loads come in batches that fill the free registers.
An A55 can load beside a multiply-add, so there they take turns. Both wait if a sum is added to again too soon.
The multiply-adds become assembly with fixed registers, which LLVM can neither move nor spill.
Cores that reorder instructions themselves lose nothing by it.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.sym import Analyzer
from tvm.target.codegen import llvm_lookup_intrinsic_id

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import is_call, lanes_of, load_at, nodes_of, sequence, store, with_body
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.neon.assembly import Assembler
from opkiln.schedules.problems import Expr
from opkiln.targets.machines import Cpu

_LATENCY = 10  # instructions, before the Cortex-A53 can add to a float sum again
_LOAD_LATENCY = 5
_LOW_REGISTERS = 16
_FEWEST_SUMS = 6  # fewer wait for each other in any order
_ARRANGEMENTS = {"fmla": ("4s", "s"), "sdot": ("16b", "4b"), "smlal": ("4h", "h"), "smlal2": ("8h", "h")}


class _Unknown(Exception):
    """The loop holds something besides multiply-adds of loaded values."""


class _Value(NamedTuple):
    """What one register is loaded with."""

    array: int  # numbers the pairs of a buffer and the variable part of an index
    start: int
    lanes: int
    is_widened: bool = False
    is_repeated: bool = False  # in both halves


class _Operand(NamedTuple):
    value: _Value
    lane: int | None = None
    is_upper_half: bool = False


@dataclass(frozen=True, eq=False)
class _Step:
    instruction: str
    sums: _Value
    a: _Operand
    b: _Operand  # may be one lane

    @property
    def values(self) -> tuple[_Value, _Value]:
        return self.a.value, self.b.value


class _Load(NamedTuple):
    value: _Value


class _Widening(NamedTuple):
    value: _Value
    source: _Value  # its bytes, or sixteen of which it is one half


def _is_intrinsic(node: Expr, name: str) -> bool:
    return is_call(node, "call_llvm_pure_intrin") and int(node.args[0]) == llvm_lookup_intrinsic_id(f"llvm.{name}")


def _as_bits(node: Expr) -> Expr:
    return node.args[0] if is_call(node, "reinterpret") else node


def _uncast(node: Expr) -> Expr:
    """Without the casts that `smlal` does by itself, and those by which sums wrap."""
    is_implied = isinstance(node, tirx.Cast) and dtype_of(node) in ("int32x4", "int64x4")
    return _uncast(node.value) if is_implied and dtype_of(node.value) in ("int16x4", "int32x4", "int64x4") else node


class _Reader:
    """Reads the statements of an unrolled loop as steps."""

    def __init__(self) -> None:
        self.prefetches: list[Stmt] = []
        self._analyzer, self._arrays = Analyzer(), list[tuple[Expr, Expr]]()

    def load(self, value: _Value) -> Expr:
        buffer, base = self._arrays[value.array]
        loaded = load_at(buffer, base + value.start, value.lanes)
        return tirx.Broadcast(tirx.reinterpret("int64", loaded), 2) if value.is_repeated else loaded

    def steps(self, body: Stmt) -> Iterator[_Step]:
        if isinstance(body, tirx.SeqStmt):
            yield from (step for each in body.seq for step in self.steps(each))
        elif isinstance(body, tirx.IfThenElse) and body.else_case is None:
            if not isinstance(holds := self._analyzer.simplify(body.condition), tirx.IntImm):
                raise _Unknown
            yield from self.steps(body.then_case) if holds.value else ()
        elif isinstance(body, tirx.Evaluate):
            self.prefetches.append(body)
        elif isinstance(body, tirx.BufferStore):
            step = self._step(body.value)
            reads_sums = any(self._arrays[value.array][0].same_as(body.buffer) for value in step.values)
            if reads_sums or step.sums != self._value(tirx.BufferLoad(body.buffer, body.indices)):
                raise _Unknown
            yield step
        else:
            raise _Unknown

    def _step(self, total: Expr) -> _Step:
        if dtype_of(total) == "float32x4" and _is_intrinsic(total, "fmuladd"):
            name, (_, a, b, sums) = "fmla", total.args
        elif _is_intrinsic(total, "aarch64.neon.sdot"):
            name, (_, sums, a, b) = "sdot", total.args
        elif dtype_of(total) == "int32x4" and isinstance(addition := _uncast(total), tirx.Add):
            name, sums, term = "smlal", _uncast(addition.a), _uncast(addition.b)
            factors = [_uncast(term.a), _uncast(term.b)] if isinstance(term, tirx.Mul) else []
            if _is_intrinsic(term, "aarch64.neon.smull"):
                _, a, b = term.args
            elif [*map(dtype_of, factors)] == ["int16x4"] * 2:
                a, b = factors
            else:
                raise _Unknown
        else:
            raise _Unknown
        first, second = sorted(map(self._operand, (a, b)), key=lambda operand: operand.lane is not None)
        if first.lane is not None:
            raise _Unknown
        return _Step(name, self._value(sums), first, second)

    def _operand(self, node: Expr) -> _Operand:
        node = _as_bits(node)
        if isinstance(node, tirx.Broadcast) and dtype_of(node) == "int64x2":
            return _Operand(self._value(_as_bits(node.value))._replace(is_repeated=True))
        if isinstance(node, tirx.Broadcast | tirx.Shuffle) and lanes_of(node) != 4:
            raise _Unknown
        if isinstance(node, tirx.Broadcast):
            return _Operand(self._value(node.value), 0)
        if not isinstance(node, tirx.Shuffle):
            return _Operand(self._value(node))
        value, picks = self._value(_as_bits(node.vectors[0])), [int(i) for i in node.indices]
        if len(set(picks)) == 1 and all(each.same_as(node.vectors[0]) for each in node.vectors):
            return _Operand(value, picks[0])
        if len(node.vectors) > 1 or picks not in ([0, 1, 2, 3], [4, 5, 6, 7]):
            raise _Unknown
        return _Operand(value, None, picks[0] > 0)

    def _value(self, node: Expr) -> _Value:
        node = node.args[1] if is_call(node, "call_pure_extern") and node.args[0].value.startswith("keep") else node
        if isinstance(node, tirx.Cast) and (dtype_of(node.value), dtype_of(node)) == ("int8x8", "int16x8"):
            return self._value(node.value)._replace(is_widened=True)
        if not isinstance(node, tvm.ir.TensorLoad):
            raise _Unknown
        if isinstance(index := node.indices[0], tirx.Ramp) and self._analyzer.can_prove_equal(index.stride, 1):
            index = index.base
        if lanes_of(index) > 1 or lanes_of(node) * DType.of(node).bytes > 16:
            raise _Unknown
        base, start = self._analyzer.simplify(index), 0
        if isinstance(base, tirx.IntImm):
            base, start = tirx.const(0, dtype_of(base)), base.value
        elif isinstance(base, tirx.Add | tirx.Sub) and isinstance(base.b, tirx.IntImm):
            base, start = base.a, base.b.value * (1 if isinstance(base, tirx.Add) else -1)
        return _Value(self._number(node.source, base), start, lanes_of(node))

    def _number(self, buffer: Expr, base: Expr) -> int:
        for number, (other, other_base) in enumerate(self._arrays):
            if other.same_as(buffer) and tvm_ffi.structural_equal(base, other_base):
                return number
        self._arrays.append((buffer, base))
        return len(self._arrays) - 1


def _without_spare_lanes(steps: Sequence[_Step]) -> list[_Step]:
    """A float's neighbour may lie past the end of its tensor. LLVM drops its load, but not for assembly."""
    used = {step.b.value for step in steps if step.b.lane != 0 or step.instruction != "fmla"}
    return [s if s.b.value in used else replace(s, b=_Operand(s.b.value._replace(lanes=1), 0)) for s in steps]


def _in_pairs(steps: Sequence[_Step]) -> Sequence[_Step]:
    """If each `smlal` of two half registers has a neighbour, they load whole registers together."""

    def key(step: _Step, shift: int) -> Hashable:
        return tuple(value._replace(start=value.start + shift) for value in (step.sums, *step.values))

    def whole(step: _Step, is_upper: bool) -> _Step:
        a, b = (_Operand(x._replace(start=x.start - 4 * is_upper, lanes=8), None, is_upper) for x in step.values)
        return replace(step, a=a, b=b)

    if any(step.instruction != "smlal" or step.b.lane is not None for step in steps):
        return steps
    uppers = {key(step, -4): step for step in steps if step.sums.start % 8}
    lowers = [step for step in steps if not step.sums.start % 8]
    if Counter(key(step, 0) for step in lowers) != Counter(uppers.keys()) or 2 * len(lowers) != len(steps):
        return steps
    return [each for step in lowers for each in (whole(step, False), whole(uppers[key(step, 0)], True))]


class _Issue:
    """Puts loads and steps in the order of issue. Each sum keeps the order of its terms."""

    def __init__(self, steps: Sequence[_Step], registers: int) -> None:
        """The sums take the last registers, since `smlal` reads lanes only from the first sixteen."""
        self.order: list[_Load | _Widening | _Step] = []
        sums = dict.fromkeys(step.sums for step in steps)
        self.registers = dict(zip(sums, reversed(range(registers)), strict=False))
        reads_low = any(step.instruction == "smlal" and step.b.lane is not None for step in steps)
        self._free = list(range(min(registers - len(sums), _LOW_REGISTERS if reads_low else registers)))
        self._terms = {each: deque(step for step in steps if step.sums == each) for each in sums}  # yet to be added
        self._places = {step: place for place, step in enumerate(steps)}
        self._uses = Counter(value for step in steps for value in step.values)
        self._to_load, self._to_widen = list(self._uses), list[_Widening]()
        self._written: dict[_Value, int] = {}  # the place in the order of what last wrote each

    def _add(self, instruction: _Load | _Widening | _Step, written: _Value) -> None:
        self._written[written] = len(self.order)
        self.order.append(instruction)

    def _wait(self, value: _Value, latency: int) -> int:
        return max(self._written.get(value, -latency) + latency - len(self.order), 0)

    def _load(self) -> bool:
        if not (self._free and self._to_load):
            return False
        first = self._to_load[0]
        is_pair = first.is_widened and self._to_load[1:2] == [first._replace(start=first.start + first.lanes)]
        values = self._to_load[: 1 + is_pair]
        if len(values) > len(self._free):
            return False
        del self._to_load[: len(values)]
        self.registers |= {value: self._free.pop(0) for value in values}
        loaded = first._replace(lanes=first.lanes * len(values), is_widened=False)
        self.registers[loaded] = self.registers[values[-1]]
        self._add(_Load(loaded), loaded)
        self._to_widen += [_Widening(value, loaded) for value in values if value.is_widened]
        return True

    def _widen(self, patience: int = _LATENCY) -> bool:
        if not self._to_widen or self._wait(self._to_widen[0].source, _LOAD_LATENCY) > patience:
            return False
        self._add(widening := self._to_widen.pop(0), widening.value)
        return True

    def _step(self, patience: int = _LATENCY, longest_first: bool = False) -> bool:
        """Of those that wait least, the first, or one of the sum with the most terms left."""

        def rank(step: _Step) -> tuple[int, int, int]:
            wait = max(self._wait(step.sums, _LATENCY), *(self._wait(x, _LOAD_LATENCY) for x in step.values))
            return wait, -len(self._terms[step.sums]) * longest_first, self._places[step]

        firsts = (terms[0] for terms in self._terms.values() if terms)
        ready = [step for step in firsts if step.a.value in self._written and step.b.value in self._written]
        if not ready or rank(step := min(ready, key=rank))[0] > patience:
            return False
        self._terms[step.sums].popleft()
        self._add(step, step.sums)
        self._uses.subtract(step.values)
        self._free += [self.registers[value] for value in dict.fromkeys(step.values) if not self._uses[value]]
        return True

    def in_batches(self) -> None:
        """As many loads as there are free registers, then all that can be done with them."""
        while any(self._terms.values()):
            start = len(self.order)
            for kind in (self._load, self._widen, partial(self._step, longest_first=True)):
                while kind():
                    pass
            if len(self.order) == start:
                raise _Unknown  # too few registers

    def in_turns(self) -> None:
        """A load beside each step, as soon as a register is free."""
        while any(self._terms.values()):
            if not (any([self._load() or self._widen(0), self._step(0)]) or self._widen() or self._step()):
                raise _Unknown


def _text(instruction: _Widening | _Step) -> str:
    if isinstance(instruction, _Widening):
        is_upper = instruction.value.start > instruction.source.start
        return "sshll2 $0.8h, $1.16b, #0" if is_upper else "sshll $0.8h, $1.8b, #0"
    name, lane = instruction.instruction, instruction.b.lane
    name += "2" * instruction.a.is_upper_half
    shape, element = _ARRANGEMENTS[name]
    return f"{name} $0.4s, $2.{shape}, $3.{shape if lane is None else f'{element}[{lane}]'}"


def _ordered(body: Stmt, machine: Cpu, assembler: Assembler) -> Stmt:
    reader = _Reader()
    steps = _in_pairs(_without_spare_lanes(list(reader.steps(body))))
    if len({step.sums for step in steps}) < _FEWEST_SUMS:
        raise _Unknown
    issue = _Issue(steps, machine.vector_registers)
    widens = any(value.is_widened for step in steps for value in step.values)  # which is quicker in batches on both
    (issue.in_turns if machine.loads_beside_vectors and not widens else issue.in_batches)()
    statements, names = list(reader.prefetches), dict[_Value, Expr]()

    def bind(value: _Value, expression: Expr) -> None:
        names[value] = tirx.Var("operand", dtype_of(expression))
        statements.append(tirx.Bind(names[value], expression))

    for each in issue.order:
        if isinstance(each, _Load):
            bind(each.value, reader.load(each.value))
        elif isinstance(each, _Widening):
            target, source = (issue.registers[value] for value in each)
            bind(each.value, assembler.call(_text(each), "int16x8", target, [(names[each.source], source)]))
        else:
            sums, target = reader.load(each.sums), issue.registers[each.sums]
            operands = [(sums, target), *((names[value], issue.registers[value]) for value in each.values)]
            statements.append(store(sums, assembler.call(_text(each), dtype_of(sums), target, operands)))
    return sequence(statements)


def order_inner_loops(body: Stmt, machine: Cpu) -> Stmt:
    """Those that hold only multiply-adds, in code whose tiles are unrolled."""
    assembler = Assembler()

    def order(loop: Stmt) -> Stmt:
        try:
            ordered = loop.body if nodes_of(loop.body, tirx.For) else _ordered(loop.body, machine, assembler)
        except _Unknown:
            return loop
        return with_body(loop, ordered)

    return assembler.with_definitions(tvm_ffi.structural_map(body, (tirx.For, order)))
