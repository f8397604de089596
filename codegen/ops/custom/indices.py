"""Which reads of a stage are strided views, and how far those reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opkiln.codegen.ops.custom.stages import Stage, Step
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, is_open, least, most


@dataclass(frozen=True)
class Line:
    """An index that is `start` plus each axis times its slope. No slope changes its sign with the sizes."""

    start: Size
    slopes: Shape

    def plus(self, other: "Line", factor: Size) -> "Line":
        slopes = tuple(a + b * factor for a, b in zip(self.slopes, other.slopes, strict=True))
        return Line(self.start + other.start * factor, slopes)

    def ends(self, space: Shape) -> tuple[Size, Size]:
        """Its least and its greatest value."""
        moves = [(most(slope) <= 0, slope * (extent - 1)) for slope, extent in zip(self.slopes, space, strict=True)]
        low, high = (self.start + sum(move for falls, move in moves if falls == end) for end in (True, False))
        return low, high


def _line(step: Step, given: Sequence[Line], space: Shape) -> Line | None:
    zero = Line(0, (0,) * len(space))
    match step.kind, given:
        case "size", _:
            return Line(step.value, zero.slopes)
        case "axis", _:
            return Line(0, tuple(int(axis == step.value and extent != 1) for axis, extent in enumerate(space)))
        case "Cast", [line]:
            return line
        case "Add" | "Sub", [a, b]:
            return a.plus(b, 1 if step.kind == "Add" else -1)
        case "Mul", [a, b] if not (any(a.slopes) and any(b.slopes)):
            return zero.plus(a, b.start) if any(a.slopes) else zero.plus(b, a.start)
    return None


def lines_of(stage: Stage) -> list[Line | None]:
    """For each step."""
    lines: list[Line | None] = []
    for step in stage.steps:
        given = [line for i in step.arguments if (line := lines[i])]
        is_index = step.dtype in ("int32", "int64") and len(given) == len(step.arguments)
        line = _line(step, given, stage.space) if is_index else None
        lines.append(line if line and not any(least(slope) < 0 < most(slope) for slope in line.slopes) else None)
    return lines


def unconditional_reads(stage: Stage) -> list[Step]:
    """Those that no condition guards."""
    reached = {len(stage.steps) - 1}
    for number, step in reversed(list(enumerate(stage.steps))):
        if number in reached:
            reached.update(step.arguments[:1] if step.kind in ("Select", "And", "Or") else step.arguments)
    return [stage.steps[number] for number in sorted(reached) if stage.steps[number].kind == "read"]


def read_limits(stage: Stage, names: Sequence[str], shapes: Sequence[Shape]) -> Iterator[Limit]:
    """What keeps strided reads that nothing guards inside their tensors, and gives other reads an element to hold."""
    lines, certain = lines_of(stage), unconditional_reads(stage)
    for step in (step for step in stage.steps if step.kind == "read" and all(stage.space)):
        for axis, (i, extent) in enumerate(zip(step.arguments, shapes[step.value], strict=True)):
            where = f"axis {axis} of {names[step.value]!r}"
            if (line := lines[i]) is None and is_open(extent):
                yield Limit(f"the length of {where}", extent, 1)
            elif line and step in certain:
                low, high = line.ends(stage.space)
                yield Limit(f"the first index that {stage.name!r} reads along {where}", low)
                yield Limit(f"the length of {where}, which {stage.name!r} reads up to {high},", *_room(extent, high))


def _room(extent: Size, last: Size) -> tuple[Size, int]:
    return (extent - last, 1) if is_open(last) else (extent, last + 1)
