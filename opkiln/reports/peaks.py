"""The most that one core or a GPU computes and moves, measured with opkiln's own kernels on their best behaviour."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.lowering.fusion import Fused
from opkiln.codegen.lowering.launches import OVERREAD_BYTES
from opkiln.codegen.lowering.memory import aligned
from opkiln.codegen.lowering.products import dot_input_types
from opkiln.codegen.program import Call, Function, Pointer
from opkiln.schedules.dtypes import DType
from opkiln.schedules.families import kernel_for
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.problems import Access, Elementwise, Epilogue, Product, Workload
from opkiln.targets.machines import Gpu, Machine
from opkiln.targets.runners import Timing
from opkiln.tuning.experiments import timed_calls
from opkiln.tuning.programs import ProgramBuilder
from opkiln.tuning_file.records import candidates_of

_PRODUCT = 96, 256, 48  # rows, depth and columns that most tiles divide, and whose operands stay in the cache
_MEMORY_BYTES = 64 << 20  # read, and as many written: more than one core's share of any cache
GPU_PRODUCT = 4096, 2048, 4096  # enough tiles to fill the largest GPU several times
GPU_CACHE_BYTES, GPU_MEMORY_BYTES = 8 << 20, 256 << 20  # twice the first fits the second cache of an A100 or H100
_TILES = 3  # of a product's likeliest candidates


@dataclass(frozen=True)
class Peaks:
    """Each for a second."""

    float_steps: float  # multiply-adds
    integer_steps: float
    cache_bytes: float  # read plus written by a copy within the second cache
    memory_bytes: float
    is_of_gpu: bool = False

    @property
    def scope(self) -> str:
        return "the GPU" if self.is_of_gpu else "one core"


def measure_peaks(builder: ProgramBuilder) -> Peaks:
    if isinstance(machine := builder.machine, Gpu):
        shape, integers, copied = GPU_PRODUCT, DType.int8, (GPU_CACHE_BYTES, GPU_MEMORY_BYTES)
    else:
        shape, integers = _PRODUCT, (*dot_input_types(machine), DType.int16)[0]
        copied = machine.l2_bytes // 4, _MEMORY_BYTES
    probes = [
        _products(machine, shape, DType.float32, DType.float32),
        _products(machine, shape, integers, DType.int8),
        *([_copy(machine, size)] for size in copied),
    ]
    builder.compile(call.kernel for probe in probes for call in timed_calls(probe))
    floats, whole, cache, memory = (_best_rate(probe, builder) for probe in probes)
    return Peaks(floats, whole, cache, memory, isinstance(machine, Gpu))


def _best_rate(probe: list[Function], builder: ProgramBuilder) -> float:
    """Of functions that do the same work: in bytes for a copy, else in steps."""
    with builder.experiment(probe, [{}] * len(probe)) as experiment:
        runs = experiment.run_trusted(Timing(rounds=25, round_seconds=0.001, warm_up_seconds=0.01))
    call = timed_calls(probe)[0]
    return (call.bytes_moved or call.kernel.workload.steps) / min(float(run.seconds.min()) for run in runs)


def _products(machine: Machine, shape: tuple[int, int, int], x_type: DType, w_type: DType) -> list[Function]:
    """A GPU multiplies floats in the precision that was allowed."""
    rows, depth, columns = shape
    precision = machine.precision if isinstance(machine, Gpu) and x_type.is_float else "f32"
    problem = Product(Access(x_type, (0, depth, 1)), (depth,), None, w_type, precision=precision)
    output = Access(DType.float32 if x_type.is_float else DType.int32, (0, columns, 1))
    default = kernel_for(Workload((1, rows, columns), problem, Epilogue(Fused(), (), output)), machine)
    functions = []
    for kernel in (replace(default, knobs=knobs) for knobs in candidates_of(default)[:_TILES]):
        weights = kernel.pack(np.zeros((1, depth, columns), w_type))
        x_bytes = rows * depth * x_type.bytes + OVERREAD_BYTES
        functions.append(_in_workspace(kernel, [x_bytes, weights.nbytes, 4 * math.prod(kernel.workload.shape)]))
    return functions


def _copy(machine: Machine, size: int) -> Function:
    floats = Access(DType.float32, (1,))
    kernel = kernel_for(Workload((size // 4,), Elementwise(), Epilogue(Fused(), (floats,), floats)), machine)
    return _in_workspace(kernel, [size, size], 2 * size)


def _in_workspace(kernel: Kernel, sizes: list[int], bytes_moved: int = 0) -> Function:
    """The operands hold whatever the workspace does, so nothing is sent to a device. One thread does all the work."""
    *offsets, end = itertools.accumulate(map(aligned, sizes), initial=0)
    pointers = tuple(Pointer("workspace", offset=offset) for offset in offsets)
    call = Call(
        ("peak",), kernel, pointers, kernel.tasks.count, grain=kernel.tasks.count, steps=0, bytes_moved=bytes_moved
    )
    return Function("", [], [], [call], workspace_bytes=end)
