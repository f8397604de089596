"""RAM, flash and executed instructions of int8 TFLite models on the Cortex-M targets, under QEMU.

    pip install tflite-micro
    python benchmarks/microcontrollers.py MODELS/person_detect MODELS/tiny_*_int8

Each folder has model.tflite and inputs.npz. RAM stands beside TFLite Micro's arena, as its Python package records it.
No registry has CMSIS-NN, so instructions stand beside microcontrollers.c: plain loops, compiled by -O3 for each
convolution and matrix product, and checked against the reference. The baseline's other layers count as free.
The exit status is 1 unless each model needs less RAM than the arena, and at most its weights plus 40 KiB of flash.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from opkiln.building import build_source
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.passes import optimize
from opkiln.codegen.settings import Settings, ignore
from opkiln.reports.columns import in_columns
from opkiln.reports.inspection import multiply_adds
from opkiln.runtime.arguments import bind
from opkiln.runtime.executors import harness_call, link_module
from opkiln.runtime.module import files_of, manifest_of
from opkiln.targets import runners
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

MOST_FLASH_BESIDE_WEIGHTS = 40 << 10
_ARENA = """
import sys
from tflite_micro.python.tflite_micro import runtime
runtime.Interpreter.from_file(sys.argv[1], arena_size=1 << 24).print_allocations()
"""


def arena_bytes(model):
    """It is printed by C++, so it needs a process of its own."""
    done = subprocess.run([sys.executable, "-c", _ARENA, model], capture_output=True, text=True)
    if not (found := re.search(r"Arena allocation total (\d+)", done.stdout + done.stderr)):
        sys.exit(f"TFLite Micro did not measure {model}; is it installed (pip install tflite-micro)?\n{done.stderr}")
    return int(found[1])


def plain_instructions(node, x, toolchain, folder):
    """Of one product, which for a matrix is a pointwise convolution."""
    (source, w, bias), y = node.inputs, node.output
    op, weights = (node.op, w.data) if isinstance(node.op, Conv) else (Conv(), w.data.T[:, None, None])
    image, result = (((1, 1, *each.shape)[-3:]) for each in (source, y))
    names = "X_ROWS X_COLUMNS ROWS COLUMNS OUTPUTS HEIGHT WIDTH DEPTH GROUPS DOWN ACROSS TOP LEFT X_ZERO Y_ZERO"
    values = (*image[:2], *result[:2], *weights.shape, op.groups, *op.sliding.strides)
    values += (*(pads[0] for pads in op.sliding.pads), source.quant.zero_point, y.quant.zero_point)
    macros = [f"-D{name}=({value})" for name, value in zip(names.split(), values, strict=True)]
    code = toolchain.compile(Path(__file__).with_suffix(".c"), folder / "plain.o", ["-O3", *macros])
    entry = runners.Entry("plain_run", "plain_workspace_bytes", "plain_supported", buffers=5, dims=0)
    harness, runner = runners.link_harness(toolchain, [code], [entry], folder), runners.open_runner(toolchain)
    scales = np.broadcast_to(node.op.multiplier(node), weights.shape[:1])
    inputs = [np.ascontiguousarray(each) for each in (x, weights, bias.data, scales)]
    call = runners.Invocation(entry.symbol, inputs, [np.empty(y.shape, y.dtype)])
    result, usage = runner.measure(harness, call)
    np.testing.assert_array_equal(result.outputs[0], node.op.reference(node, x, w.data, bias.data))
    return usage.instructions


def measured(case, target, folder):
    graph = read_model(case / "model.tflite", SizeRequest(), ignore).functions[0]
    feeds, toolchain = dict(np.load(case / "inputs.npz")), Toolchain.find(resolve_target(target))
    module = build_source(case / "model.tflite", SizeRequest(), Settings("net", resolve_target(target)), ignore)
    manifest, optimized = manifest_of(module), optimize(graph)
    signature, harness = manifest.function(None), link_module(manifest, files_of(module)[0].parent, toolchain)
    result, usage = runners.open_runner(toolchain).measure(harness, harness_call(signature, bind(signature, feeds)))
    values = optimized.evaluate(feeds)
    for output, tensor in zip(result.outputs, optimized.outputs.values(), strict=True):
        np.testing.assert_array_equal(output, values[tensor])
    products = (node for node in optimized.nodes if isinstance(node.op, Conv | MatMul))
    plain = sum(plain_instructions(node, values[node.inputs[0]], toolchain, folder) for node in products)
    weights = sum(x.nbytes for x in {x for node in graph.nodes for x in node.inputs if x.data is not None})
    return manifest.footprint, weights, usage.instructions, multiply_adds(graph), plain


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--targets", nargs="+", default=["cortex-m4", "cortex-m55"])
    options, fits = parser.parse_args(), True
    rows = [("MODEL", "TARGET", "RAM", "ARENA", "FLASH", "OVER WEIGHTS", "INSTRUCTIONS", "A MULTIPLY-ADD", "PLAIN C")]
    for case in options.cases:
        arena = arena_bytes(case / "model.tflite")
        for target in options.targets:
            with tempfile.TemporaryDirectory() as folder:
                footprint, weights, instructions, products, plain = measured(case, target, Path(folder))
            over = footprint.flash_bytes - weights
            fits &= footprint.ram_bytes < arena and over <= MOST_FLASH_BESIDE_WEIGHTS
            sizes = (f"{each:,}" for each in (footprint.ram_bytes, arena, footprint.flash_bytes, over, instructions))
            rows.append((case.name, target, *sizes, f"{instructions / products:.2f}", f"{plain / instructions:.1f}x"))
    print(*in_columns(rows), sep="\n")
    return 0 if fits else 1


if __name__ == "__main__":
    sys.exit(main())
