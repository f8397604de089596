"""Products on AVX-VNNI, AMX and narrow floats. Arm's run under QEMU, and x86's as described where they are missing."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.avx512 import CC_WITH_AMX_MODEL, describe_instructions, on_avx2
from support.compiled import run_all_fenced, settings_for
from support.functions import MUCH_WORK
from support.layers import BYTES, FLOATS, convolution, matrix_product, values
from support.sweeps import Case, block_products, knobs_of, products, rounded_products, seeded, tile_products

from opkiln.building import build_program
from opkiln.codegen.graph import Calling
from opkiln.codegen.lowering.lower import lower
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.problems import Product
from opkiln.schedules.sizes import dimension, dimensions_in, pinned
from opkiln.targets.host import host_processor
from opkiln.targets.machines import X86_64
from opkiln.targets.table import Target, resolve_target

SIZES = [1, 4, 7, 16, 37]
OPEN = dimension("rows", 1, 64)
CASES = {  # the sweep, and the instruction that each of its products must hold
    ("x86-avx2-vnni", "f32"): (products, r"\{vex\}\s+vpdpbusd"),
    ("x86-avx512-bf16", "bf16"): (rounded_products, "vdpbf16ps"),
    ("x86-amx", "f32"): (tile_products, "tdpbusd"),
    ("x86-amx", "bf16"): (tile_products, "tdpbf16ps"),
    ("arm64-fp16", "f16"): (rounded_products, r"fmla\s+v\d+\.8h"),
    ("arm64-bf16", "bf16"): (rounded_products, "bfmmla"),
}


def is_served(kernel, machine):
    problem = getattr(kernel.workload, "problem", None)
    is_narrow = isinstance(problem, Product) and problem.x.dtype.bits == (8 if machine.precision == "f32" else 16)
    return is_narrow and (kernel.family.name == "amx_product" or not machine.has_tiles)


def cases_of(sweep, rng, machine):
    numbers = BYTES if machine.precision == "f32" else FLOATS
    yield from (case for case in sweep(rng, machine) if [x.dtype for x in case.graph.inputs] == [numbers.dtype])
    yield from block_products(rng, machine) if sweep is products else ()
    yield Case(matrix_product(rng, OPEN, 128, 70, numbers))
    yield Case(convolution(rng, (3, OPEN), 16, 32, numbers, size=3, dilation=1 + (not machine.has_tiles)))


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_products_equal_numpy(name, precision, monkeypatch):
    (machine,), rng, cc = resolve_target(name, precision=precision).cpus, seeded(name, precision), None
    runs_as = Target(name, (machine,))
    if machine.architecture == X86_64 and not host_processor().runs(machine):
        machine, cc, runs_as = on_avx2(machine), CC_WITH_AMX_MODEL, resolve_target("x86-avx2")
        describe_instructions(monkeypatch)
    functions, calls, expected = [], [], []
    for case in cases_of(CASES[name, precision][0], rng, machine):
        dims = dimensions_in(*case.graph.inputs[0].shape)
        case.graph.calling = Calling(dims=tuple(each.name for each in dims))
        function = lower(case.graph, machine, lambda k, c=case: knobs_of(c, k, rng) if is_served(k, machine) else None)
        assert any(is_served(call.kernel, machine) for call in function.calls), str(case.graph)
        steps = [replace(step, steps=MUCH_WORK) if step in function.calls else step for step in function.steps]
        functions.append(replace(function, name=f"f{len(functions)}", steps=steps))
        for size in SIZES if dims else [0]:
            shapes = {x: [pinned(extent, {"rows": size}) for extent in x.shape] for x in case.graph.inputs}
            calls.append((functions[-1].name, {x.name: values(rng, shape, x.dtype) for x, shape in shapes.items()}))
            expected.append(case.graph.reference(calls[-1][1])["y"])
    module = build_program(lambda _: functions, settings_for(Target(name, (machine,)), cc=cc))
    for threads in (1, 3):
        results = run_all_fenced(module, calls, threads, target=runs_as)
        for call, found, wanted in zip(calls, results, expected, strict=True):
            np.testing.assert_array_equal(found["y"], wanted, f"{call[0]} on {threads} threads")


@pytest.mark.builds_nothing
@pytest.mark.parametrize(("name", "precision"), CASES)
def test_the_instruction_is_in_a_loop_that_does_not_spill(name, precision):
    (machine,), pattern = resolve_target(name, precision=precision).cpus, CASES[name, precision][1]
    graph = matrix_product(seeded(), 240, 2048, 192, BYTES if precision == "f32" else FLOATS)
    (kernel,) = (call.kernel for call in lower(graph, machine).calls if is_served(call.kernel, machine))
    assembly = compile_kernel(kernel, "kernel", listings=True).assembly
    bodies = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?.*\1\n)", assembly, re.MULTILINE)]
    loops = [body for body in bodies if re.search(pattern, body)]
    assert loops and not [loop for loop in loops if re.search(r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d|\bq\d.*\[sp", loop)]
    assert not re.search(r"\t(callq?|bl)\t", assembly) and ("tilerelease" in assembly) == machine.has_tiles
