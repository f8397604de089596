"""Work across the lanes of vectors, as shuffles that suit any width: transposing, and folding lanes together."""

from collections.abc import Callable, Sequence

from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import intrinsic, lanes_of, load_at, sequence, shuffle, store
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr

Pairing = Callable[[Expr, Expr], Expr]

_QUAD = 4  # lanes in 16 bytes, within which every machine shuffles cheaply


def larger(a: Expr, b: Expr) -> Expr:
    """One instruction, which gives `b` if either is NaN."""
    return tirx.Select(a > b, a, b)


def across_lanes(vector: Expr, combine: Pairing) -> Expr:
    """All of its lanes combined, in each lane."""
    lanes = lanes_of(vector)

    def from_distance(value: Expr, distance: int) -> Expr:
        def step(x: Expr) -> Expr:
            other = shuffle([x], [lane ^ distance for lane in range(lanes)])
            return from_distance(combine(x, other), distance // 2)

        return named(value, step) if distance else value

    return from_distance(vector, lanes // 2)


def _exchanged(a: Expr, b: Expr, distance: int) -> tuple[Expr, Expr]:
    """The even runs of `distance` lanes of both, and the odd ones. Short runs stay within their quad."""
    lanes = lanes_of(a)
    span = min(_QUAD, lanes) if distance < _QUAD else lanes
    run = 1 if distance < _QUAD else _QUAD

    def picks(odd: int) -> list[int]:
        starts = ((whole + source, odd * run) for whole in range(0, lanes, span) for source in (0, lanes))
        return [at + part + i for at, first in starts for part in range(first, span, 2 * run) for i in range(run)]

    return shuffle([a, b], picks(0)), shuffle([a, b], picks(1))


def _fenced(value: Expr) -> Expr:
    """LLVM would merge the rounds into far more shuffles."""
    return intrinsic("arithmetic.fence", dtype_of(value), value) if DType.of(value) == DType.float32 else value


def _in_rounds(vectors: Sequence[Expr], merged: Callable[[list[Expr], int], list[Expr]]) -> tuple[Stmt, list[Expr]]:
    """Each round's vectors lie in an array, which LLVM keeps in registers."""
    lanes, statements = len(vectors), []

    def kept(values: Sequence[Expr]) -> list[Expr]:
        array = tirx.decl_buffer((len(values) * lanes,), DType.of(values[0]), "round", scope="local")
        places = [load_at(array, i * lanes, lanes) for i in range(len(values))]
        statements.extend([tirx.AllocBuffer(array), *map(store, places, values)])
        return places

    results = kept(vectors)
    for power in range(lanes.bit_length() - 1):
        results = kept([*map(_fenced, merged(results, 1 << power))])
    return sequence(statements), results


def transpose(vectors: Sequence[Expr], targets: Sequence[Expr]) -> Stmt:
    """Write a square of vectors, with rows and columns exchanged, where the targets load."""

    def merged(rows: list[Expr], distance: int) -> list[Expr]:
        results = list(rows)
        for i in (i for i in range(len(rows)) if not i & distance):
            results[i], results[i + distance] = _exchanged(rows[i], rows[i + distance], distance)
        return results

    rounds, columns = _in_rounds(vectors, merged)
    return sequence([rounds, *map(store, targets, columns)])


def sum_each(vectors: Sequence[Expr], target: Expr) -> Stmt:
    """Write the sum of each vector of a square to its own lane of the target."""

    def merged(rows: list[Expr], distance: int) -> list[Expr]:
        return [tirx.Add(*_exchanged(a, b, distance)) for a, b in zip(rows[::2], rows[1::2], strict=True)]

    rounds, (sums,) = _in_rounds(vectors, merged)
    return sequence([rounds, store(target, sums)])
