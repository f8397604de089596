"""Models the inner loops of Arm kernels with llvm-mca. Nothing is run, and every load is taken to hit the first cache.

A share is the loop's multiply-adds a cycle, over what the same scheduling model gives for nothing but multiply-adds.
"""

import argparse
import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.window import WindowTiles
from opkiln.schedules.kernel import Kernel
from opkiln.targets.table import resolve_target
from opkiln.targets.tools import find_tool, run_tool

# LLVM describes the Cortex-A76 with its tables for the A57. Neoverse N1 has the A76's pipeline, and tables of its own.
MODELS = {"cortex-a53": "cortex-a53", "cortex-a55": "cortex-a55", "cortex-a76": "neoverse-n1"}
# What the target `arm64` picks on each.
VARIANTS = {"cortex-a53": "arm64-neon", "cortex-a55": "arm64-dotprod", "cortex-a76": "arm64-dotprod"}
ITERATIONS = 100


@dataclass(frozen=True)
class Layer:
    label: str
    target: str | None  # or else the core's own variant
    dtype: str
    instruction: str
    depthwise: bool = False

    def graph(self) -> Graph:
        """A layer from the middle of a MobileNet."""
        quant, channels = None if self.dtype == "float32" else Quant.of(0.1, 0), 192
        x = Tensor("x", (1, 28, 28, channels), self.dtype, quant)
        op = Conv(Sliding(pads=((1, 1), (1, 1))), channels) if self.depthwise else Conv()
        weights = np.ones((channels, 3, 3, 1) if self.depthwise else (channels, 1, 1, channels))
        graph = Graph([x])
        graph.outputs["y"] = graph.add(op, x, constant(weights, self.dtype, quant=quant))
        return graph


LAYERS = [
    Layer("float32 product", None, "float32", "fmla"),
    Layer("int8 product", "arm64-neon", "int8", "smlal"),
    Layer("int8 product", "arm64-dotprod", "int8", "sdot"),
    Layer("float32 depthwise 3x3", None, "float32", "fmla", depthwise=True),
    Layer("int8 depthwise 3x3", None, "int8", "smlal", depthwise=True),
]


@cache
def inner_loop(layer: Layer, target: str, core: str | None) -> list[str]:
    """Of the loops without another inside, the one with the most multiply-adds."""
    kernels: list[Kernel] = []
    lower(layer.graph(), resolve_target(target, core).cpus[0], kernels.append)
    (kernel,) = (kernel for kernel in kernels if kernel.family in (ProductTiles, WindowTiles))
    assembly = compile_kernel(kernel, "kernel", listings=True).assembly
    loops = re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?.*\1\n)", assembly, re.MULTILINE)
    body = max((body for _, body in loops), key=lambda body: body.count(layer.instruction))
    return [line.strip() for line in body.splitlines() if re.match(r"\t[a-z]", line)]


def rate(mca: str, model: str, loop: list[str], instruction: str) -> float:
    """How many of that instruction the loop runs in a cycle."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "loop.s")).write_text("\n".join(loop) + "\n", encoding="ascii")
        report = run_tool([mca, "-mtriple=aarch64", f"-mcpu={model}", f"-iterations={ITERATIONS}", source])
    cycles = int(report.partition("Total Cycles:")[2].split()[0])
    return ITERATIONS * sum(line.startswith(instruction) for line in loop) / cycles


def alone(loop: list[str], instruction: str) -> list[str]:
    """The loop's multiply-add, into so many registers that none waits for another."""
    pattern = re.sub(r"v\d+", "v0", next(line for line in loop if line.startswith(instruction)))
    return [pattern.replace("v0", f"v{register}", 1) for register in range(1, 32)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", help="the llvm-mca to use; LLVM 17 or later, which has tables for Neoverse N1")
    newest = [f"llvm-mca-{version}" for version in range(22, 16, -1)]
    mca = parser.parse_args().mca or find_tool(newest, "llvm-19", "to model Arm cores")
    version = re.findall(r"LLVM version \S+", run_tool([mca, "--version"]))[0]
    print(f"Modelled, not measured: llvm-mca of {version}. Shares of the model's multiply-add peak.\n")
    print("| Layer | Target | Core (model) | Peak a cycle | Default build | With `--cpu` | Spills |")
    print("| --- " * 7 + "|")
    for layer in LAYERS:
        instruction = layer.instruction
        for core, model in MODELS.items():
            if (core, instruction) == ("cortex-a53", "sdot"):  # which it lacks
                continue
            target = layer.target or VARIANTS[core]
            loops = [inner_loop(layer, target, named) for named in (None, core)]
            peak = rate(mca, model, alone(loops[0], instruction), instruction)
            shares = [f"{rate(mca, model, loop, instruction) / peak:.0%}" for loop in loops]
            spills = sum("[sp" in line for loop in loops for line in loop)
            cells = [layer.label, target, f"{core} ({model})", f"{peak:.0f} `{instruction}`", *shares]
            print(f"| {' | '.join(cells)} | {spills} |")


if __name__ == "__main__":
    main()
