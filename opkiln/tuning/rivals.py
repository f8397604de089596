"""Functions in which a call has its candidates as rivals, so that one linked program can run any plan."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.codegen.program import Bands, Call, Function, OpenBands, OpenStage, Pointer, Repeat, SetupCall, Stage

Piece = Call | Stage  # what can have rivals
Changes = Mapping[int, Piece]  # by the number of the piece that each replaces


class Merger:
    """Of versions of the same functions. They must differ in pieces alone, and not in their memory or their bands."""

    def __init__(self, defaults: Sequence[Function]) -> None:
        self._defaults, self._constants, self._numbers = defaults, list[np.ndarray](), dict[bytes, int]()
        self._steps = [*map(self._renumbered, defaults)]
        self._frames, self.pieces = self._taken_apart(defaults, self._steps)
        self._rivals: dict[int, list[Piece]] = {}

    def changes(self, version: Sequence[Function]) -> Changes | None:
        """None if more than pieces have changed."""
        frames, pieces = self._taken_apart(version, [*map(self._renumbered, version)])
        if frames != self._frames:
            return None
        return {number: piece for number, piece in enumerate(pieces) if piece != self.pieces[number]}

    def add(self, changes: Changes, selector: int, option: int) -> bool:
        """Unless another selector already decides one of these pieces."""
        if any(call_of(self._rivals[number][0]).selector != selector for number in changes.keys() & self._rivals):
            return False
        for number, piece in changes.items():
            self._rivals.setdefault(number, []).append(_with_call(piece, selector=selector, option=option))
        return True

    def functions(self) -> list[Function]:
        rivals = (self._rivals.get(number, []) for number in range(len(self.pieces)))

        def with_rivals(piece: Piece) -> Piece:
            if not (own := next(rivals)):
                return piece
            piece = _with_call(piece, rivals=tuple(map(call_of, own)), selector=call_of(own[0]).selector)
            return replace(piece, rivals=tuple(own)) if isinstance(piece, Stage) else piece  # type: ignore[arg-type]

        pairs = zip(self._defaults, self._steps, strict=True)
        return [self._with_constants(function, _with_pieces(steps, with_rivals)) for function, steps in pairs]

    def _renumbered(self, function: Function) -> tuple[Any, ...]:
        """Its steps, in which equal constants have one number in all versions."""
        numbers = []
        for array in function.constants:
            digest = hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()
            numbers.append(self._numbers.setdefault(digest, len(self._constants)))
            self._constants += [array] if numbers[-1] == len(self._constants) else []
        return _with_constant_numbers(tuple(function.steps), numbers.__getitem__)

    def _with_constants(self, function: Function, steps: tuple[Any, ...]) -> Function:
        used: dict[int, int] = {}
        steps = _with_constant_numbers(steps, lambda number: used.setdefault(number, len(used)))
        return replace(function, steps=[*steps], constants=[self._constants[number] for number in used])

    @staticmethod
    def _taken_apart(functions: Sequence[Function], steps: Sequence[tuple[Any, ...]]) -> tuple[object, list[Piece]]:
        """All that rivals must share, and the pieces."""
        pieces: list[Piece] = []

        def frame(piece: Piece) -> object:
            pieces.append(piece)
            return (piece.shifts, piece.carries) if isinstance(piece, Stage) else piece.beside_previous

        memory = [(function.workspace_bytes, function.scratch_bytes, function.definitions) for function in functions]
        return (memory, [_with_pieces(each, frame) for each in steps]), pieces


def call_of(piece: Piece) -> Call:
    return piece.call if isinstance(piece, Stage) else piece


def _with_call(piece: Piece, **changes: Any) -> Piece:
    call = replace(call_of(piece), **changes)
    return replace(piece, call=call) if isinstance(piece, Stage) else call


def _with_pieces(steps: Sequence[Any], change: Callable[[Piece], Any]) -> tuple[Any, ...]:
    """Bands that a call works out depend on all their kernels, and stay as they are."""

    def changed(step: Any) -> Any:
        if isinstance(step, Repeat):
            return replace(step, steps=_with_pieces(step.steps, change))
        if isinstance(step, Bands):
            return Bands(_with_pieces(step.stages, change))
        return change(step) if isinstance(step, Call | Stage) else step

    return tuple(map(changed, steps))


def _with_constant_numbers(value: Any, renumbered: Callable[[int], int]) -> Any:
    if isinstance(value, Pointer) and value.space == "constant":
        return replace(value, index=renumbered(value.index))
    if isinstance(value, Call | SetupCall | Stage | Bands | OpenStage | OpenBands | Repeat):
        return replace(value, **{name: _with_constant_numbers(each, renumbered) for name, each in vars(value).items()})
    return tuple(_with_constant_numbers(each, renumbered) for each in value) if isinstance(value, tuple) else value
