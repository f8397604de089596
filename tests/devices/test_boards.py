"""Modules for microcontrollers: the commands, their footprint, QEMU's boards and the firmware example."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.compiled import compile_graph, run_compiled
from support.layers import BYTES, matrix_product
from support.needs import SHARED
from support.random_graphs import assert_same_outputs
from support.sweeps import feeds_for

import opkiln
from opkiln.cli import main
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import InvalidArgument, MissingTool
from opkiln.runtime.arguments import bind
from opkiln.runtime.executors import harness_call, link_module
from opkiln.runtime.module import files_of, manifest_of
from opkiln.targets import runners
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

FIRMWARE = Path(__file__).parents[2] / "examples/firmware"
PACKAGE = Path(opkiln.__file__).with_name("cmake")


def shell(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shell(sys.executable, FIRMWARE / "make_model.py", path := tmp_path_factory.mktemp("model") / "stripes.onnx")
    return path


def product():
    rng = np.random.default_rng(0)
    graph = matrix_product(rng, 3, 20, 5, BYTES)
    return graph, feeds_for(rng, graph)


@pytest.mark.needs("cmake", "make", "cortex-m55", "arm-none-eabi-gcc")
def test_the_firmware_builds_with_cmake_and_runs(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(model, project := shutil.copytree(FIRMWARE, tmp_path / "firmware", ignore=lambda *_: ["build"]))
    options = (f"-Dopkiln_DIR={PACKAGE}", "-DCMAKE_TOOLCHAIN_FILE=cortex-m.cmake", "-DCORE=cortex-m55")
    shell("cmake", "-B", "build", *options, "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--fatal-warnings", cwd=project)
    assert "built stripes for cortex-m55" in shell("cmake", "--build", "build", cwd=project)
    qemu = ("qemu-system-arm", "-machine", "mps3-an547", "-display", "none", "-semihosting")
    assert shell(*qemu, "-kernel", project / "build/firmware") == "vertical\nhorizontal\n"


@pytest.mark.needs("cortex-m4", "arm-none-eabi-size")
def test_inspect_states_what_build_makes_and_ram_holds_it_to_that(model, tmp_path, capsys):
    assert main(["inspect", str(model), "--target", "cortex-m4", "--json"]) == 0
    footprint = json.loads(capsys.readouterr().out)["functions"][0]["footprint"]
    assert footprint["tensor_bytes"] == 32 * 32 + 2

    def build(ram):
        status = main(["build", str(model), "--target", "cortex-m4", "--ram", str(ram), "-o", str(tmp_path / "out")])
        return status, "".join(capsys.readouterr())

    status, printed = build(footprint["ram_bytes"] - 1)
    assert status == 2 and re.search(r"the layer '(slopes|voted)'.* does not fit", printed)
    assert not (tmp_path / "out").exists()
    status, printed = build(footprint["ram_bytes"])
    assert status == 0 and f"RAM {footprint['ram_bytes']:,} bytes" in printed
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["libstripes.a", "stripes.h", "stripes.json"]
    text, data, zeroed = shell("arm-none-eabi-size", tmp_path / "out/libstripes.a").splitlines()[1].split()[:3]
    assert (int(text), int(data), int(zeroed)) == (footprint["flash_bytes"], 0, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ram", "64K"], "--ram is for a microcontroller"),
        (["--target", "cortex-m4", "--profile"], "--profile needs a clock"),
        (["--target", "cortex-m4", "--library", "shared"], "has no shared library"),
        (["--target", "cortex-m4", "--cpu", "cortex-m0"], "is no armv7e-m core"),
        (["--target", "cortex-m4", "--cpu", "cortex-a53"], "is no armv7e-m core"),
        (["--target", "cortex-m4", "--cc", "arm-linux-gnueabihf-gcc"], "does not build armv7e-m code"),
        (["--target", "cortex-m55", "--cc", "arm-none-eabi-gcc"], "such as arm-none-eabi-gcc -mcpu=cortex-m55"),
    ],
)
@pytest.mark.needs("arm-none-eabi-gcc", "armv7-neon")
def test_flags_that_do_not_fit_are_refused(flags, message, model, tmp_path, capsys):
    assert main(["build", str(model), *flags, "-o", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.needs("cortex-m4")
@pytest.mark.parametrize("core", ["cortex-m7", "cortex-m33"])
def test_other_cores_run_on_their_own_boards(core):
    graph, feeds = product()
    found = run_compiled(graph, feeds, resolve_target("cortex-m4", core))
    np.testing.assert_array_equal(found["y"], graph.reference(feeds)["y"])


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_the_cross_extra_is_enough_and_the_emulator_is_named(target, tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    (graph, feeds), qemu = product(), shutil.which("qemu-system-arm")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    module = compile_graph(graph, target)
    with pytest.raises(MissingTool, match="apt install qemu-system-arm"):
        module.run(feeds)
    (tmp_path / "qemu-system-arm").symlink_to(qemu)
    np.testing.assert_array_equal(module.run(feeds)["y"], graph.reference(feeds)["y"])
    with pytest.raises(InvalidArgument, match="one thread"):
        module.run(feeds, threads=2)


@pytest.mark.needs("cortex-m4")
def test_the_board_reports_faults_and_counts_instructions(tmp_path):
    bodies = {
        "counts": 'int n = 50000; __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(n) : : "cc");',
        "overruns": "y[1] = 0;",
        "scribbles": "x[0]++;",
        "traps": "__builtin_trap();",
        "hangs": "for (;;);",
    }
    functions = (f"int {name}(char *x, char *y) {{ {body} return 0; }}" for name, body in bodies.items())
    (tmp_path / "code.c").write_text(
        "\n".join(["int none(void) { return 0; } int yes(void) { return 1; }", *functions])
    )
    toolchain = Toolchain.find(resolve_target("cortex-m4"))
    entries = [runners.Entry(name, "none", "yes", 2, 0) for name in bodies]
    code = toolchain.compile(tmp_path / "code.c", tmp_path / "code.o")
    harness, runner = runners.link_harness(toolchain, [code], entries, tmp_path), runners.open_runner(toolchain)
    calls = {name: runners.Invocation(name, [np.zeros(1, np.int8)], [np.zeros(1, np.int8)]) for name in bodies}
    assert 100_000 <= runner.measure(harness, calls["counts"])[1].instructions <= 100_100
    for name, message in {"overruns": "outside its argument 1", "scribbles": "to input 0", "traps": "fault"}.items():
        with pytest.raises(runners.Crashed, match=f"{name} crashed .*{message}"):
            runner.run(harness, [calls["counts"], calls[name]])
    with pytest.raises(runners.TimedOut):
        runner.run(harness, [calls["hangs"]], time_limit=0.2)


@pytest.mark.shared
@pytest.mark.filterwarnings("ignore::UserWarning")  # notes on what was assumed
@pytest.mark.parametrize(("target", "name"), [("cortex-m4", "person_detect"), ("cortex-m55", "tiny_kws_int8")])
def test_real_models_give_the_references_bits_within_their_stack_and_flash(target, name):
    source, feeds = SHARED / "models" / name / "model.tflite", dict(np.load(SHARED / "models" / name / "inputs.npz"))
    graph = read_model(source, SizeRequest(), print).functions[0]
    module, toolchain = opkiln.build(source, target), Toolchain.find(resolve_target(target))
    manifest = manifest_of(module)
    signature, harness = manifest.function(None), link_module(manifest, files_of(module)[0].parent, toolchain)
    result, usage = runners.open_runner(toolchain).measure(harness, harness_call(signature, bind(signature, feeds)))
    np.testing.assert_array_equal(result.outputs, [*graph.reference(feeds).values()])
    assert 0 < usage.stack_bytes <= manifest.footprint.stack_bytes
    weights = {x for node in graph.nodes for x in node.inputs if x.data is not None}
    assert manifest.footprint.flash_bytes <= sum(x.nbytes for x in weights) + (40 << 10)


@pytest.mark.shared
@pytest.mark.needs("cortex-m55")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_float_model_with_narrow_weights_runs_in_place():
    case = SHARED / "models/tiny_kws_f32"
    module = opkiln.build(case / "model.tflite", "cortex-m55")
    assert module.functions[0].workspace_bytes < 1.25 * 25 * 5 * 64 * 4  # of one layer's output
    graph, feeds = (
        read_model(case / "model.tflite", SizeRequest(), print).functions[0],
        dict(np.load(case / "inputs.npz")),
    )
    assert_same_outputs(module.run(feeds), graph.reference(feeds))
