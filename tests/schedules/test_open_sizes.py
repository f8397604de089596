"""Each family at open sizes, against numpy: from the least size up, between guard pages, and on several threads."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from support.compiled import run_all_fenced, run_fenced, settings_for
from support.functions import MUCH_WORK
from support.layers import BYTES, FLOATS, WIDE_WEIGHTS, activations, convolution, layer, matrix_product, values
from support.lowered import families_of
from support.narrow_weights import narrow_convolution, product_in_bytes
from support.sweeps import seeded

from opkiln.building import build_program
from opkiln.codegen.graph import Calling, Graph, Tensor
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.control import Branch
from opkiln.codegen.ops.movement import Transpose
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.program import Call, Repeat
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.sizes import dimension, dimensions_in, pinned
from opkiln.targets.host import host_processor
from opkiln.targets.machines import X86_AVX2
from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import Target, resolve_target

BATCH, ROWS, LENGTH = dimension("batch", 0, 3), dimension("rows", 0, 500), dimension("length", 0, 600)
HEIGHT, WIDTH = dimension("height", 1, 40), dimension("width", 1, 70)
LENGTHS = [*range(10), 12, 15, 16, 17, 20, 29, 33, 64, 69, 87, 300]
IMAGES = {"batch": [2, 1, 2, 0, 3], "height": [1, 5, 2, 40, 3, 4], "width": [*range(1, 20), 29, 70]}


@dataclass(frozen=True)
class Case:
    family: str
    graph: Graph
    sizes: dict  # the values of each dimension; shorter lists repeat
    knobs: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)

    def feeds(self, rng):
        for call in range(max(map(len, self.sizes.values()))):
            sizes = {name: each[call % len(each)] for name, each in self.sizes.items()}
            yield {x.name: values(rng, [pinned(n, sizes) for n in x.shape], x.dtype) for x in self.graph.inputs}


def attention(numbers, scores):
    """Either product of attention, over heads that lie side by side in each token."""
    shapes = (
        [(BATCH, ROWS, 3, 5), (BATCH, LENGTH, 3, 5)] if scores else [(BATCH, ROWS, 3, LENGTH), (BATCH, LENGTH, 3, 21)]
    )
    graph = Graph([activations(shape, numbers, name) for shape, name in zip(shapes, "xw", strict=True)])
    orders = (0, 2, 1, 3), (0, 2, 3, 1) if scores else (0, 2, 1, 3)
    operands = (graph.add(Transpose(order), x) for order, x in zip(orders, graph.inputs, strict=True))
    graph.outputs["y"] = graph.add(MatMul(), *operands, like=None if numbers is FLOATS else Tensor("y", (), "int32"))
    return graph


def same_padding(rng, channels, size, numbers):
    """A depthwise convolution that halves the image, with pads that depend on whether its sides are odd."""
    totals = [size - 2 + extent % 2 for extent in (HEIGHT, WIDTH)]
    graph = convolution(rng, (8, 8), channels, channels, numbers, size, groups=channels)
    sliding = Sliding((2, 2), pads=tuple((total // 2, total - total // 2) for total in totals))
    x = activations((BATCH, HEIGHT, WIDTH, channels), numbers)
    return layer(Conv(sliding, channels), x, *graph.nodes[0].inputs[1:], like=graph.outputs["y"])


def cases(rng, machine, numbers):
    lanes, image, pairs = machine.lanes, (HEIGHT, WIDTH), {"rows": [1, 9, 0, 4, 17, 2, 7, 1], "length": LENGTHS}
    yield Case("product", matrix_product(rng, ROWS, 130, 5 * lanes + 1, numbers), {"rows": LENGTHS}, {"prefetch": True})
    for rows in (ROWS, 29) if lanes > 4 else ():  # so many weights that threads take panels, and fetch ahead
        sizes = {"rows": [1, 3, 12, 29, 300] if rows is ROWS else [rows]}
        yield Case("product", matrix_product(rng, rows, 640, 420, numbers), sizes)
    for scores in (True, False):
        yield Case("product", attention(numbers, scores), {"batch": IMAGES["batch"], **pairs})
    for by_line in (True, False):
        graph = convolution(rng, image, 3, 2 * lanes, numbers, 3, 1 + by_line, batch=BATCH)
        yield Case("product", graph, IMAGES, {"by_line": by_line, "rows": 3, "block": 5})
    if instructions_of(machine).block_dot:
        yield Case("block_product", product_in_bytes(rng, "4 bits", ROWS, 96, 5 * lanes + 27), {"rows": LENGTHS})
    yield Case("window", same_padding(rng, 2 * lanes + 1, 5, numbers), IMAGES)
    yield Case("window", convolution(rng, image, lanes, lanes, numbers, 3, 1, 2, lanes, BATCH), IMAGES)
    pool = Pool("max", (3, 3), Sliding(pads=((1, 1), (1, 1))))
    yield Case("window", layer(pool, activations((BATCH, *image, 5), numbers)), IMAGES)
    large = {name: [size + 3 for size in each[:9]] for name, each in IMAGES.items() if name != "batch"}
    sides = dimension("height", 4, 43), dimension("width", 4, 40)
    if numbers is FLOATS:
        graph = narrow_convolution(rng, "4 bits", image, 32, 33)
        yield Case("encoded_product", graph, {n: IMAGES[n] for n in ("height", "width")}, {"by_line": True, "block": 3})
        yield Case("window", convolution(rng, image, lanes, lanes, numbers, 3, groups=2, batch=BATCH), IMAGES)
        yield Case("winograd", convolution(rng, sides, 48, 48, numbers, 3, batch=BATCH), IMAGES | large)
    reduction = Reduce("sum" if numbers is FLOATS else "max", (2,))
    longer = {"length": LENGTHS[numbers is not FLOATS :]}
    yield Case(
        "row_reduction", layer(reduction, activations((BATCH, 3, LENGTH), numbers)), {"batch": [2, 0, 1], **longer}
    )
    turned = layer(Transpose((0, 2, 1)), activations((BATCH, LENGTH, ROWS), numbers))
    yield Case("transposes", layer(Transpose((1, 0)), activations((19, LENGTH), numbers)), {"length": LENGTHS})
    yield Case("transposes", turned, {"batch": [1, 2, 0], "rows": [17, 3, 70, 16, 0], "length": LENGTHS})
    yield Case(
        "vectors", layer(Transpose((0, 2, 1)), activations((BATCH, LENGTH, 3), numbers)), {"batch": [1, 2], **longer}
    )
    yield Case(
        "vectors", layer(Transpose((0, 2, 1, 3)), activations((BATCH, 2, ROWS, 5), numbers)), {"batch": [3, 1], **pairs}
    )
    if numbers is WIDE_WEIGHTS:
        facts = {"one_integer_multiplier": True}
        yield Case(
            "crossed_product", matrix_product(rng, ROWS, 32, 40, numbers), {"rows": LENGTHS}, {"block": 3}, facts
        )
        graph = convolution(rng, image, 8, 32, numbers, 3, 2, batch=BATCH)
        yield Case("crossed_product", graph, IMAGES, {"by_line": True, "block": 3}, facts)


def always_shared(steps):
    for step in steps:
        if isinstance(step, Repeat):
            yield replace(step, steps=(*always_shared(step.steps),))
        else:
            yield replace(step, steps=MUCH_WORK) if isinstance(step, Call) else step


def function_of(case, machine, name):
    def knobs_for(kernel):
        return replace(kernel.knobs, **case.knobs) if kernel.family.name == case.family else None

    dims = dimensions_in(*(size for x in case.graph.inputs for size in x.shape))
    case.graph.calling = Calling(dims=tuple(each.name for each in dims))
    function = lower(case.graph, replace(machine, **case.facts), knobs_for)
    assert case.family in families_of(function), name
    function.name, function.steps = name, [*always_shared(function.steps)]
    return function


@pytest.mark.parametrize(
    ("name", "numbers"), [("host", FLOATS), ("x86-avx2", WIDE_WEIGHTS), ("arm64-i8mm", BYTES), ("armv7-neon", FLOATS)]
)
def test_families_equal_numpy_at_every_size(name, numbers):
    (machine,), rng = resolve_target(name).variants, seeded(name)
    named = {f"{case.family}{number}": case for number, case in enumerate(cases(rng, machine, numbers))}
    functions, target = [function_of(case, machine, name) for name, case in named.items()], Target(name, (machine,))
    module = build_program(lambda _: functions, settings_for(target))
    calls = [(name, feeds) for name, case in named.items() for feeds in case.feeds(rng)]
    expected = [named[name].graph.reference(feeds)["y"] for name, feeds in calls]
    for threads in (1, 3):
        results = run_all_fenced(
            module, calls, threads, None if host_processor().runs(machine) else QemuRunner(), target
        )
        wrong = [
            f"{name} of {[x.shape for x in feeds.values()]} on {threads} threads"
            for (name, feeds), y, result in zip(calls, expected, results, strict=True)
            if not (np.allclose(result["y"], y, 0, 0.05) if "winograd" in name else np.array_equal(result["y"], y))
        ]
        assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("numbers", "facts"), [(FLOATS, {}), (BYTES, {"one_integer_multiplier": True})])
def test_weights_are_stored_once_for_open_rows_and_for_one_row_in_a_branch(numbers, facts):
    rng, machine = seeded(), replace(X86_AVX2, **facts)
    graph = matrix_product(rng, ROWS, 128, 256, numbers)
    (_, weights, bias), y = graph.nodes[0].inputs, graph.outputs["y"]
    body = layer(MatMul(), activations((1, 128), numbers), replace(weights, data=weights.data.copy()), bias, like=y)
    graph.inputs += [flag := Tensor("flag", (), "bool"), row := activations((1, 128), numbers, "row")]
    (graph.outputs["single"],) = Branch((body, body)).add_to(graph, flag, row)
    graph.calling = Calling(dims=("rows",))
    function = lower(graph, machine)
    assert len({array.tobytes() for array in function.constants if array.size >= weights.size}) == 1
    feeds = {
        "x": values(rng, (5, 128), numbers.dtype),
        "flag": np.array(True),
        "row": values(rng, (1, 128), numbers.dtype),
    }
    module = build_program(lambda _: [function], settings_for(target := Target(machine.name, (machine,))))
    np.testing.assert_equal(run_fenced(module, feeds, target=target), graph.reference(feeds))
