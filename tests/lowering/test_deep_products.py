import numpy as np
import pytest
from support.layers import FLOATS, matrix_product, values
from support.lowered import assert_right_on_any_threads, families_of, lowered
from support.sweeps import seeded

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.products import MatMul
from opkiln.targets.table import resolve_target


@pytest.mark.parametrize(("depth", "parts"), [(2048, 1), (2101, 3), (4096, 4)])
def test_each_part_of_a_depth_is_one_kernel(depth, parts):
    assert families_of(lowered(matrix_product(seeded(), 19, depth, 259, FLOATS))) == ["product"] * parts


def test_uneven_parts_add_up_to_the_product():
    rng = seeded()
    graph = matrix_product(rng, 19, 2101, 259, FLOATS)
    assert_right_on_any_threads(graph, {"x": values(rng, (19, 2101), "float32")}, resolve_target("host"))


def test_a_deep_tied_table_is_still_stored_once():
    table, graph = seeded().standard_normal((2101, 256), np.float32), Graph([Tensor("x", (9,), "int32")])
    rows = graph.add(Gather(0), constant(table.transpose()), graph.inputs[0])
    graph.outputs["y"] = graph.add(MatMul(), rows, constant(table))
    assert sum(array.nbytes for array in lowered(graph).constants) < 1.1 * table.nbytes
