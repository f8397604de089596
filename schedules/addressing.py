"""Index arithmetic that all families share."""

from collections.abc import Sequence

from opkiln.schedules.deferred import tirx
from opkiln.schedules.problems import Expr, Workload
from opkiln.schedules.sizes import Shape, open_sizes, with_sizes


def with_variables(workload: Workload) -> tuple[Workload, list[Expr]]:
    """With a TVM variable in place of each open size, and those variables in the order of the kernel's arguments."""
    variables = {size: tirx.Var(f"size{i}", "int32") for i, size in enumerate(open_sizes(workload))}
    return with_sizes(workload, variables.get), list(variables.values())


def offset(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), 0)


def coalesced(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """The same elements in the fewest axes, at least one, with each operand's strides over them."""
    axes: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(shape):
        steps = [each[axis] for each in strides]
        if extent != 1 and axes and axes[-1][1] == [extent * step for step in steps]:
            axes[-1] = (axes[-1][0] * extent, steps)
        elif extent != 1:
            axes.append((extent, steps))
    axes = axes or [(1, [1] * len(strides))]
    return tuple(extent for extent, _ in axes), [tuple(steps[i] for _, steps in axes) for i in range(len(strides))]


def unravel(position: Expr, shape: Sequence[int]) -> list[Expr]:
    """The index of the element at a position that is not negative, counted in row-major order."""
    index = []
    for extent in shape[:0:-1]:
        index.append(tirx.truncmod(position, extent))
        position = tirx.truncdiv(position, extent)
    return [position, *index[::-1]] if shape else []


def flat_offset(position: Expr, shape: Sequence[int], strides: Sequence[int]) -> Expr:
    """Where the element at a row-major position lies. Evenly spaced axes cost no division."""
    fewest, (steps,) = coalesced(shape, strides)
    return offset(unravel(position, fewest), steps)
