"""What ptxas makes of the kernels of real layers, read from the SASS."""

import re
from dataclasses import replace
from importlib.metadata import distribution

import pytest
from support.attention import attention
from support.gpu import build_graphs
from support.random_graphs import Sketch

from opkiln.codegen.graph import Graph
from opkiln.targets import cuda
from opkiln.targets.table import resolve_target
from opkiln.targets.tools import run_tool

pytestmark = pytest.mark.needs("nvcc")


def machine_code(graphs, monkeypatch, **options):
    """Each kernel's SASS, by its name."""
    (nvdisasm,) = (file.locate() for file in distribution("nvidia-cuda-nvdisasm").files if file.stem == "nvdisasm")
    compile_source, listings = cuda.Nvcc.compile, []

    def keep_listing(nvcc, source):
        compiled = compile_source(nvcc, source)
        listings.append(run_tool([nvdisasm, "--print-code", next(source.parent.glob("*.cubin"))]))
        return compiled

    monkeypatch.setattr(cuda.Nvcc, "compile", keep_listing)
    build_graphs(graphs, resolve_target("cuda", **options))
    return dict(re.findall(r"^\.text\.\w+?_cuda\d+(\w+?_\d+)E\w*:(.*?)^//-", listings[0] + "\n//-", re.M | re.S))


def spilling(kernels):
    return [name for name, code in kernels.items() if re.search(r"\b(STL|LDL)\b", code)]


def layer(dtype, *image, outputs, size=1):
    """Without values, which take long at these sizes."""
    s = Sketch(dtype)
    graph, _ = s.finish(s.conv(s.input(1, size, size, image[-1]), outputs, size))
    (x,), (node,) = graph.inputs, graph.nodes
    large = Graph([x := replace(x, shape=image)])
    y = replace(node.output, shape=node.op.infer(x, *node.inputs[1:]).shape)
    large.outputs = {"y": large.add(node.op, x, *node.inputs[1:], like=y)}
    return large


@pytest.mark.parametrize(
    ("arch", "precision", "instruction"),
    [
        ("sm_80", "tf32", "HMMA.1688.F32.TF32"),
        ("sm_90", "f16", "HMMA.16816.F32 "),
        ("sm_90", "bf16", "HMMA.16816.F32.BF16"),
        ("sm_80", "f32", "IMMA.16832.S8.S8"),
    ],
)
def test_products_use_tensor_cores_and_spill_nothing(monkeypatch, arch, precision, instruction):
    dtype = "int8" if precision == "f32" else "float32"
    graphs = {
        "large": layer(dtype, 32, 30, 30, 128, outputs=256, size=3),
        "small": layer(dtype, 1, 7, 7, 512, outputs=128),
    }
    kernels = machine_code(graphs, monkeypatch, arch=arch, precision=precision)
    products = [code for name, code in kernels.items() if name.startswith("tensor_cores")]
    assert len(products) >= 2 and any("LDGSTS.E.BYPASS.128" in code for code in products)
    assert all(instruction in code and "LDSM" in code for code in products)
    assert spilling(kernels) == []


@pytest.mark.parametrize(("precision", "instruction"), [("f32", "FFMA"), ("f16", "HMMA.16816.F32 ")])
def test_attention_spills_nothing(monkeypatch, precision, instruction):
    graphs = {
        "encoder": attention(512, 512, 128, 128, "padding", batch=8),
        "token": attention(1, 999, 64, 64, "causal"),
    }
    kernels = machine_code(graphs, monkeypatch, arch="sm_90", precision=precision)
    assert any(instruction in code and "LDGSTS.E.BYPASS.128" in code for code in kernels.values())
    assert spilling(kernels) == []
