"""The variants of a library read the weights as the best one packs them."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import run_all_fenced, settings_for
from support.functions import MUCH_WORK
from support.layers import BYTES, FLOATS, WIDE_WEIGHTS, convolution, matrix_product, values
from support.narrow_weights import KINDS, narrow_product, narrow_weights, product_in_bytes
from support.sweeps import seeded

from opkiln.building import build_program
from opkiln.codegen.compiler import graph_program
from opkiln.codegen.emit.constants import ConstantPool
from opkiln.codegen.graph import Calling, Graph, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.shared_packings import SharedPackings
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.program import Call
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.sizes import dimension, dimensions_in, pinned
from opkiln.targets.host import host_processor
from opkiln.targets.machines import CPUS, X86_AVX2, X86_AVX512_VNNI
from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import Target
from opkiln.targets.toolchain import Toolchain

ROWS = {cpu.name: cpu for cpu in CPUS}
LEADERS = {
    **dict.fromkeys(("x86-sse2", "x86-avx2"), X86_AVX512_VNNI),
    **dict.fromkeys(("arm64-neon", "arm64-dotprod"), ROWS["arm64-i8mm"]),
}
OPEN = dimension("rows", 1, 64)


def following(graph, leader, machine):
    """The machine's function, and the constants that the leader's lacks."""
    packings = SharedPackings()
    theirs, ours = (lower(graph, each, packings=packings) for each in (leader, machine))
    held = {array.tobytes() for array in theirs.constants}
    return ours, [array for array in ours.constants if array.tobytes() not in held]


def tied(table):
    graph = Graph([Tensor("x", (9,), "int32")])
    rows = graph.add(Gather(0), constant(table.transpose()), graph.inputs[0])
    graph.outputs["y"] = graph.add(MatMul(), rows, constant(table))
    return graph


def graphs_for(rng, leader):
    """Whole panels, a narrower last one and a single one, and depths that the leader pads."""
    for rows, depth, columns in [(13, 70, 197), (1, 129, 300), (7, 41, 19), (OPEN, 192, 197), (70, 320, 133)]:
        yield matrix_product(rng, rows, depth, columns, BYTES)
    yield convolution(rng, (5, 7), 26, 150, BYTES, size=3, dilation=2, groups=2)
    yield convolution(rng, (9, 11), 64, 200, BYTES, size=3, dilation=2, groups=2)
    if leader.lanes > 4:  # Arm's variants pack all others alike anyway
        yield matrix_product(rng, 9, 71, 133, WIDE_WEIGHTS)
        yield from (matrix_product(rng, *sizes, FLOATS) for sizes in [(29, 70, 197), (OPEN, 300, 256)])
        yield convolution(rng, (5, 7), 20, 136, FLOATS, size=3, dilation=2, groups=2)
        yield from (narrow_product(rng, KINDS[0], 2, 71, 133), narrow_product(rng, KINDS[3], 29, 160, 133))
        yield tied(values(rng, (64, 133), "float32"))
        yield tied(narrow_weights(rng, KINDS[2], 64, 133))
        yield product_in_bytes(rng, "8 bits", 7, 128, 100)
    yield product_in_bytes(rng, KINDS[2], 15, 96, 133)


@pytest.mark.parametrize("name", LEADERS)
def test_products_that_read_another_variants_weights_equal_numpy(name, monkeypatch):
    monkeypatch.setattr("opkiln.schedules.cpu.following._SMALL_PACKING_BYTES", 0)
    machine, rng, functions, calls, expected = ROWS[name], seeded(name), [], [], []
    for graph in graphs_for(rng, LEADERS[name]):
        (x,) = graph.inputs
        graph.calling = Calling(dims=tuple(each.name for each in dimensions_in(*x.shape)))
        function, own = following(graph, LEADERS[name], machine)
        assert all(array.nbytes <= 4 * graph.outputs["y"].shape[-1] for array in own), str(graph)  # a bias at most
        steps = [replace(step, steps=MUCH_WORK) if isinstance(step, Call) else step for step in function.steps]
        functions.append(replace(function, name=f"f{len(functions)}", steps=steps))
        for size in (1, 2, 3, 37) if graph.calling.dims else [0]:
            data = values(rng, [pinned(extent, {"rows": size}) for extent in x.shape], x.dtype)
            calls.append((functions[-1].name, {"x": data % 133 if x.dtype == "int32" else data}))
            expected.append(graph.reference(calls[-1][1])["y"])
    kernels = (call.kernel for function in functions for call in function.calls if call.kernel.packing)
    assert {k.family.name for k in kernels if k.workload.problem.packing} >= {"product", "staged_product"}
    target, runner = Target(name, (machine,)), None if host_processor().runs(machine) else QemuRunner()
    module = build_program(lambda _: functions, settings_for(target))
    for threads in (1, 3):
        for call, found, wanted in zip(
            calls, run_all_fenced(module, calls, threads, runner, target), expected, strict=True
        ):
            allowed = 1e-5 * abs(wanted).max() if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(found["y"], wanted, 0, allowed, err_msg=f"{call[0]} on {threads} threads")


@pytest.mark.parametrize("columns", [64, 72])
def test_winograd_finds_its_weights_in_another_variants_panels(columns, monkeypatch):
    """It reads them beside an outlier."""
    monkeypatch.setattr("opkiln.schedules.cpu.following._SMALL_PACKING_BYTES", 0)
    machine, rng = ROWS["x86-sse2"], seeded()
    graph = convolution(rng, (16, 16), 16, columns, FLOATS, size=3)
    function, _ = following(graph, X86_AVX512_VNNI, machine)
    assert "winograd" in {call.kernel.family.name for call in function.calls}
    feeds, target = {"x": values(rng, graph.inputs[0].shape, "float32")}, Target(machine.name, (machine,))
    feeds["x"][0, 5, 5, 3] = 1e5
    module = build_program(lambda _: [replace(function, name="f")], settings_for(target))
    (found,) = run_all_fenced(module, [("f", feeds)], target=target)
    np.testing.assert_allclose(found["y"], graph.reference(feeds)["y"], 1e-5, 0.5)


def variants_of(graph, target, **options):
    settings = settings_for(target, **options)
    program = graph_program([graph], settings)
    return {cpu: program(cpu) for cpu in Toolchain.find(settings.target).target.cpus}


@pytest.mark.parametrize("target", ["x86-64", "arm64", "wasm32"])
def test_a_library_holds_large_weights_once_and_its_best_variant_is_unchanged(target):
    rng = seeded()
    graphs = [matrix_product(rng, 100, 512, 400, numbers) for numbers in (FLOATS, BYTES)]
    for graph in [*graphs, narrow_product(rng, KINDS[0], 100, 512, 400), product_in_bytes(rng, KINDS[2], 9, 512, 400)]:
        best, (function,) = next(iter((variants := variants_of(graph, target)).items()))
        alone = variants_of(graph, Target(best.name, (best,)))
        assert ConstantPool.of("net", variants).size < 1.03 * ConstantPool.of("net", alone).size
        ours, theirs = ([(c.kernel.workload, c.kernel.knobs) for c in f.calls] for f in (function, *alone[best]))
        assert ours == theirs


def last_product(variants, name):
    (function,) = next(functions for cpu, functions in variants.items() if cpu.name == name)
    return [call.kernel for call in function.calls if call.kernel.packing][-1]


@pytest.mark.needs("x86-64")
def test_small_weights_are_packed_again_where_that_is_much_faster():
    variants = variants_of(matrix_product(seeded(), 600, 16, 96, BYTES), "x86-64")
    assert last_product(variants, "x86-avx512-vnni").packing.word == 4
    assert last_product(variants, "x86-avx2").packing.word == 2


@pytest.mark.needs("x86-64")
def test_tuned_knobs_keep_their_packing():
    def knobs_for(kernel):
        is_tuned = kernel.machine.name == X86_AVX2.name and kernel.family is ProductTiles
        return replace(kernel.knobs, rows=2, vectors=5) if is_tuned else None

    variants = variants_of(matrix_product(seeded(), 100, 512, 400, FLOATS), "x86-64", knobs_for=knobs_for)
    tuned = last_product(variants, X86_AVX2.name)
    assert (tuned.knobs.rows, tuned.knobs.vectors, tuned.packing.width) == (2, 5, 40)


@pytest.mark.builds_nothing
@pytest.mark.parametrize(
    ("name", "instruction"), [("x86-avx2", "vpmaddwd"), ("arm64-dotprod", "sdot"), ("arm64-neon", "smlal")]
)
def test_deeper_words_are_multiplied_without_spills(name, instruction):
    function, _ = following(matrix_product(seeded(), 5, 1024, 192, BYTES), LEADERS[name], ROWS[name])
    (kernel,) = (call.kernel for call in function.calls if call.kernel.packing)
    assembly = compile_kernel(kernel, "kernel", listings=True).assembly
    loops = re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?.*\1\n)", assembly, re.MULTILINE)
    loop = max((body for _, body in loops), key=lambda body: body.count(instruction))
    assert kernel.family is ProductTiles and kernel.workload.problem.packing and loop.count(instruction) >= 10
    assert not re.search(r"\[sp|\(%rsp\)", loop), loop
