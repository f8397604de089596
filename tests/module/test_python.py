"""`opkiln.build`, `opkiln.load` and `Module`."""

import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import compile_graph, settings_for
from support.functions import LARGE, add_ramp_twice, build_functions, ramp
from support.networks import sum_and_product

import opkiln
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.kernels import compile_kernels
from opkiln.codegen.status import Status
from opkiln.runtime.arguments import check_status
from opkiln.runtime.module import files_of, manifest_of

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A + 10
STRIDED_LIST = """
format = 1
[ops.relu]
op = "clamp"
shape = ["batch", 5]
input_stride = 9
output_stride = 7
min = 0.0
"""


@pytest.fixture(scope="module")
def module():
    return opkiln.build(sum_and_product())


@pytest.fixture(scope="module")
def strided(tmp_path_factory):
    path = tmp_path_factory.mktemp("list") / "ops.toml"
    path.write_text(STRIDED_LIST)
    return opkiln.build(path)


@pytest.fixture
def saved(module, tmp_path):
    module.save(tmp_path / "module")
    return tmp_path / "module"


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_public_names():
    assert " ".join(dir(opkiln)) == "Error Graph InferenceSession Module State build load operator ops quantize"
    assert all(getattr(opkiln, name).__doc__ for name in dir(opkiln))
    assert not hasattr(opkiln, "compile")


def test_run_answers_by_name_and_a_call_in_order(module):
    outputs = module.run({"b": B, "a": A})
    assert list(outputs) == ["sum", "product"]
    np.testing.assert_array_equal([outputs["sum"], outputs["product"]], [A + B, A * B])
    np.testing.assert_array_equal(module(A, B), (A + B, A * B))


def test_out_is_written_in_place(module):
    total = np.zeros_like(A)
    outputs = module.run({"a": A, "b": B}, out={"sum": total})
    assert outputs["sum"] is total
    np.testing.assert_array_equal([total, outputs["product"]], [A + B, A * B])


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "a",
    [np.asfortranarray(A), A[::-1, ::-1].copy()[::-1, ::-1], A.astype(">f4"), misaligned(A), A.tolist()],
    ids=["transposed", "reversed", "big-endian", "misaligned", "list"],
)
def test_an_input_may_lie_in_any_way(module, a):
    np.testing.assert_array_equal(module(a, B)[0], A + B)


def read_only(array):
    array.flags.writeable = False
    return array


BOTH = np.zeros((3, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"a": A}}, "the input 'b' is missing; the inputs are 'a', 'b'"),
        ({"inputs": {"a": A, "b": B, "c": B}}, "there is no input 'c'"),
        ({"inputs": A}, "inputs come as a dict by name"),
        ({"inputs": {"a": A.T, "b": B}}, r"input 'a' has the shape \[3, 2\], and must have \[2, 3\]"),
        ({"inputs": {"a": A.ravel(), "b": B}}, r"the shape \[6\]"),
        ({"inputs": {"a": A.astype(float), "b": B}}, "has the type float64, and must have float32; convert it"),
        ({"inputs": {"a": [[1], [1, 2]], "b": B}}, "input 'a' is no float32 array"),
        ({"inputs": {"a": None, "b": B}}, "input 'a' has the type object"),
        ({"out": {"total": A.copy()}}, "there is no output 'total'; the outputs are 'sum', 'product'"),
        ({"out": {"sum": A.astype(float)}}, "must be a numpy array of float32, not float64"),
        ({"out": {"sum": A.tolist()}}, "not list"),
        ({"out": {"sum": BOTH}}, r"out\['sum'\] has the shape \[3, 3\]"),
        ({"out": {"sum": np.asfortranarray(A)}}, "must be C-contiguous"),
        ({"out": {"sum": read_only(A.copy())}}, "read-only"),
        ({"out": {"sum": B}}, r"out\['sum'\] overlaps input 'b'"),
        ({"out": {"sum": BOTH[:2], "product": BOTH[1:]}}, r"out\['product'\] overlaps out\['sum'\]"),
        ({"threads": 0}, "from 1 to 1024"),
        ({"threads": 1.5}, "whole number"),
        ({"function": "other"}, "has no function 'other'"),
    ],
)
def test_a_wrong_argument_is_named(module, arguments, message):
    with pytest.raises(opkiln.Error, match=message):
        module.run(**{"inputs": {"a": A, "b": B}, **arguments})


def test_a_call_counts_its_inputs(module):
    with pytest.raises(opkiln.Error, match="takes 2"):
        module(A)
    with pytest.raises(opkiln.Error, match=r"give a dict by name to module\.run"):
        module({"a": A, "b": B})


def test_a_path_of_another_type_is_named(module):
    for takes_a_path in (opkiln.load, module.save):
        with pytest.raises(opkiln.Error, match="must be a path, not None"):
            takes_a_path(None)


def test_a_number_that_numpy_stored_takes_the_inputs_type(steps_module):
    for number in (np.array(3.0), np.array(3)):
        np.testing.assert_array_equal(steps_module(ramp(16), number, function="setup"), ramp(16) + 8)


def test_a_refused_dimension_is_shown():
    function = Signature("halves", "net_halves_run", 0, 0, ("rows", "length"), (), ())
    with pytest.raises(opkiln.Error, match=r"OPKILN_BAD_DIMENSION .* for rows=2, length=7"):
        check_status(function, Status.BAD_DIMENSION, [2, 7])


def test_functions_are_chosen_by_name_and_dimensions_come_from_the_inputs(steps_module):
    for rows in (0, 3, 50):
        x = ramp(16 * rows).reshape(rows, 16)
        np.testing.assert_array_equal(steps_module(x, function="rows"), 2 * x, strict=True)
    with pytest.raises(opkiln.Error, match="several functions; name one of: small, large"):
        steps_module(ramp(64))
    with pytest.raises(opkiln.Error, match=r"must have \[rows=2, 16\]"):
        steps_module.run({"x": x[:2]}, out={"y": x[2:5]}, function="rows")


def test_a_status_becomes_an_error(steps_module):
    np.testing.assert_array_equal(steps_module(ramp(16), 3, function="setup"), ramp(16) + 8)
    with pytest.raises(opkiln.Error, match="net_setup_run returned OPKILN_BAD_ARGUMENT"):
        steps_module(ramp(16), -1.0, function="setup")


@pytest.mark.parametrize("batch", [0, 1, 4])
def test_strided_ports_take_any_input_and_leave_the_gaps_of_out(strided, batch):
    rows, target = ramp(9 * batch).reshape(batch, 9) - 11, np.full((batch, 7), -1, np.float32)
    expected = np.maximum(rows[:, :5], 0)
    np.testing.assert_array_equal(strided(rows[:, :5].copy()), expected)
    strided.run({"x": rows[:, :5]}, out={"y": target[:, :5]})
    np.testing.assert_array_equal(target[:, :5], expected)
    assert (target[:, 5:] == -1).all()


def test_out_must_have_the_ports_strides(strided):
    with pytest.raises(opkiln.Error, match=r"element strides \[7, 1\]"):
        strided.run({"x": np.zeros((2, 5), np.float32)}, out={"y": np.zeros((2, 5), np.float32)})


def test_python_threads_share_a_module(steps_module):
    def is_right(seed):
        x = np.full(LARGE, seed, np.float32)
        return np.array_equal(steps_module(x, threads=1 + seed % 3, function="large"), x + 2 * ramp(LARGE))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(24)))


def test_threads_need_no_compiler_unless_the_pool_was_left_behind(steps_folder, tmp_path):
    script = (
        "import sys, numpy, opkiln; module = opkiln.load(sys.argv[1]); sys.modules['ziglang'] = None\n"
        f"x = numpy.ones({LARGE}, 'float32')\n"
        "print((module(x, threads=2, function='large') == module(x, function='large')).all())"
    )

    def run(folder):
        environment = {**os.environ, "PATH": "", "CC": ""}
        return subprocess.run([sys.executable, "-c", script, folder], env=environment, capture_output=True, text=True)

    assert run(steps_folder).stdout == "True\n"
    shutil.copytree(steps_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*-pool.so"))
    assert "the module has no thread pool" in run(tmp_path / "bare").stderr


@pytest.mark.needs("armv7-neon")
def test_a_module_for_another_architecture_runs_under_qemu():
    module, y = build_functions(lambda machine: [add_ramp_twice(machine, LARGE)], "armv7-neon"), ramp(LARGE)
    assert module.run({"x": ramp(LARGE)}, out={"y": y}, threads=2)["y"] is y
    np.testing.assert_array_equal(y, 3 * ramp(LARGE))


def test_a_folder_that_was_built_again_gives_the_new_code_and_the_old_module_lives_on(tmp_path):
    modules = []
    for scale in (1, 2, 3):
        build_functions(lambda machine, scale=scale: [add_ramp_twice(machine, ramp_scale=scale)]).save(tmp_path)
        modules.append(opkiln.load(tmp_path))
        modules[0](ramp(64))
    assert [module(np.zeros(64, np.float32))[1] for module in modules] == [2, 4, 6]


def test_a_module_that_is_dropped_leaves_no_files_and_no_mapping(saved):
    module = opkiln.load(saved)
    module(A, B)
    folder = files_of(module)[0].parent
    del module
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert not folder.exists() and str(folder) not in maps.read()


def test_a_loaded_module_saves_the_same_files_and_keeps_the_others(saved, tmp_path):
    other = tmp_path / "é copy"
    other.mkdir()
    (other / "notes.json").write_text("[]")
    opkiln.load(saved).save(other)
    opkiln.load(other).save(other)
    (other / "notes.json").unlink()
    assert contents(other) == contents(saved)


@pytest.mark.parametrize("destination", ["module", "new/deep"])
def test_a_failure_while_saving_changes_nothing(steps_module, saved, monkeypatch, destination):
    def copy_until_full(source, draft):
        shutil.copyfile(source, draft)
        if source.suffix == ".h":
            raise OSError(28, "No space left on device")

    steps_module.save(saved)
    (saved / "libnet.a").write_bytes((saved / "libnet.a").read_bytes() + b"an older build")
    before = contents(saved.parent)
    monkeypatch.setattr(shutil, "copy", copy_until_full)
    with pytest.raises(opkiln.Error, match="No space left"):
        steps_module.save(saved.parent / destination)
    assert contents(saved.parent) == before


def test_a_folder_of_two_modules_needs_a_manifests_path(steps_module, saved):
    steps_module.save(saved)
    with pytest.raises(opkiln.Error, match=r"several modules.*model\.json.*net\.json"):
        opkiln.load(saved)
    assert opkiln.load(saved / "net.json").name == "net"


def test_the_shared_library_and_the_manifest_are_enough_to_run(saved):
    for path in saved.iterdir():
        if path.name not in ("libmodel.so", "model.json"):
            path.unlink()
    np.testing.assert_array_equal(opkiln.load(saved)(A, B)[0], A + B)


def edit_manifest(**changes):
    def edit(folder):
        (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(format=2, functions=None), "has format 2, and this opkiln reads format 1; upgrade"),
        (edit_manifest(functions=[{}]), "damaged.*lacks 'dims'"),
        (edit_manifest(functions=[]), "no function"),
        (edit_manifest(name="../model"), "damaged"),
        (edit_manifest(files={"../outside": ""}), "outside its folder"),
        (edit_manifest(target="riscv"), "does not know the target 'riscv'"),
        (lambda folder: (folder / "model.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "model.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "model.json").write_bytes(b"\xff"), "damaged"),
        (lambda folder: (folder / "model.json").unlink(), "holds no module"),
        (lambda folder: (folder / "libmodel.so").unlink(), r"libmodel\.so is missing"),
        (lambda folder: os.truncate(folder / "libmodel.so", 5000), r"libmodel\.so is damaged"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_folder_is_a_clear_error(saved, damage, message):
    damage(saved)
    with pytest.raises(opkiln.Error, match=message):
        opkiln.load(saved)(A, B)


def test_a_manifest_may_gain_keys_and_be_saved_by_any_editor(saved):
    edit_manifest(comment="from a later release")(saved)
    path = saved / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(opkiln.load(saved)(A, B)[0], A + B)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": 5}, "cannot build a int"),
        ({"source": "model.pt"}, r"ends in \.onnx, \.tflite or \.toml"),
        ({"target": "x86"}, "unknown target 'x86'"),
        ({"name": "my-net"}, "for example 'my_net'"),
        ({"shapes": {"a": "2x3"}}, "give whole numbers"),
        ({"shapes": (2, 3)}, "must be a dict"),
        ({"shapes": {"a": np.array([2, 4])}}, "a=2x4 does not fit"),
        ({"source": opkiln.Graph(), "shapes": {"a": (2, 3)}}, "leave shapes out"),
        ({"source": "net\0.onnx"}, "source must be a path"),
        ({"tuning": 5}, "tuning must be a path"),
        ({"name": 5}, "for example 'model_5'"),
    ],
)
def test_build_names_a_wrong_argument(arguments, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.build(**{"source": sum_and_product(), **arguments})


def many_kernels(machine):
    return [add_ramp_twice(machine, 16 * count, f"size{count}") for count in range(1, 8)]


def digests():
    return manifest_of(build_functions(many_kernels)).files


def test_workers_and_a_daemon_that_may_have_none_give_the_same_bytes():
    with multiprocessing.get_context("fork").Pool(1) as daemons:
        assert daemons.apply(digests) == digests()


def test_a_child_that_is_forked_while_another_thread_builds_can_build():
    is_building, is_forking = threading.Event(), threading.Event()

    def program(machine):
        is_building.set()
        is_forking.wait()
        return many_kernels(machine)  # enough for the build to fork too

    builder = threading.Thread(target=build_functions, args=(program,))
    builder.start()
    is_building.wait()
    child = multiprocessing.get_context("fork").Process(target=compile_graph, args=(sum_and_product(),), daemon=True)
    is_forking.set()
    child.start()
    builder.join()
    child.join(120)
    assert child.exitcode == 0


def test_a_worker_that_dies_is_an_error(monkeypatch):
    settings, parent = settings_for(), os.getpid()
    kernels = [function.steps[0].kernel for function in many_kernels(settings.target.variants[0])]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(type(kernels[0]), "schedule", lambda _: os.getpid() != parent and os._exit(1))
    with pytest.raises(opkiln.Error, match="died"):
        compile_kernels({kernel: f"kernel{i}" for i, kernel in enumerate(kernels)}, settings)


def test_the_knobs_hook_decides_the_kernels(module):
    def one_lane(kernel):
        return replace(kernel.knobs, lanes=1, vectors=1)

    other = compile_graph(sum_and_product(), name="model", knobs_for=one_lane)
    np.testing.assert_array_equal(other(A, B), module(A, B))
    assert files_of(other)[0].read_bytes() != files_of(module)[0].read_bytes()
