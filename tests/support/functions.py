"""Functions written step by step, which test the driver apart from passes and lowering."""

from dataclasses import dataclass, replace

import numpy as np
from support.compiled import settings_for

from opkiln.building import build_program
from opkiln.codegen.program import Bands, Call, Function, Pointer, Port, SetupCall, Stage
from opkiln.schedules.families import kernel_for
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Access, Elementwise, Epilogue, Workload
from opkiln.schedules.sizes import dimension

INPUT, OUTPUT, WORKSPACE = Pointer("input"), Pointer("output"), Pointer("workspace")
LARGE = 300_007  # worth four threads, and no multiple of a grain
MUCH_WORK = 1 << 30


@dataclass(frozen=True)
class Sum:
    def __call__(self, values):
        return values[0] + values[1]


def add_call(machine, shape, arguments, layer="add", steps=None):
    """float32 a + b, on one axis or two. The first is the task range."""
    dense = Access("float32", (*shape[1:], 1))
    kernel = kernel_for(Workload(shape, Elementwise(), Epilogue(Sum(), (dense, dense), dense)), machine)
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


def neighbour_sums(machine, bands=7, height=4, width=16):
    """y[r] = 2 x[r] + 2 x[r + 1]. The doubled rows of one band lie in scratch, and the next band reuses the last."""
    rows, row = bands * height, 4 * width
    tops = range(0, rows, height)
    scratch = Pointer("scratch")
    double = Stage(
        add_call(machine, (rows + 1, width), [INPUT, INPUT, scratch], "double", steps=MUCH_WORK),
        ranges=tuple((top, top + height + 1) for top in tops),
        resumes=tuple(top + 1 for top in tops),
        shifts=tuple((0, 0, -top * row) for top in tops),
        carries=((0, height * row, row),) * bands,
    )
    add = Stage(
        add_call(machine, (rows, width), [scratch, replace(scratch, offset=row), OUTPUT], "add rows"),
        ranges=tuple((top, top + height) for top in tops),
        resumes=tuple(tops),
        shifts=tuple((-top * row, -top * row, 0) for top in tops),
        carries=((0, 0, 0),) * bands,
    )
    x, y = Port("x", "float32", (rows + 1, width)), Port("y", "float32", (rows, width))
    return Function("bands", [x], [y], [Bands((double, add))], workspace_bytes=64, scratch_bytes=(height + 1) * row)


def double_rows(machine, width=16):
    """y = 2 x, for a run-time number of rows up to 1000."""
    rows = dimension("rows")
    call = replace(add_call(machine, (1000, width), [INPUT, INPUT, OUTPUT]), tasks=rows, steps=rows * 10000)
    x, y = (Port(name, "float32", ("rows", width)) for name in "xy")
    return Function("rows", [x], [y], [call], dims=["rows"], limits=[Limit("rows", rows, most=1000)])


def add_square_less_one(machine, size=16):
    """y = x + (s * s - 1), where a set-up works out the second term and refuses a negative s."""
    body = (
        f"if (*s < 0) return OPKILN_BAD_ARGUMENT;\nfor (int i = 0; i < {size}; i++) term[i] = *s * *s - 1;\nreturn 0;"
    )
    setup = SetupCall(("square",), "const float *s, float *term", body, (Pointer("input", 1), WORKSPACE))
    x, y = (Port(name, "float32", (size,)) for name in "xy")
    steps = [setup, add_call(machine, (size,), [INPUT, WORKSPACE, OUTPUT])]
    return Function("setup", [x, Port("s", "float32", ())], [y], steps, workspace_bytes=4 * size)


def every_kind_of_step(machine):
    return [
        add_ramp_twice(machine, 64, "small"),
        add_ramp_twice(machine, LARGE, "large"),
        neighbour_sums(machine),
        double_rows(machine),
        add_square_less_one(machine),
    ]


def build_functions(program, target="host", **options):
    """`program(machine)` gives the functions. `options` are fields of `Settings`."""
    return build_program(program, settings_for(target, **options))
