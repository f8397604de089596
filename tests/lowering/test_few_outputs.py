import pytest
from support.lowered import assert_right_on_any_threads, families_of, host_with, lowered
from support.random_graphs import Sketch

from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Sliding


@pytest.mark.parametrize(("dtype", "outputs"), [("float32", 3), ("uint8", 1)])
def test_taps_fill_the_lanes_that_few_outputs_leave_idle(dtype, outputs):
    s = Sketch(dtype)
    x, op = s.input(2, 9, 21, 20), Conv(Sliding((2, 1), (1, 2), ((1, 1), (3, 2))))
    graph, feeds = s.finish(s.compute(op, x, *s.parameters(x, (outputs, 3, 5, 20))))
    assert [
        call.kernel.workload.shape[-1] for call in lowered(graph).calls if call.kernel.family.name == "product"
    ] == [5 * outputs]
    assert_right_on_any_threads(graph, feeds, host_with())


def test_outputs_that_fill_their_lanes_stay_one_kernel():
    s = Sketch()
    assert families_of(lowered(s.finish(s.conv(s.input(1, 9, 21, 20), 16, size=5))[0])) == ["product"]
