"""The real nvcc. Nothing here needs a GPU."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support.compiled import settings_for
from support.core_operators import function_of
from support.functions import build_functions
from support.gpu import build_graphs
from support.gpu_layers import layers
from support.random_graphs import Sketch

import opkiln
from opkiln.building import build_program
from opkiln.codegen.compiler import graph_program
from opkiln.codegen.importers.core import Clamp, GlobalAveragePool, QuantizedAdd
from opkiln.runtime.module import files_of
from opkiln.schedules.cuda import FAMILIES
from opkiln.targets import cuda
from opkiln.targets.table import resolve_target
from opkiln.targets.tools import run_tool

pytestmark = pytest.mark.needs("nvcc")

RELU = Clamp(name="relu", shape=("n",), min=0.0)
LAYERS = [
    "residual_float32",
    "deep_int8",
    "few_columns_int8",
    "depthwise_int8",
    "softmax_int8",
    "mean_int8",
    "separable_float32",
    "narrow_float32",
    "rounded_blocks_float32",
    "layer_norm_float32",
    "attention_float32",
    "other_types",
]


def build_relu(name, arch=None):
    return build_functions(lambda machine: [function_of(RELU, machine)], resolve_target("cuda", arch=arch), name=name)


@pytest.fixture(scope="module")
def entries():
    """The PTX of each kernel of a module that has every family, by the function that it is in."""
    settings, kept = settings_for(resolve_target("cuda", arch="sm_90")), {}
    quantized = {"input_scale": 0.5, "input_zero_point": 0, "output_scale": 0.2, "output_zero_point": 0}
    pool = GlobalAveragePool(name="pool", dtype="int8", shape=("n", 49, "c"), **quantized)
    compile_source, graphs = cuda.Nvcc.compile, layers()

    def program(machine):
        operators = [function_of(each, machine) for each in (RELU, pool, QuantizedAdd(name="add", shape=("n",)))]
        return operators + [replace(graph_program([graphs[n][0]], settings)(machine)[0], name=n) for n in LAYERS]

    def keep_text(nvcc, source):
        compiled = compile_source(nvcc, source)
        kept.update(source=source.read_text(), ptx=next(source.parent.glob("*.ptx")).read_text())
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda.Nvcc, "compile", keep_text)
        module = build_program(program, settings)
    ptx = dict(re.findall(r"\.entry \w+?_cuda\d+(\w+?_\d+)E(.*?)^}", kept["ptx"], re.DOTALL | re.MULTILINE))
    launchers = re.findall(r"^static int32_t function\d+\(.*?^}", kept["source"], re.DOTALL | re.MULTILINE)
    return {
        function.name: {symbol: ptx[symbol] for symbol in re.findall(r"launch\((\w+_\d+),", launcher)}
        for function, launcher in zip(module.functions, launchers, strict=True)
    }


def test_every_family_compiles_and_keeps_its_arrays_in_registers(entries):
    kernels = {symbol: text for function in entries.values() for symbol, text in function.items()}
    assert {f"cuda-{symbol.rpartition('_')[0].replace('_', '-')}" for symbol in kernels} == {f.name for f in FAMILIES}
    assert [symbol for symbol, text in kernels.items() if ".local" in text] == []


def test_the_instructions_that_speed_rests_on(entries):
    def has(function, pattern):
        return any(re.search(pattern, text) for text in entries[function].values())

    assert has("relu", r"ld\.global\.nc\.v4") and has("relu", r"st\.global\.v4")
    assert has("residual_float32", r"fma\.rn") and has("residual_float32", r"ld\.shared\.v4")
    assert has("few_columns_int8", "dp4a") and has("softmax_int8", r"shfl\.sync\.bfly")


def test_quantized_kernels_round_as_the_cpu_does(entries):
    """ptxas may still fuse a product and a sum unless they name their rounding."""
    text = "".join(
        ptx for name, kernels in entries.items() if "int8" in name or name == "pool" for ptx in kernels.values()
    )
    assert all(needed in text for needed in ("mul.rn.f32", "div.rn.f32", "cvt.rni.s32.f32"))
    assert not re.findall(r"fma\.|approx|\.ftz|\.full|(?:mul|add|sub)\.f32", text)


@pytest.fixture(scope="module")
def first():
    return build_relu("first")


def test_equal_builds_have_equal_bytes(first):
    again = build_relu("first")
    assert [path.read_bytes() for path in files_of(again)] == [path.read_bytes() for path in files_of(first)]


def test_the_library_needs_only_libc_and_exports_only_its_name(first):
    folder = files_of(first)[0].parent
    needed = re.findall(r"\(NEEDED\).*\[(.*?)[.-]", run_tool(["readelf", "--dynamic", folder / "libfirst.so"]))
    assert "libc" in needed and set(needed) <= {"libc", "libdl", "libm", "libpthread", "librt", "ld"}
    for options in (["--dynamic", folder / "libfirst.so"], ["--extern-only", folder / "libfirst.a"]):
        symbols = re.findall(r"^\w+ \w (.*)$", run_tool(["nm", "--defined-only", *options]), re.MULTILINE)
        assert "first_relu_run" in symbols and all(symbol.startswith("first_") for symbol in symbols)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others reach 4 GiB")
def test_the_hosts_twin_of_the_constants_lies_past_all_other_data():
    """Otherwise a module with over 1 GiB of them does not link."""
    s = Sketch()
    module = build_graphs({"dense": s.finish(s.dense(s.input(1, 256), 128))[0]}, resolve_target("cuda", arch="sm_90"))
    symbols = run_tool(["nm", "--numeric-sort", next(path for path in files_of(module) if path.suffix == ".so")])
    assert "device_constants" in re.findall(r"^\w+ [a-zA-Z] (?!_end$)(.*)$", symbols, re.MULTILINE)[-1]


def test_two_modules_link_into_one_c_program_and_say_why_they_cannot_run(first, tmp_path):
    first.save(tmp_path)
    build_relu("second", "sm_80").save(tmp_path)
    shutil.copy(Path(__file__).with_name("two_modules.c"), tmp_path)
    run_tool(["cc", "-std=c99", "-Wall", "-Werror", "-c", "two_modules.c"], tmp_path)
    run_tool([cuda.find_cuda_tool("nvcc", "to link"), "two_modules.o", "libfirst.a", "libsecond.a"], tmp_path)
    printed = subprocess.check_output([tmp_path / "a.out"], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, text=True)
    assert printed in (f"0 0\n1 {why}\n" for why in ("no NVIDIA driver is installed", "the NVIDIA driver finds no GPU"))


def test_no_nvcc(monkeypatch):
    real = shutil.which
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None if str(name).endswith("nvcc") else real(name))
    with pytest.raises(opkiln.Error, match=r"nvcc is needed .* install the CUDA toolkit"):
        build_relu("net")


@pytest.mark.parametrize("arch", ["sm_80,sm_90", " SM_90; sm_80 ", "9.0 8.0", ["sm_90", 80, "sm_80"]])
def test_ways_to_write_architectures(arch):
    assert cuda.parse_architectures(arch) == ("sm_80", "sm_90")
