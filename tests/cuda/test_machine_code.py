"""What ptxas makes of the kernels of real layers, read from the SASS."""

import re
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest
from support.attention import attention
from support.gpu import build_graphs
from support.narrow_weights import narrow_product
from support.random_graphs import Sketch

from opkiln.codegen.graph import Calling, Graph
from opkiln.targets import cuda
from opkiln.targets.table import resolve_target
from opkiln.targets.tools import run_tool

pytestmark = pytest.mark.needs("nvcc")


def layer(dtype, *image, outputs, size=1):
    """Without values, which take long at these sizes."""
    s = Sketch(dtype)
    graph, _ = s.finish(s.conv(s.input(1, size, size, image[-1]), outputs, size))
    (x,), (node,) = graph.inputs, graph.nodes
    large = Graph([x := replace(x, shape=image)])
    large.outputs = {"y": large.add(node.op, x, *node.inputs[1:], like=node.output)}
    return large


def rounded(graph, precision):
    return replace(graph, calling=Calling(precision=precision))


LARGE = {"outputs": 256, "size": 3}
WIDE_COPY, MATRIX_LOAD = "LDGSTS.E.BYPASS.128", "LDSM.16.M88.4"
CASES = {
    "int8": (layer("int8", 32, 30, 30, 128, **LARGE), ["IMMA.16832.S8.S8", WIDE_COPY, MATRIX_LOAD]),
    "tf32": (
        rounded(layer("float32", 32, 30, 30, 64, **LARGE), "tf32"),
        ["HMMA.1688.F32.TF32", WIDE_COPY, MATRIX_LOAD],
    ),
    "bf16": (rounded(layer("float32", 1, 7, 7, 512, outputs=128), "bf16"), ["HMMA.16816.F32.BF16", WIDE_COPY]),
    "attention": (attention(512, 512, 128, 128, "padding", batch=8), ["FFMA", WIDE_COPY]),
    "attention_f16": (rounded(attention(512, 512, 64, 64, batch=8), "f16"), ["HMMA.16816.F32 ", MATRIX_LOAD]),
    "token": (attention(1, 999, 64, 64, "causal"), ["LDG.E.128", "SHFL.BFLY"]),
    "levels": (narrow_product(np.random.default_rng(0), "4 bits", 1, 1024, 512), ["LDG.E.128", "LOP3", "FFMA"]),
}


@pytest.fixture(scope="module")
def machine_code():
    """For each case the SASS of its kernels, by their names."""
    (nvdisasm,) = (file.locate() for file in distribution("nvidia-cuda-nvdisasm").files if file.stem == "nvdisasm")
    compile_source, kept = cuda.Nvcc.compile, {}

    def keep_listing(nvcc, source):
        compiled = compile_source(nvcc, source)
        kept["sass"] = run_tool([nvdisasm, "--print-code", next(source.parent.glob("*.cubin"))]) + "\n//-"
        kept["source"] = source.read_text()
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda.Nvcc, "compile", keep_listing)
        build_graphs({name: graph for name, (graph, _) in CASES.items()}, resolve_target("cuda", arch="sm_90"))
    code = dict(re.findall(r"^\.text\.\w+?_cuda\d+(\w+?_\d+)E\w*:(.*?)^//-", kept["sass"], re.M | re.S))
    launchers = re.findall(r"^static int32_t function\d+\(.*?^}", kept["source"], re.M | re.S)
    return {
        name: {symbol: code[symbol] for symbol in re.findall(r"launch\((\w+_\d+),", launcher)}
        for name, launcher in zip(CASES, launchers, strict=True)
    }


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_has_its_instructions_and_none_spills(machine_code, name):
    kernels, (_, instructions) = machine_code[name], CASES[name]
    assert any(all(instruction in code for instruction in instructions) for code in kernels.values())
    assert [symbol for symbol, code in kernels.items() if re.search(r"\b(STL|LDL)\b", code)] == []


def test_levels_are_decoded_without_conversions(machine_code):
    assert not any("I2F" in code for code in machine_code["levels"].values())
