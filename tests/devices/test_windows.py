"""Windows modules under Wine: built by zig, and linked by MinGW and in MSVC's way."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.compiled import compile_graph
from support.functions import LARGE, add_ramp_twice, build_functions, ramp
from support.needs import SHARED
from support.windows import MINGW, NEEDS_WINE

import opkiln
from opkiln.cli import main
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops import functions
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.logic import Pow
from opkiln.targets.table import resolve_target

pytestmark = [NEEDS_WINE, pytest.mark.usefixtures("wine")]

WINDOWS = resolve_target("x86-64", system="windows")


def reloaded(module, folder):
    module.save(folder)
    return opkiln.load(folder, cc=MINGW)


@pytest.mark.parametrize("weights", ["embedded", "external"])
def test_a_module_runs_on_its_pool(weights, tmp_path):
    module = build_functions(lambda machine: [add_ramp_twice(machine, LARGE)], WINDOWS, weights=weights, profile=True)
    np.testing.assert_array_equal(reloaded(module, tmp_path)(ramp(LARGE), threads=3), 3 * ramp(LARGE))


@pytest.mark.needs("clang", "lld-link")
def test_msvcs_tools_take_the_header_the_archive_and_the_import_library(wine, tmp_path):
    build_functions(lambda machine: [add_ramp_twice(machine)], WINDOWS).save(tmp_path)
    cl = ["clang", "--driver-mode=cl", "/W4", "/WX", "/Zl", "/GS-", "/clang:-ffreestanding", "/I.", "/c"]
    for language in ("/TP", "/TC"):
        subprocess.run([*cl, language, "--", Path(__file__).with_name("msvc_user.c")], cwd=tmp_path, check=True)
    for library in ("libnet.a", "net.lib"):
        link = ["lld-link", "/WX", "/nodefaultlib", "/entry:start", "/subsystem:console", "/out:user.exe"]
        subprocess.run([*link, "msvc_user.obj", library], cwd=tmp_path, check=True)
        assert wine.start(tmp_path / "user.exe", b"", 60).status == 42


def test_the_universal_c_runtime_has_all_that_the_poorest_kernels_call(tmp_path):
    """The DLL is linked with nothing else. Halfway between two float16, rounding twice would give another result."""
    x = np.concatenate([np.linspace(0.05, 0.95, 13), [1 + 2.0**-11 + 2.0**-40, 0.5 + 3 * 2.0**-12 - 2.0**-40]])
    feeds = {dtype: x.astype(dtype) for dtype in ("float16", "float32", "float64")}
    graph = Graph([Tensor(name, x.shape, name) for name in feeds])
    half, single, double = graph.inputs
    from_library = map(functions.FromLibrary, "asinh atan cosh erfc expm1".split())  # noqa: SIM905
    both = [functions.Floor(), functions.Ceil(), functions.Round(), *from_library]
    results = [graph.add(op, tensor) for op in both for tensor in (single, double)]
    sine, cosine = (graph.add(op, double) for op in (functions.Sin(), functions.Cos()))
    results += [graph.add(Pow(), graph.add(functions.Abs(), sine), graph.add(functions.Exp(), cosine))]
    results += [
        graph.add(Cast("float32"), half),
        graph.add(Cast("float16"), single),
        graph.add(Cast("float16"), double),
    ]
    graph.outputs = {f"y{number}": result for number, result in enumerate(results)}
    found = reloaded(compile_graph(graph, resolve_target("x86-sse2", system="windows")), tmp_path).run(feeds)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_allclose(found[name], wanted, rtol=1e-6, err_msg=name)


@pytest.mark.shared
def test_a_quantized_model_gives_the_hosts_bits_and_is_verified_and_timed(tmp_path, capsys):
    case = SHARED / "models" / "tiny_kws_int8"
    with pytest.warns(UserWarning, match="open batch"):
        windows, here = (opkiln.build(case / "model.tflite", system=system) for system in ("windows", None))
    feeds = dict(np.load(case / "inputs.npz"))
    np.testing.assert_equal({**reloaded(windows, tmp_path).run(feeds)}, {**here.run(feeds)})

    (source := tmp_path / "ops.toml").write_text('format = 1\n[ops.sum]\nop = "quantized_add"\nshape = [4096]')
    assert main(["verify", str(source), "--cc", MINGW]) == 0
    assert "under Wine" in capsys.readouterr().out
    assert main(["bench", str(source), "--cc", MINGW, "--repeat", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)
