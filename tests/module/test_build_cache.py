"""What `opkiln.build` keeps. Tests of the key count builds, each of which gives a copy of one ready module."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, weights
from support.tflite_cases import Maker

import opkiln
from opkiln import building
from opkiln.codegen.importers import plugins
from opkiln.runtime import cache as disk

TEXT = "(float[n,4] x) => (float[n,4] y) { y = Mul(x, w) }"
pytestmark = pytest.mark.filterwarnings("ignore:.*open batch")


@cache
def ready():
    model = model_of(TEXT, w=np.float32([1, 2, 3, 4]))
    return building.build_source(model, building.SizeRequest(), settings(), lambda _: None)


def settings():
    return building.Settings("model", building.resolve_target("host"))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OPKILN_CACHE_MB")
    onnx.save(model_of(TEXT, w=weights(4)), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)


@pytest.fixture
def compiles(monkeypatch):
    """Whether a build reaches the compiler."""
    module, calls = ready(), []
    monkeypatch.setattr(building, "build_source", lambda *_: calls.append(1) or module)

    def compiles(source="m.onnx", **keywords):
        calls.clear()
        opkiln.build(source, **keywords)
        return bool(calls)

    return compiles


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_another_process_gets_the_module_and_its_warnings_without_tvm():
    keywords = {"cpu": "haswell"} if settings().target.name.startswith("x86") else {}
    with pytest.warns(UserWarning, match="open batch"):
        opkiln.build("m.onnx", **keywords).save("first")
    done = python(
        f"import opkiln, sys; opkiln.build('m.onnx', **{keywords}).save('second'); print('tvm' in sys.modules)"
    )
    assert done.stdout == "False\n" and "open batch" in done.stderr
    first, second = (
        {f.name: (f.read_bytes(), f.stat().st_mode) for f in Path(d).iterdir()} for d in ("first", "second")
    )
    assert first == second


def test_each_keyword_chooses_the_entry(compiles):
    Path("tuning").touch()
    variants = [{}, {"name": "other"}, {"shapes": {"x": (2, 4)}}, {"dims": {"n": (1, 2)}}, {"dims": {"n": (1, 3)}}]
    variants += [{"data_limit": 5}, {"states": {"x": "y"}}, {"cc": "cc -g"}, {"tuning": "tuning"}]
    variants += [{"target": settings().target.name, "tuning": "tuning"}]
    variants += [{"weights": "external"}, {"library": "shared"}, {"outputs": ["y"]}, {"frames": {"x": "uint8"}}]
    assert all(compiles(**keywords) for keywords in variants)
    assert not any(compiles(**keywords) for keywords in variants)
    assert compiles(dump="dump") and compiles(dump="dump")


@pytest.mark.parametrize("changed", ["m.onnx", "w", "tuning", "compiler"])
def test_a_changed_file_is_seen_whatever_its_date(compiles, changed):
    Path("tuning").write_text("\n")
    Path("compiler").write_text('#!/bin/sh\nexec cc "$@"\n')
    Path("compiler").chmod(0o755)
    keywords, path = {"tuning": "tuning", "cc": "./compiler"}, Path(changed)
    assert compiles(**keywords) and not compiles(**keywords)
    old = path.stat()
    path.write_bytes(path.read_bytes().replace(b"Mul", b"Add") if changed == "m.onnx" else path.read_bytes() + b"\n")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert compiles(**keywords)


def test_a_model_that_names_a_users_operator_is_never_answered(compiles, monkeypatch):
    monkeypatch.setitem(plugins.BY_ONNX_NAME, "mine::Unrelated", object())
    assert compiles() and not compiles()
    monkeypatch.setitem(plugins.BY_ONNX_NAME, "::Mul", object())
    assert compiles() and compiles()


def test_a_model_that_changes_during_its_build_is_not_kept(monkeypatch):
    module = ready()
    monkeypatch.setattr(building, "build_source", lambda *_: Path("w").write_bytes(bytes(16)) and module)
    opkiln.build("m.onnx")
    assert not list(disk.cache_folder().glob("module-*"))


def test_every_layer_of_opkilns_code_is_in_the_key(tmp_path, monkeypatch):
    shutil.copytree(disk._PACKAGE, copy := tmp_path / "opkiln", ignore=shutil.ignore_patterns("__pycache__"))
    digests = {disk._compiler_digest.__wrapped__()}
    monkeypatch.setattr(disk, "_PACKAGE", copy)
    assert disk._compiler_digest.__wrapped__() in digests
    for name in ("building.py", "tuning_file/choices.py", "codegen/emit/c/share.c", "schedules/sizes.py"):
        (copy / name).write_text("edited")
        digests.add(disk._compiler_digest.__wrapped__())
    assert len(digests) == 5


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_MB", "1")
    entries = [disk.Entry("module", key) for key in "abcd"]
    for age, entry in enumerate(entries[:2]):
        entry.write(bytes(400_000))
        os.utime(entry._path, (age, age))
    (mine := disk.cache_folder() / "mine.bin").write_bytes(bytes(2**21))
    entries[0].read()
    entries[2].write(bytes(400_000))
    entries[3].write(bytes(2**21))
    assert [entry.read() is not None for entry in entries] == [True, False, True, False]
    assert mine.exists()


def test_bytes_of_either_format_are_built():
    f = Maker("float32")
    f.add("RELU", [f.x(2)])
    assert opkiln.build(f.save(Path("m.tflite")).read_bytes())(np.float32([-1, 2])).tolist() == [0, 2]
    model = model_of("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    assert opkiln.build(bytearray(model))(np.float32([-1, 2])).tolist() == [1, -2]
    with pytest.raises(opkiln.Error, match="given bytes is truncated"):
        opkiln.build(model[:-5])


def test_processes_that_unpickle_a_module_map_one_file():
    Path("pickle").write_bytes(pickle.dumps(ready()))
    script = """if True:
        import pickle
        module = pickle.load(open("pickle", "rb"))
        print(module([[1, 1, 1, 2]]), {line.split()[4] for line in open("/proc/self/maps") if "/mapped-" in line})
    """
    printed = {python(script).stdout for _ in range(2)}
    (shared,) = disk.cache_folder().glob("mapped-*")
    assert printed == {f"[[1. 2. 3. 8.]] {{'{shared.stat().st_ino}'}}\n"}
    shared.unlink()
    shared.write_bytes(b"damaged")
    assert python(script).stdout.startswith("[[1. 2. 3. 8.]]")


def test_a_copy_with_external_weights_does_not_take_the_originals_with_it():
    module = opkiln.build("m.onnx", weights="external")
    copy, expected = pickle.loads(pickle.dumps(module)), [weights(4).tolist()]
    assert module([[1] * 4]).tolist() == copy([[1] * 4]).tolist() == expected
    del copy
    gc.collect()
    assert module([[1] * 4]).tolist() == expected


def test_serving_needs_only_numpy(tmp_path):
    """-S leaves out the installed packages, so the folder is the whole install."""
    ready().save("out")
    np.save("x.npy", np.ones((1, 4), np.float32))
    numpy = Path(np.__file__).parent
    for package in filter(Path.exists, (disk._PACKAGE, numpy, numpy.with_name("numpy.libs"))):
        Path(package.name).symlink_to(package)
    Path("opkiln-0.dist-info").mkdir()
    Path("opkiln-0.dist-info/METADATA").write_text("Name: opkiln\nVersion: 0\n")
    script = """if True:
        import numpy, opkiln, opkiln.cli
        x = numpy.load("x.npy")
        print(opkiln.load("out")(x), opkiln.InferenceSession("out").run(None, {"x": x})[0])
        print(opkiln.cli.main("run out --inputs x.npy --outputs y.npy".split()), opkiln.cli.main(["build", "m.onnx"]))
        opkiln.build("m.onnx")
    """
    done = subprocess.run([sys.executable, "-S", "-E", "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.startswith("[[1. 2. 3. 4.]] [[1. 2. 3. 4.]]\n") and done.stdout.endswith("0 2\n"), done.stderr
    assert done.stderr.count("can load and run built modules, but lacks tvm") == 2
