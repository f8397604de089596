"""Gives `opkiln tune` and TVM's stock MetaSchedule the same time on three float kernels, and races what they find.

Each tuner runs as a process of its own with every core, and its start-up counts. The results run on one thread. Both
may repack the weights for free. It needs `pip install 'opkiln[metaschedule]'`.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TVM_NUM_THREADS"] = "1"  # read when TVM starts

import numpy as np
import onnx
import psutil
import tvm
from onnx import TensorProto, helper, numpy_helper
from tvm import s_tir, te, tirx
from tvm.s_tir import meta_schedule

import opkiln
from opkiln.checking.timing import take_turns
from opkiln.runtime.arguments import bind, new_array
from opkiln.runtime.module import executor_of
from opkiln.runtime.native import NativeLibrary
from opkiln.targets.host import host_processor
from opkiln.targets.table import resolve_target
from opkiln.tuning_file.records import CHOSEN, read_records

TRIALS_PER_BATCH = 32  # MetaSchedule records nothing until a batch ends, and its usual 64 can outlast a short budget
BUILD_TIMEOUT = 600  # its workers start anew for each batch, which can take longer than the usual 30 s


@dataclass(frozen=True)
class Convolution:
    """Channels last, stride 1 and no padding."""

    side: int  # of the output
    inputs: int
    outputs: int
    window: int
    is_depthwise: bool = False

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (1, self.side + self.window - 1, self.side + self.window - 1, self.inputs)

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.window, self.window, 1 if self.is_depthwise else self.inputs, self.outputs)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (1, self.side, self.side, self.outputs)

    def model(self, weights: np.ndarray) -> onnx.ModelProto:
        nodes = [
            helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
            helper.make_node("Conv", ["planes", "w"], ["sums"], group=self.inputs if self.is_depthwise else 1),
            helper.make_node("Transpose", ["sums"], ["y"], perm=[0, 2, 3, 1]),
        ]
        x, y = (
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
            for n, s in (("x", self.x_shape), ("y", self.y_shape))
        )
        graph = helper.make_graph(
            nodes, "kernel", [x], [y], [numpy_helper.from_array(weights.transpose(3, 2, 0, 1), "w")]
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])

    def function(self) -> Any:
        x, w = te.placeholder(self.x_shape, name="x"), te.placeholder(self.w_shape, name="w")
        i, j, k = (te.reduce_axis((0, extent), name) for extent, name in zip(self.w_shape, "ijk", strict=False))

        def total(image: Any, row: Any, column: Any, c: Any) -> Any:
            return te.sum(x[image, row + i, column + j, c if self.is_depthwise else k] * w[i, j, k, c], axis=[i, j, k])

        y = te.compute(self.y_shape, total, "y")
        return te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1])


KERNELS = {
    "pointwise": Convolution(14, 384, 96, 1),
    "depthwise": Convolution(56, 96, 96, 3, is_depthwise=True),
    "dense": Convolution(28, 32, 64, 3),
}


def tvm_target() -> Any:
    """The instructions that opkiln uses here."""
    cpu = resolve_target("host").cpus[0]
    features = [f"+{name}" for name in cpu.features]
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": cpu.triple, "mcpu": cpu.core, "mattr": features, "num-cores": 1}
    )


def search_until_killed(name: str, folder: str) -> None:
    cores = len(os.sched_getaffinity(0))
    builder = meta_schedule.builder.LocalBuilder(max_workers=cores, timeout_sec=BUILD_TIMEOUT)
    meta_schedule.tune_tir(
        KERNELS[name].function(),
        tvm_target(),
        folder,
        max_trials_global=10**9,
        num_trials_per_iter=TRIALS_PER_BATCH,
        builder=builder,
        num_tuning_cores=cores,
        seed=0,
    )


def tuned_by_metaschedule(name: str, seconds: float, folder: Path) -> tuple[Any, int]:
    """Its best schedule, or None if it has measured none, and the number of its trials."""
    log = folder / "search.log"
    with log.open("w") as output:
        search = psutil.Popen([sys.executable, __file__, name, "--search", folder], stdout=output, stderr=output)
    try:
        search.wait(seconds)
        raise SystemExit(f"MetaSchedule ended early:\n{log.read_text()}")
    except psutil.TimeoutExpired:
        pass
    finally:
        with suppress(psutil.NoSuchProcess):
            search.suspend()  # so that it starts no new worker
            for process in (*search.children(recursive=True), search):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    return meta_schedule.tir_integration.compile_tir(database, KERNELS[name].function(), tvm_target()), len(database)


def tvm_call(schedule: Any, x: np.ndarray, w: np.ndarray, expected: np.ndarray) -> Callable[[], object]:
    """It is checked with its repacking of the weights, and timed without."""
    tensors = [tvm.runtime.tensor(array) for array in (x, w, np.zeros_like(expected))]
    tirx.build(schedule.mod, target=tvm_target())["main"](*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), expected, atol=1e-3)
    bare = s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(schedule.mod)
    packed = meta_schedule.arg_info.ArgInfo.from_prim_func(bare["main"])[1]
    tensors[1] = tvm.runtime.tensor(np.resize(w, tuple(map(int, packed.shape))))
    return partial(tirx.build(bare, target=tvm_target())["main"], *tensors)


def opkiln_call(module: opkiln.Module, x: np.ndarray, expected: np.ndarray, stack: ExitStack) -> Callable[[], object]:
    np.testing.assert_allclose(module(x), expected, atol=1e-3)
    (signature,), library = module.functions, executor_of(module)
    assert isinstance(library, NativeLibrary)
    aligned = new_array(signature.inputs[0], {})  # as TVM's tensors are
    aligned[...] = x
    return stack.enter_context(library.prepared(signature, bind(signature, {"x": aligned}), 1))


def compare(name: str, seconds: float, folder: Path) -> list[str]:
    kernel, rng = KERNELS[name], np.random.default_rng(0)
    x, w = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in (kernel.x_shape, kernel.w_shape))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), kernel.w_shape[:2], (1, 2))
    expected = np.einsum("nhwcij,ijkc->nhwc" if kernel.is_depthwise else "nhwkij,ijkc->nhwc", windows, w).astype(
        x.dtype
    )

    model, tuning = folder / "kernel.onnx", folder / "tuning.jsonl"
    onnx.save(kernel.model(w), model)
    command = [sys.executable, "-m", "opkiln", "tune", str(model), "--seconds", str(seconds), "-o", str(tuning)]
    subprocess.run(command, stdout=sys.stderr, check=True)
    our_trials = sum(record.result != CHOSEN for record in read_records(tuning, print))
    schedule, their_trials = tuned_by_metaschedule(name, seconds, folder)
    with ExitStack() as stack:
        modules = {"default": opkiln.build(model), "tuned": opkiln.build(model, tuning=tuning)}
        calls = {engine: opkiln_call(module, x, expected, stack) for engine, module in modules.items()}
        if schedule:
            calls["theirs"] = tvm_call(schedule, x, w, expected)
        medians = {engine: times.median * 1e6 for engine, times in take_turns(calls).items()}
    default, tuned, theirs = (medians.get(engine, math.nan) for engine in ("default", "tuned", "theirs"))
    shape = f"{name} {kernel.window}x{kernel.window}, {kernel.side}x{kernel.side}, {kernel.inputs} to {kernel.outputs}"
    versus = [f"{theirs:,.1f}", str(their_trials), f"{theirs / tuned:.2f}x"] if schedule else ["no result", "0", "-"]
    return [shape, f"{default:,.1f}", f"{tuned:,.1f}", str(our_trials), *versus]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"of {', '.join(KERNELS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=120, help="for each tuner and kernel (default: %(default)s)")
    parser.add_argument("--search", metavar="FOLDER", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"there is no kernel {unknown.pop()!r}; choose from {', '.join(KERNELS)}")
    if options.search:
        search_until_killed(options.kernels[0], options.search)
        return
    print(f"{host_processor().name}, {len(os.sched_getaffinity(0))} cores, up to {options.seconds:g} s of tuning\n")
    print("| Kernel | Default us | Tuned us | Trials | MetaSchedule us | Its trials | MetaSchedule over tuned |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |", flush=True)
    for name in options.kernels or KERNELS:
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            print(f"| {' | '.join(compare(name, options.seconds, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
