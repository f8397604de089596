"""A gather of columns from the weights that a product has packed, as for a table that is tied to an output layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from opkiln.schedules.cpu.encoded_panels import EncodedPanels, Panel
from opkiln.schedules.cpu.encoded_product import EncodedTiles, panels_of
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.product_nest import ProductKnobs
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import Encoding
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape
from opkiln.targets.machines import Cpu


@dataclass(frozen=True)
class PackedColumns(Keyed, key="PackedColumns(panels, width)"):
    """Its operands are each part of the panels, and then int32 columns."""

    panels: EncodedPanels
    width: int

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (*parts, columns), (*place, step), panels = operands, index, self.panels
        column = tirx.min(tirx.max(columns(*place), 0), panels.columns - 1)
        within_panel = tirx.truncmod(column, self.width)
        panel = Panel(column - within_panel, tirx.min(panels.padded_columns - (column - within_panel), self.width))
        row, within = tirx.truncdiv(step, panels.steps_in_row), tirx.truncmod(step, panels.steps_in_row)
        block = tirx.truncdiv(step, panels.encoding.block or panels.depth)
        return panels.weight(parts, panel, block, row, within, within_panel)


def packed_columns(product: Kernel) -> PackedColumns | None:
    """For a product of one matrix, unless it packs that in a way of its own."""
    family, machine = product.family(), product.machine
    if not (isinstance(machine, Cpu) and isinstance(family, ProductTiles)):
        return None
    layout = family.layout(product.workload, machine)
    width, dot = layout.stored_width(product.knobs_of(ProductKnobs).vectors), layout.dot
    if isinstance(family, EncodedTiles):
        return PackedColumns(panels_of(layout, machine), width)
    depth = math.prod(layout.problem.depth)
    is_row_major = dot.word == 1 and layout.packing(product.knobs_of(ProductKnobs)).depth == (depth,)
    if type(family) is not ProductTiles or dot.weight_type != DType.float32 or not is_row_major:
        return None
    return PackedColumns(EncodedPanels(Encoding(DType.float32, 32), 1, depth, layout.columns, layout.padding), width)
