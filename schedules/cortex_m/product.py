"""Products of bytes with constant weights, in tiles whose sums stay in the general registers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import tvm
import tvm_ffi
from tvm import te, tirx

from opkiln.schedules.addressing import flat_offset, offset
from opkiln.schedules.cortex_m.sums import MOST_SUMS, Axis, DspSums, HeliumSums, TileSums
from opkiln.schedules.cpu.nests import Nest
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, nodes_of, ramp, substituted, with_llvm
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks
from opkiln.schedules.problems import Access, Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, dense_strides
from opkiln.targets.machines import Cpu

_SUMS_MARK = "opkiln_sums"
_MOST_DEPTH_AXES = 4  # each loop's end takes a float register


@dataclass(frozen=True)
class ByteKnobs:
    rows: int
    columns: int
    paired: bool = False  # decided by the weights


class ByteProducts(Family):
    """A panel of columns meets all rows before the next, so its scales and biases are loaded once."""

    solves = Product
    sums: ClassVar[type[TileSums]]

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Product)
        if problem.w or problem.w_dtype != DType.int8 or problem.x.dtype not in self.sums.x_types:
            return "it does not multiply bytes by constant bytes"
        return "its depth has too many axes" if len(problem.depth) > _MOST_DEPTH_AXES else None

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[ByteKnobs]:
        *_, line, columns = workload.shape
        has_pairs = line > 1 and 0 <= _row_stride(workload) <= self.sums.widest_row_stride
        for rows in (2, 1) if has_pairs else (1,):
            yield ByteKnobs(rows, min(MOST_SUMS // rows, columns + columns % 2))

    def default_knobs(self, workload: Workload, machine: Cpu) -> ByteKnobs:
        return next(self.candidate_knobs(workload, machine))

    def knobs_for_weights(self, workload: Workload, knobs: ByteKnobs, weights: Callable[[], np.ndarray]) -> ByteKnobs:
        matrices = weights().reshape(workload.shape[0], -1, workload.shape[-1]).astype(np.int16)
        return replace(knobs, paired=self.sums.can_pair(matrices, workload.problem_of(Product).x.dtype))

    def tasks(self, workload: Workload, machine: Cpu, knobs: ByteKnobs) -> Tasks:
        _, *lines, line, _ = workload.shape
        return Tasks(math.prod(lines), in_row_order=True) if lines else Tasks(line, knobs.rows, in_row_order=True)

    def _tile_sums(self, workload: Workload, knobs: ByteKnobs) -> TileSums:
        problem = workload.problem_of(Product)
        stride = _row_stride(workload)
        return self.sums(problem.x.dtype, problem.depth[-1], knobs.rows, knobs.columns, stride, knobs.paired)

    def pack(self, workload: Workload, machine: Cpu, knobs: ByteKnobs, weights: np.ndarray) -> np.ndarray:
        """To [groups, panels, *steps, a step's weights]. The last panel moves back to end with the columns."""
        sums, (*outer, run, columns) = self._tile_sums(workload, knobs), weights.shape
        padded = np.pad(weights, [(0, 0)] * len(outer) + [(0, -run % sums.depth), (0, max(knobs.columns - columns, 0))])
        steps = padded.reshape(outer[0], -1, sums.depth, padded.shape[-1])
        starts = (min(start, steps.shape[-1] - knobs.columns) for start in range(0, columns, knobs.columns))
        return np.stack([sums.arrange(steps[..., start : start + knobs.columns]) for start in starts], 1)

    def _axes(self, workload: Workload, sums: TileSums) -> list[Axis]:
        problem = workload.problem_of(Product)
        outer = zip(problem.depth[:-1], problem.x.strides[-len(problem.depth) : -1], strict=True)
        return [*(Axis(*each) for each in outer), Axis(ceil_div(sums.run, sums.depth), sums.depth)]

    def schedule(self, workload: Workload, machine: Cpu, knobs: ByteKnobs) -> PrimFunc:
        problem, (groups, *lines, length, columns) = workload.problem_of(Product), workload.shape
        nest, tile_sums = Nest(workload), self._tile_sums(workload, knobs)
        (x, w), axes, width = nest.operands, self._axes(workload, tile_sums), min(knobs.columns, columns)
        extents, panels = [axis.extent for axis in axes], ceil_div(columns, knobs.columns)
        step_size = tile_sums.depth * knobs.columns
        definition = tile_sums.definition(_SUMS_MARK, axes)

        def tile(group: Expr, panel: Expr, column: Expr, line: Expr, row: Expr) -> Stmt:
            steps = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(extents)]
            within = te.reduce_axis((0, tile_sums.depth), "within")

            def row_start(access: Access, i: Expr) -> Expr:
                by_group, *by_line, by_row = access.strides[: 2 + len(lines)]
                return group * by_group + (flat_offset(line, lines, by_line) if lines else 0) + (row + i) * by_row

            def total(i: Expr, j: Expr) -> Expr:
                """But for the order within a step, which is the intrinsic's own."""
                value = x(row_start(problem.x, i) + offset(steps, [axis.stride for axis in axes]) + within)
                step = offset([group * panels + panel, *steps], dense_strides((1, *extents)))
                weight = w(step * step_size + j * tile_sums.depth + within)
                return te.sum(value.astype("int32") * weight.astype("int32"), axis=[*steps, within])

            def tensorize(sch: Schedule) -> None:
                sch.annotate(sch.get_loops(sch.get_sblock("sums"))[0], _SUMS_MARK, definition)

            def locate(access: Access, i: Expr, j: Expr) -> Expr:
                return row_start(access, i) + (column + j) * access.strides[-1]

            sums = te.compute((knobs.rows, knobs.columns), total, "sums")
            return nest.tile(nest.store_rows(knobs.rows, width, machine.vector_bytes, sums, locate), tensorize)

        def rows(group: Expr, panel: Expr) -> Stmt:
            def of_line(column: Expr, line: Expr, begin: Expr, end: Expr) -> Stmt:
                return nest.cover("row", begin, end, knobs.rows, lambda row: tile(group, panel, column, line, row))

            def from_column(column: Expr) -> Stmt:
                if not lines:
                    return of_line(column, 0, nest.begin, nest.end)
                return nest.span("line", nest.begin, nest.end, lambda line: of_line(column, line, 0, length))

            start = panel * width
            return nest.let("column", tirx.min(start, columns - width) if columns % width else start, from_column)

        return nest.function(nest.spans([(0, groups), (0, panels)], rows))

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        return tvm_ffi.structural_map(body, (tirx.For, _as_intrinsic))


class DspProducts(ByteProducts):
    name, sums = "dsp_product", DspSums


class HeliumProducts(ByteProducts):
    name, sums = "helium_product", HeliumSums


def _row_stride(workload: Workload) -> int:
    return workload.problem_of(Product).x.strides[len(workload.shape) - 2]


def _as_intrinsic(loop: Stmt) -> Stmt:
    if _SUMS_MARK not in loop.annotations:
        return loop
    update = substituted(
        nodes_of(loop, tirx.BufferStore)[-1].value, {each.loop_var: int32(0) for each in nodes_of(loop, tirx.For)}
    )
    sums, x, w = nodes_of(update, tvm.ir.TensorLoad)
    count = math.prod(map(int, sums.source.shape))
    call = tirx.call_extern(f"int32x{count}", _SUMS_MARK, tirx.address_of(x), tirx.address_of(w))
    store = tirx.BufferStore(sums.source, call, [ramp(0, count)])
    return with_llvm(str(loop.annotations[_SUMS_MARK]), store)
