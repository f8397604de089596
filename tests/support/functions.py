"""Functions written step by step, which test the driver apart from passes and lowering."""

from dataclasses import dataclass

import numpy as np
from support.compiled import settings_for

from opkiln.building import build_program
from opkiln.codegen.program import Call, Function, Pointer, Port
from opkiln.schedules.families import kernel_for
from opkiln.schedules.problems import Access, Elementwise, Epilogue, Workload

INPUT, OUTPUT, WORKSPACE = Pointer("input"), Pointer("output"), Pointer("workspace")


@dataclass(frozen=True)
class Sum:
    def __call__(self, values):
        return values[0] + values[1]


def add_call(machine, shape, arguments, layer="add", row_stride=None, steps=None):
    """float32 a + b. The first axis is the task range; with two axes, rows of a and of the result may lie apart."""
    dense = Access("float32", (*shape[1:], 1))
    strided = dense if row_stride is None else Access("float32", (row_stride, 1))
    kernel = kernel_for(Workload(shape, Elementwise(), Epilogue(Sum(), (strided, dense), strided)), machine)
    steps = kernel.workload.steps if steps is None else steps
    return Call((layer,), kernel, tuple(arguments), kernel.tasks.count, kernel.tasks.grain, steps)


def ramp(size):
    return np.arange(size, dtype=np.float32)


def add_ramp_twice(machine, size=64, name="", ports=("x", "y"), layer="add", ramp_scale=1):
    """y = x + 2 * ramp, by way of the workspace."""
    first = add_call(machine, (size,), [INPUT, Pointer("constant", 0), WORKSPACE], layer)
    second = add_call(machine, (size,), [WORKSPACE, Pointer("constant", 1), OUTPUT], layer)
    x, y = (Port(port, "float32", (size,)) for port in ports)
    constants = [ramp(size) * ramp_scale, ramp(size) * ramp_scale]
    return Function(name, [x], [y], [first, second], constants, workspace_bytes=-(-size // 16) * 64)


def build_functions(program, target="host", **options):
    """`program(machine)` gives the functions. `options` are fields of `Settings`."""
    return build_program(program, settings_for(target, **options))
