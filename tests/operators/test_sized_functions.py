"""One built function for every size: between guard pages, at any alignment, on threads and on other targets."""

import re

import numpy as np
import pytest
from support.core_operators import build_operators, check_fenced, function_of

from opkiln.codegen.importers.core import Clamp, GlobalAveragePool, HardSwish, QuantizedAdd, ScaledAdd, Split
from opkiln.codegen.status import Status
from opkiln.runtime.executors import link_module
from opkiln.runtime.module import files_of, manifest_of
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.sizes import most
from opkiln.targets.machines import ARM64_NEON, X86_AVX2, X86_SSE2
from opkiln.targets.runners import open_runner, run_guarded
from opkiln.targets.runners.jobs import Invocation
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

ROWS, IMAGES = ("rows", "columns"), ("rows", "width", "columns")
PADDED = {"input_stride": 301, "output_stride": 303}
SCALES = {"input_scale": 0.05, "input_zero_point": 7, "output_scale": 0.03, "output_zero_point": 11}
ADD_SCALES = {"a_scale": 0.02, "a_zero_point": 5, "b_scale": 0.03, "b_zero_point": 90, "output_scale": 0.04}

OPERATORS = {
    operator.name: operator
    for operator in [
        Clamp(name="clamp_f32", shape=ROWS, min=-1, max=6, **PADDED),
        Clamp(name="clamp_s8", dtype="int8", shape=ROWS, min=-100, max=60, **PADDED),
        Clamp(name="clamp_u8", dtype="uint8", shape=ROWS, min=5, max=250),
        HardSwish(name="hardswish_f32", shape=ROWS, alpha=0.3, beta=0.4),
        HardSwish(name="hardswish_s8", dtype="int8", shape=ROWS, **SCALES),
        Split(name="split_f32", shape=("rows", 3, "columns"), axis=-2, num_splits=3),
        Split(name="split_u8", dtype="uint8", shape=("rows", "pairs"), axis=1, num_splits=2),
        GlobalAveragePool(name="pool_f32", shape=IMAGES, output_min=-2, **PADDED),
        GlobalAveragePool(name="pool_s8", dtype="int8", shape=IMAGES, output_max=1, **SCALES),
        GlobalAveragePool(name="pool_u8", dtype="uint8", shape=("rows", "width", 2, "columns"), **SCALES, **PADDED),
        ScaledAdd(name="add_s8", dtype="int8", shape=ROWS, b_shape=("columns",), **ADD_SCALES),
        ScaledAdd(name="add_u8", dtype="uint8", shape=(1,), b_shape=ROWS, output_min=0.5, **ADD_SCALES),
        QuantizedAdd(name="tf_rows", shape=("columns",), y_shape=ROWS),
        QuantizedAdd(name="tf_scalar", shape=ROWS, y_shape=(1,)),
    ]
}

# Below, on and past every tile of every ladder.
COLUMNS = sorted({2, 300, *(tile + step for tile in (4, 8, 16, 32, 64, 128, 256) for step in (-1, 0, 1))} | {1})


def sized(operator, rows, columns, width=5):
    return operator.pinned({"rows": rows, "columns": columns, "pairs": 2 * columns, "width": width})


@pytest.fixture(scope="module")
def module():
    return build_operators(OPERATORS.values())


@pytest.mark.parametrize("name", OPERATORS)
def test_every_remainder_has_the_direct_calls_bits_and_no_stray_access(module, rng, name):
    operator = OPERATORS[name]
    cases = [sized(operator, rows, columns, 1 + columns % 7) for rows in (1, 3) for columns in COLUMNS]
    empty = [] if operator.op == "split" else [sized(operator, 0, 9)]
    check_fenced(module, [*cases, *empty, sized(operator, 2, 200, width=260)], rng)


def test_threads_share_rows_and_blocks(module, rng):
    dense = [operator for operator in OPERATORS.values() if not operator.inputs[0].strides]
    cases = [sized(operator, 601, 290, 2) for operator in OPERATORS.values()]
    check_fenced(module, cases + [sized(operator, 1, 17 * 8192 + 3, 2) for operator in dense], rng, threads=3)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("arm64-neon", ["clamp_f32", "hardswish_s8", "pool_s8", "add_u8", "tf_rows"]),
        ("armv7-neon", ["clamp_s8", "hardswish_f32", "split_f32", "pool_u8", "add_s8", "tf_scalar"]),
    ],
)
def test_arm_targets(rng, target, names):
    operators = [OPERATORS[name] for name in names]
    cases = [sized(operator, 3, columns) for operator in operators for columns in (1, 5, 15, 16, 33, 70, 300)]
    check_fenced(build_operators(operators, target), cases, rng, direct=False)


def test_invalid_run_time_values_give_a_status_and_write_nothing(module):
    some, ends = np.zeros(64, np.float32), [np.float32([end]) for end in (0, 1, 2, 2)]
    bad_dimensions = {
        "clamp_f32": [(-1, 4), (1, 0), (1, 302), (2**31 // 303 + 1, 4), (2**62, 4)],
        "hardswish_f32": [(2**16, 2**15), (2**32, 2**32), (0, 2**31)],
        "split_u8": [(2, 3), (0, 2), (2, 0)],
        "pool_s8": [(1, 0, 4), (1, 2**23, 1), (1, 1, 0)],
    }
    calls = [
        Invocation(f"net_{name}_run", [some], [some] * len(OPERATORS[name].outputs), dims)
        for name, values in bad_dimensions.items()
        for dims in values
    ]
    calls.append(Invocation("net_tf_rows_run", [some, some, *ends], [some] * 3, (2, 2)))
    toolchain = Toolchain.find(resolve_target("host"))
    harness = link_module(manifest_of(module), files_of(module)[0].parent, toolchain)
    statuses = [result.status for result in run_guarded(open_runner(toolchain), harness, calls)]
    assert statuses == [*[Status.BAD_DIMENSION] * (len(calls) - 1), Status.BAD_ARGUMENT]


def innermost_loops(assembly):
    """The text of each block that ends by jumping to its own start."""
    blocks = re.split(r"^(?=\.LBB\w+:)", assembly, flags=re.MULTILINE)[1:]
    return [block for block in blocks if re.search(rf"\s{re.escape(block.partition(':')[0])}$", block, re.MULTILINE)]


@pytest.mark.parametrize(
    ("name", "machine", "instruction", "least"),
    [
        ("clamp_f32", X86_AVX2, r"vmaxps.*%ymm", 4),
        ("clamp_u8", X86_AVX2, r"vpminub.*%ymm", 4),
        ("hardswish_f32", X86_AVX2, r"vmulps.*%ymm", 4),
        ("hardswish_s8", X86_AVX2, r"vpshufb.*%ymm", 16),
        ("split_u8", X86_AVX2, r"vmov\w+\s+%ymm", 4),
        ("pool_f32", X86_AVX2, r"vaddps.*%ymm", 8),
        ("pool_s8", X86_AVX2, r"vpaddw.*%ymm", 8),
        ("add_s8", X86_AVX2, r"vpmaddubsw.*%ymm", 6),
        ("add_s8", X86_SSE2, r"cvtps2dq", 4),
        ("tf_rows", X86_AVX2, r"vpaddd.*%ymm", 4),
        ("clamp_s8", ARM64_NEON, r"smin\s+v\d+\.16b", 4),
        ("add_u8", ARM64_NEON, r"fcvtns\s+v\d+\.4s", 4),
    ],
)
def test_the_hot_loop_is_vector_code(name, machine, instruction, least):
    kernel = max(function_of(OPERATORS[name], machine).calls, key=lambda call: most(call.steps)).kernel
    loops = innermost_loops(compile_kernel(kernel, "kernel", listings=True).assembly)
    assert max(len(re.findall(instruction, loop)) for loop in loops) >= least
