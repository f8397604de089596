"""A product of a single row reads several panels of its weights side by side."""

from dataclasses import replace

import numpy as np
from support.compiled import run_all_fenced, settings_for
from support.functions import MUCH_WORK
from support.layers import BYTES, FLOATS, matrix_product, values
from support.narrow_weights import KINDS, narrow_product, product_in_bytes
from support.sweeps import seeded

from opkiln.building import build_program
from opkiln.codegen.graph import Calling
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.program import Call
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.sizes import dimension, dimensions_in, is_open
from opkiln.targets.table import resolve_target

DEPTH, COLUMNS = 192, 757  # whole groups of panels, half a group, single panels and a narrower one


def test_a_single_row_equals_numpy_and_the_same_row_among_others(monkeypatch):
    # Machines with narrower vectors take the same path here, so that any host runs it.
    monkeypatch.setattr("opkiln.schedules.cpu.product_nest.streams_to_a_lone_tile", lambda machine: False)
    rng, target, functions, calls, expected = seeded(), resolve_target("host"), [], [], []
    (machine,) = target.variants
    for rows in (1, dimension("rows", 1, 64)):
        sizes = rows, DEPTH, COLUMNS
        graphs = [matrix_product(rng, *sizes, numbers) for numbers in (FLOATS, BYTES)]
        graphs += [narrow_product(rng, kind, *sizes) for kind in (KINDS[0], KINDS[3])]
        for graph in [*graphs, product_in_bytes(rng, KINDS[2], *sizes)]:
            (x,) = graph.inputs
            graph.calling = Calling(dims=tuple(each.name for each in dimensions_in(*x.shape)))
            function = lower(graph, machine)
            steps = [replace(step, steps=MUCH_WORK) if isinstance(step, Call) else step for step in function.steps]
            functions.append(replace(function, name=f"f{len(functions)}", steps=steps))
            data = values(rng, (3 if is_open(rows) else 1, DEPTH), x.dtype)
            for some in (data[:1], data):
                calls.append((functions[-1].name, {"x": some}))
                expected.append(graph.reference({"x": some})["y"])
    kernels = [call.kernel for each in functions for call in each.calls if issubclass(call.kernel.family, ProductTiles)]
    assert sum(k.family().layout(k.workload, machine).panels_abreast(machine, k.knobs.vectors) > 1 for k in kernels) > 5
    module = build_program(lambda _: functions, settings_for(target))
    alone, shared = ([each["y"] for each in run_all_fenced(module, calls, threads)] for threads in (1, 3))
    for (name, _), found, again, wanted in zip(calls, alone, shared, expected, strict=True):
        allowed = 1e-5 * abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, 0, allowed, err_msg=name)
        np.testing.assert_array_equal(again, found, name)
    for single, several in zip(alone[::2], alone[1::2], strict=True):
        np.testing.assert_array_equal(single, several[:1])
