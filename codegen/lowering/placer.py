"""A job is one workload over places. The placer hands out places, and collects the jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.lowering.fusion import Fused
from opkiln.codegen.lowering.places import Place, destinations
from opkiln.codegen.lowering.winograd import ToTiles
from opkiln.codegen.ops.base import ScalarSetup
from opkiln.codegen.ops.movement import Broadcast
from opkiln.schedules import problems
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.problems import Access, Workload
from opkiln.schedules.sizes import Shape, Size


@dataclass(frozen=True)
class RowReach:
    """Output row r of an image reads `extent` rows of the first operand, from r * stride - above on."""

    stride: int = 1
    extent: int = 1
    above: int = 0
    axis: int = 1  # of the operand's rows; a signal's are its pixels
    stays_inside: bool = False  # at an edge it may read `extent` rows all the same, and multiply some by zero

    def rows(self, begin: int, end: int, height: int) -> tuple[int, int]:
        """The rows of an input of that height that a range of output rows reads."""
        first, past = begin * self.stride - self.above, (end - 1) * self.stride - self.above + self.extent
        if self.stays_inside:
            first, past = min(first, height - self.extent), max(past, self.extent)
        return min(max(first, 0), height), min(max(past, 0), height)


@dataclass(frozen=True)
class BodyStart:
    """The jobs up to its `BodyEnd` are repeated as `program.Repeat` says. Its first place holds the flag."""

    counter: str = ""
    count: Size = 1
    runs_while: bool | None = None


@dataclass(frozen=True)
class BodyEnd:
    pass


@dataclass(frozen=True)
class Job:
    layers: tuple[str, ...]
    work: Workload | ScalarSetup | BodyStart | BodyEnd
    places: tuple[Place, ...]  # in argument order, so the output is last
    weights: Place | None = None  # over (groups, *depth, columns); to be packed, and passed second
    reach: RowReach | None = None
    other_reaches: tuple[RowReach | None, ...] = ()  # into the places after the first, where they are known

    @property
    def reaches(self) -> list[tuple[Place, RowReach | None]]:
        others = self.other_reaches or (*[None] * (len(self.places) - 2), RowReach())
        return list(zip(self.places, (self.reach, *others)[-len(self.places) :], strict=True))

    @property
    def rows(self) -> tuple[int, int]:
        """How many images it works through, and the rows of each."""
        problem = self.work.problem if isinstance(self.work, Workload) else None
        by_tiles = isinstance(problem, problems.Transform) and not problem.forward
        images, rows, *_ = (*self.places[0 if by_tiles else -1].shape, 1, 1)
        return images, rows


def broadcast(place: Place, shape: Shape) -> Place:
    seen = place.seen_through(Broadcast(shape), shape)
    assert seen is not None
    return seen


def has_unit_stride(place: Place) -> bool:
    return place.strides[-1] == 1 or place.shape[-1] == 1


@dataclass(frozen=True)
class PlacedEpilogue:
    """A group's elementwise part, with its side operands and last its output, each over the output's shape."""

    layers: tuple[str, ...]
    formula: Fused
    places: tuple[Place, ...]

    @property
    def shape(self) -> Shape:
        return self.places[-1].shape

    @property
    def strides(self) -> list[Shape]:
        return [place.strides for place in self.places]

    def job(self, shape: Shape, strides: Sequence[Shape], problem: problems.Problem, *operands: Place) -> Job:
        *sides, output = (Access(place.dtype, steps) for place, steps in zip(self.places, strides, strict=True))
        workload = Workload(shape, problem, problems.Epilogue(self.formula, tuple(sides), output))
        return Job(self.layers, workload, (*operands, *self.places))


def elementwise(epilogue: PlacedEpilogue) -> Job:
    shape, strides = coalesced(epilogue.shape, *epilogue.strides)
    return epilogue.job(shape, strides, problems.Elementwise())


class Placer:
    def __init__(self, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> None:
        self.jobs: list[Job] = []
        self.wanted = destinations(graph, outputs)
        # Centered values have 9 bits and small tiles add 2, but large tiles take up all 16.
        self.large = {node.output for node in graph.nodes if isinstance(node.op, ToTiles) and node.op.size > 2}
        self.places = dict(zip(graph.inputs, inputs, strict=True))

    def place(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            fresh = Place.dense(tensor, "workspace" if tensor.data is None else "constant")
            self.places[tensor] = self.wanted.get(tensor, fresh)
        return self.places[tensor]

    def copy(self, layers: tuple[str, ...], source: Place, target: Place) -> None:
        if all(target.shape):
            self.jobs.append(elementwise(PlacedEpilogue(layers, Fused(), (broadcast(source, target.shape), target))))

    def dense_copy(self, node: Node, source: Place) -> Place:
        target = Place.dense(Tensor(f"{source.buffer.name}/copy", source.shape, source.dtype))
        self.copy((node.name,), source, target)
        return target
