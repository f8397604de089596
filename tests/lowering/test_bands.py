from dataclasses import replace

import pytest
from support.compiled import compile_graph, run_all_fenced
from support.layers import values
from support.lowered import assert_right_on_any_threads, host_with, lowered
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.graph import Calling, Graph
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul
from opkiln.codegen.ops.checks import CheckIndices
from opkiln.codegen.ops.movement import Gather, Slice, Transpose
from opkiln.codegen.ops.pooling import Pool
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.program import Bands, OpenBands
from opkiln.reports.charts import workspace_map
from opkiln.schedules.cpu.banding import BandCounts, BandKnobs
from opkiln.schedules.sizes import dimension

TINY_CACHE = host_with(l2_bytes=4096)


def bottlenecks(s):
    x = s.input(2, 23, 19, 8)
    wide = s.conv(s.compute(Clamp(0, 6), s.conv(x, 24)), 24, size=3, groups=24, pad=1)
    x = s.compute(Add(), s.conv(wide, 8), x)
    return s.conv(s.conv(s.conv(x, 32), 32, size=5, groups=32, stride=2, pad=2), 12)


def skipped_rows(s):
    return s.conv(
        s.add(Pool("max", (3, 3), Sliding((2, 2))), s.conv(s.conv(s.input(1, 41, 37, 4), 16), 16, stride=3)), 8
    )


def scaled_channels(s):
    return s.conv(s.compute(Mul(), s.input(1, 21, 17, 24), s.input(1, 1, 1, 24)), 16)


def winograd_then_depthwise(s):
    """A row of Winograd's tiles must fill the tallest product tile of any machine."""
    return s.conv(s.conv(s.input(2, 22, 58, 24), 24, size=3, pad=1), 24, size=3, groups=24, pad=1)


def batch_of_planes(s):
    x = s.add(Transpose((0, 2, 3, 1)), s.input(3, 8, 19, 17))
    return s.compute(Add(), s.conv(s.conv(s.conv(x, 48), 48, size=3, groups=48, pad=1), 8), x)


def chain_before_a_check(s):
    classes = s.add(ArgExtreme("max", 3), scaled_channels(s))
    indices = s.add(CheckIndices(31, from_end=False), s.add(Add(), classes, classes))
    return s.conv(s.conv(s.add(Gather(0), s.constant(31), indices), 24), 8)


def chains(graph, knobs_for=None):
    return [step for step in lowered(graph, TINY_CACHE.variants[0], knobs_for).steps if isinstance(step, Bands)]


def in_bands_of(count):
    return lambda kernel: BandKnobs(min(count, kernel.workload.rows)) if kernel.family is BandCounts else None


@pytest.mark.parametrize(
    ("network", "dtype", "bands"),
    [
        (bottlenecks, "float32", 100),
        (bottlenecks, "int8", 5),
        (skipped_rows, "uint8", 3),
        (scaled_channels, "float32", 4),
        (winograd_then_depthwise, "float32", 6),
        (batch_of_planes, "float32", 3),
        (chain_before_a_check, "float32", 3),
    ],
)
def test_bands_give_the_same_result_on_any_number_of_threads(network, dtype, bands):
    sketch = Sketch(dtype)
    graph, feeds = sketch.finish(network(sketch))
    assert chains(graph, in_bands_of(bands))
    assert_right_on_any_threads(graph, feeds, TINY_CACHE, in_bands_of(bands))


def with_open_images(graph):
    dims = dimension("batch", 0, 9), dimension("height", 9, 70), dimension("width", 9, 70)
    (x,) = graph.inputs
    opened = Graph([replace(x, shape=(*dims, x.shape[3]))], calling=Calling(dims=("batch", "height", "width")))
    made = {x: opened.inputs[0]}
    for node in graph.nodes:
        made[node.output] = opened.add(node.op, *(made.get(t, t) for t in node.inputs), like=node.output)
    opened.outputs = {name: made[y] for name, y in graph.outputs.items()}
    return opened


@pytest.mark.parametrize(
    ("network", "dtype"), [(bottlenecks, "int8"), (skipped_rows, "float32"), (winograd_then_depthwise, "float32")]
)
def test_open_images_run_whole_or_in_bands_of_rows_or_of_images(network, dtype):
    sketch = Sketch(dtype)
    graph = with_open_images(sketch.finish(network(sketch))[0])
    target, (x,) = host_with(l2_bytes=64 << 10), graph.inputs
    assert any(isinstance(step, OpenBands) for step in lowered(graph, target.variants[0]).steps)
    shapes = [(0, 20, 20), (1, 9, 9), (9, 9, 9), (8, 12, 13), (1, 70, 70), (2, 41, 37), (3, 9, 70), (1, 69, 9)]
    calls = [(None, {x.name: values(sketch.numbers, (*n, x.shape[3]), dtype)}) for n in shapes]
    module = compile_graph(graph, target)
    for (_, feeds), alone, shared in zip(calls, *(run_all_fenced(module, calls, n) for n in (1, 3)), strict=True):
        assert_same_outputs(alone, graph.reference(feeds), graph)
        assert all(shared[name].tobytes() == alone[name].tobytes() for name in alone)


def test_the_wide_tensor_of_a_bottleneck_never_exists_whole():
    sketch = Sketch()
    wide = sketch.conv(sketch.input(1, 96, 96, 8), 96)
    function = lowered(sketch.finish(sketch.conv(sketch.conv(wide, 96, size=3, groups=96, pad=1), 8))[0])
    assert function.workspace_bytes + function.scratch_bytes < wide.nbytes / 8


def test_a_knob_turns_bands_off():
    sketch = Sketch()
    assert not chains(sketch.finish(bottlenecks(sketch))[0], in_bands_of(0))


def test_a_batch_of_matrices_is_not_taken_for_rows_of_an_image():
    sketch = Sketch()
    image = sketch.compute(MatMul(), sketch.input(1, 4, 64, 8), sketch.input(1, 4, 8, 16))
    assert not chains(sketch.finish(sketch.conv(image, 8))[0])


def test_the_parts_of_a_split_take_turns_by_bands():
    sketch = Sketch("int8")
    x = sketch.input(4099, 51)
    graph, feeds = sketch.finish(*(sketch.add(Slice(1, start, 17), x) for start in (0, 17, 34)))
    assert [len(chain.stages) for chain in chains(graph)] == [3]
    assert_right_on_any_threads(graph, feeds, TINY_CACHE)


def test_the_map_of_the_workspace_shows_each_chain_of_bands_once():
    sketch = Sketch()
    function = lowered(sketch.finish(bottlenecks(sketch))[0], TINY_CACHE.variants[0])
    styles = [box.get("class") for box in workspace_map(function).iter("rect")]
    assert len(styles) == len(function.blocks)
    assert styles.count("scratch") == sum(isinstance(step, Bands) for step in function.steps) > 0
