"""What the families of products share: a block for each tile of results, and tiles for few and for many rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, cast

from tvm import tirx

from opkiln.schedules.addressing import flat_offset, unravel
from opkiln.schedules.cuda.family import GpuFamily, multiples, whole_part
from opkiln.schedules.cuda.grid import MULTIPROCESSORS, VECTOR_BYTES
from opkiln.schedules.cuda.operands import Index, WorkloadGrid, below, vector_lanes
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import Size, ceil_div, is_open, least, most, typical
from opkiln.targets.machines import Gpu

# Rough figures of an H100 multiprocessor. They rank tiles; they are not measurements.
L2_CYCLES = 500
L2_BYTES_PER_CYCLE = 32

RESULT_LANES = 4  # 128 bits of sums
_CANDIDATES = 24
_ROW_RATIO = 4  # a tile serves from this many times fewer rows than it was chosen for, to this many times more


@dataclass(frozen=True)
class ProductSize:
    """What a tile is chosen for. Open sizes have a typical value."""

    groups: int
    rows: int
    columns: int
    packed: bool
    lanes: int  # the most elements in one access

    def blocks(self, knobs: Any) -> int:
        return self.groups * ceil_div(self.rows, knobs.height) * ceil_div(self.columns, knobs.width)

    def load(self, knobs: Any) -> int:
        """Blocks on the busiest multiprocessor."""
        return ceil_div(self.blocks(knobs), MULTIPROCESSORS)


class CostModel(ProductSize, ABC):
    """With what else a family needs to know."""

    @abstractmethod
    def tiles(self) -> Iterable[Any]:
        """The knobs that fit a block."""

    @abstractmethod
    def cycles(self, knobs: Any) -> float: ...


@cache
def _cheapest(model: CostModel) -> list[Any]:
    return sorted(model.tiles(), key=model.cycles)[:_CANDIDATES]


def row_count(workload: Workload) -> Size:
    return math.prod(workload.shape[1:-1])


def _x_runs(workload: Workload) -> list[Size] | None:
    """If x is contiguous along the depth: the length of a run, and the strides between runs."""
    problem = workload.problem_of(Product)
    *others, (length, step) = zip((*workload.shape[:-1], *problem.depth), problem.x.strides, strict=True)
    return [length, *(stride for extent, stride in others if extent != 1)] if step == 1 else None


def x_lanes(workload: Workload, lanes: int) -> int:
    """A vector of x is aligned, and lies within one run."""
    runs = _x_runs(workload)
    return whole_part(min(lanes, vector_lanes(workload.problem_of(Product).x.dtype)), runs) if runs else 1


def result_lanes(workload: Workload, lanes: int) -> int:
    return whole_part(min(lanes, RESULT_LANES), workload.shape[-1:])


class TiledProduct(GpuFamily):
    """Its knobs also give a tile's `height` and `width`. All of them pack the weights alike."""

    solves: ClassVar[type[Product]] = Product
    takes_open_sizes = True
    has_tile_for_one_row = False  # where the rows are open, however many are typical

    @abstractmethod
    def counts(self, workload: Workload, size: ProductSize) -> CostModel: ...

    def _model(self, workload: Workload, rows: int, lanes: int = VECTOR_BYTES) -> CostModel:
        groups, columns = (max(typical(workload.shape[axis]), 1) for axis in (0, -1))
        packed = workload.problem_of(Product).w is None
        return self.counts(workload, ProductSize(groups, max(rows, 1), columns, packed, lanes))

    def _ranked_for(self, workload: Workload, rows: int, lanes: int = VECTOR_BYTES) -> list[Any]:
        return _cheapest(self._model(workload, rows, lanes))

    def cycles(self, workload: Workload) -> float:
        """By the model, with the default knobs. It is infinite if no tile fits."""
        model = self._model(workload, typical(row_count(workload)))
        return min(map(model.cycles, _cheapest(model)), default=math.inf)

    def default_knobs(self, workload: Workload, machine: Gpu) -> Any:
        return self._ranked_for(workload, typical(row_count(workload)))[0]

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[Any]:
        yield from self._ranked_for(workload, typical(row_count(workload)))

    def tasks(self, workload: Workload, machine: Gpu, knobs: Any) -> Tasks:
        tiles = ceil_div(row_count(workload), knobs.height) * ceil_div(workload.shape[-1], knobs.width)
        return Tasks(workload.shape[0] * tiles)

    def choices(self, workload: Workload, knobs: Any) -> list[tuple[Any, list[Limit]]]:
        """The knobs serve the typical number of rows. Far more and far fewer get tiles of their own."""
        rows, ladder = row_count(workload), {}
        usual, reach = typical(rows), _ROW_RATIO**2
        # Each rung is the rows that its tile is chosen for, and the fewest that it serves.
        rungs = [(usual * reach**2 // 2, usual * reach * 2), (usual * reach, usual * _ROW_RATIO)]
        rungs += [(usual, usual // _ROW_RATIO), (usual // reach, 2 * self.has_tile_for_one_row)]
        rungs += [(1, 0)] * self.has_tile_for_one_row
        for count, fewest in rungs if is_open(rows) else [(usual, 0)]:
            chosen_for = min(max(count, least(rows)), most(rows))
            ladder[knobs if chosen_for == usual else self._ranked_for(workload, chosen_for)[0]] = fewest
        whole = _whole_vectors(workload, knobs.lanes)
        wide = [(tile, [Limit("the rows", rows, least=count), *whole]) for tile, count in ladder.items()]
        return [*wide, (self._ranked_for(workload, typical(rows), lanes=1)[0], [])]


def _whole_vectors(workload: Workload, lanes: int) -> list[Limit]:
    problem, epilogue = workload.problem_of(Product), workload.epilogue
    across = [*epilogue.operands, epilogue.output, *filter(None, [problem.w])]
    strides = [stride for access in across for stride in access.strides[:-1]]
    return [
        *multiples(x_lanes(workload, lanes), _x_runs(workload) or []),
        *multiples(result_lanes(workload, lanes), [workload.shape[-1], *strides]),
    ]


class ResultTile:
    """Where a block's tile lies. Its rows and columns count from its corner, and those past the end repeat the last."""

    def __init__(self, grid: WorkloadGrid, height: int, width: int) -> None:
        self.problem = cast(Product, grid.problem)
        groups, *self._row_shape, self.columns = grid.shape
        self.rows, self.depth = math.prod(self._row_shape), math.prod(self.problem.depth)
        self._counts = ceil_div(self.rows, height), ceil_div(self.columns, width)
        self.group, row_tile, column_tile = unravel(grid.block, (groups, *self._counts))
        self.top, self.left, self._height, self._width = row_tile * height, column_tile * width, height, width

    def has_row(self, row: Expr) -> Expr:
        return below(self.top + row, self.rows, self._counts[0] * self._height)

    def has_column(self, column: Expr) -> Expr:
        return below(self.left + column, self.columns, self._counts[1] * self._width)

    def row_start(self, row: Expr) -> Expr:
        """In x."""
        by_group, *by_row = self.problem.x.strides[: 1 + len(self._row_shape)]
        return self.group * by_group + flat_offset(tirx.min(self.top + row, self.rows - 1), self._row_shape, by_row)

    def along_row(self, k: Expr) -> Expr:
        """In x, from a row's start."""
        return flat_offset(k, self.problem.depth, self.problem.x.strides[1 + len(self._row_shape) :])

    def within(self, vector: Expr, lanes: int) -> list[Expr]:
        """The row and column at which one of the tile's vectors starts."""
        return unravel(vector * lanes, (self._height, self._width))

    def place_of(self, vector: Expr, is_real: Expr, lanes: int) -> tuple[Index, Expr]:
        """`place` for a vector's number, as `Grid.spread` deals them out."""
        row, column = self.within(vector, lanes)
        index, inside = self.place(row, column, lanes)
        return index, tirx.all(is_real, inside)

    def place(self, row: Expr, column: Expr, lanes: int) -> tuple[Index, Expr]:
        """The index at which a vector of results starts, and whether it exists."""
        index = unravel(tirx.min(self.top + row, self.rows - 1), self._row_shape)
        inside = tirx.all(self.has_row(row), self.has_column(column))
        return [self.group, *index, tirx.min(self.left + column, self.columns - lanes)], inside
