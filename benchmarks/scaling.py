"""Shows how time and memory, to build and to run, grow at ten times the batch, the pixels or the layers.

The network is a stack of inverted residual blocks. Each figure is a ratio to the smallest network's.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import opkiln
from opkiln.checking.timing import take_turns

NARROW, WIDE = 24, 96
# The batch, the image's height and width, and the blocks.
SIZES = {"base": (1, 56, 56, 8), "batch": (10, 56, 56, 8), "pixels": (1, 140, 224, 8), "layers": (1, 56, 56, 80)}


def network(shape: tuple[int, ...], blocks: int) -> onnx.ModelProto:
    rng, nodes, weights = np.random.default_rng(0), [], []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, outputs: int, inputs: int, side: int, groups: int = 1) -> str:
        values = rng.normal(0, 0.5 / side / inputs**0.5, (outputs, inputs, side, side)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return node("Conv", x, weights[-1].name, group=groups, pads=[side // 2] * 4)

    x = "x"
    for _ in range(blocks):
        wide = node("Relu", conv(node("Relu", conv(x, WIDE, NARROW, 1)), WIDE, 1, 3, WIDE))
        x = node("Add", x, conv(wide, NARROW, WIDE, 1))
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("x", x))
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def built(folder: Path, batch: int, height: int, width: int, blocks: int) -> tuple[list[float], Callable[[], object]]:
    """The build's time and peak memory and the workspace, and a call that runs the module."""
    shape = (batch, NARROW, height, width)
    folder.mkdir()
    onnx.save(network(shape, blocks), model := folder / "net.onnx")
    started = time.perf_counter()
    command = [sys.executable, "-m", "opkiln", "build", str(model), "-o", str(folder)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit("the build failed")
    module = opkiln.load(folder)
    return [seconds, usage.ru_maxrss, module.functions[0].workspace_bytes], partial(module, np.ones(shape, np.float32))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        builds = {name: built(Path(folder, name), *size) for name, size in SIZES.items()}
        times = take_turns({name: call for name, (_, call) in builds.items()})
    costs = {name: np.array([*figures, times[name].median]) for name, (figures, _) in builds.items()}
    base = costs.pop("base")
    print("| Ten times the | Build time | Build memory | Workspace | Run time |\n| --- | ---: | ---: | ---: | ---: |")
    for name, figures in costs.items():
        print(f"| {name} | {' | '.join(f'{ratio:.1f}' for ratio in figures / base)} |")


if __name__ == "__main__":
    main()
