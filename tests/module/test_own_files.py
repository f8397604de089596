"""No command replaces a file that opkiln did not write, and every one replaces its own."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.networks import sum_and_product

import opkiln
from opkiln.cli import main
from opkiln.codegen.emit.manifest import file_digest
from opkiln.gpu.trials import Tensors, check_index_place, write_index

EVERYTHING = "build net.onnx -o out --export tvm-ffi --depfile out/net.d --dump out"


def command(text):
    return main(text.split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(sum_and_product(), "net.onnx")
    Path("out").mkdir()


@pytest.fixture(scope="module")
def earlier_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    onnx.save(sum_and_product(shape=(5,)), folder / "net.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert command(EVERYTHING) == 0
    return folder / "out"


@pytest.fixture
def built(earlier_build):
    shutil.copytree(earlier_build, "out", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((EVERYTHING, name) for name in ("net.h", "net.json", "libnet.a", "libnet.so", "libnet_tvm_ffi.so")),
        *((EVERYTHING, name) for name in ("opkiln_pool.c", "opkiln_pool.h", "net.d", "net.c", "00-imported.txt")),
        ("build net.onnx -o out --depfile out/Makefile", "Makefile"),
        ("bench net.onnx --report out/index.html", "index.html"),
        ("tune net.onnx -o tuning --report out/index.html", "index.html"),
        ("tune net.onnx -o out/notes", "notes"),
        ("gpu-check out --prepare", "gpu-check.json"),
    ],
)
def test_a_users_file_stops_the_command_and_stays(arguments, name, capsys):
    Path("out", name).write_text('{\n  "format": "layers-model"\n}\n')
    before = contents()
    assert command(arguments) == 2
    assert f"out/{name}" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("flags", ["--tuning out/net.json", "--depfile out/net.h", "--depfile ./out/opkiln_pool.c"])
def test_a_modules_file_cannot_also_be_another(flags, capsys):
    Path("out/net.json").touch()  # as `tune` leaves it when no trial has finished
    before = contents()
    assert command(f"build net.onnx -o out {flags}") == 2
    assert "is named twice" in capsys.readouterr().err
    assert contents() == before


def test_saving_from_python_keeps_a_users_file(earlier_build):
    Path("out/net.h").write_text("int net(void);")
    before = contents()
    with pytest.raises(opkiln.Error, match=r"net\.h would be replaced"):
        opkiln.load(earlier_build).save("out")
    assert contents() == before


def test_every_kind_of_own_file_is_replaced_even_stripped_and_without_a_manifest(built):
    Path("out/net.json").unlink()
    Path("out/opkiln_pool.c").write_text("/* another release's */ void opkiln_pool_parallel_for();")
    subprocess.run(["strip", "--strip-unneeded", "out/libnet.so", "out/libnet.a"], check=True)
    assert command(EVERYTHING) == 0
    assert opkiln.load("out").functions[0].inputs[0].shape == (2, 3)


def test_another_releases_pool_is_replaced_and_an_edited_one_is_not(built, earlier_build):
    pool, manifest = Path("out/opkiln_pool.c"), json.loads(Path("out/net.json").read_text())
    pool.write_text(pool.read_text() + "/* pinned to the big cores */\n")
    assert command("build net.onnx -o out") == 2
    manifest["files"][pool.name] = file_digest(pool)
    Path("out/net.json").write_text(json.dumps(manifest))
    assert command("build net.onnx -o out --name second") == 0
    assert pool.read_text() == (earlier_build / pool.name).read_text()


def test_a_rebuild_removes_the_old_models_tvm_ffi_library_but_no_strangers(built):
    library = Path("out/libnet_tvm_ffi.so")
    assert command("build net.onnx -o out") == 0
    assert not library.exists()
    shutil.copy("out/libnet.so", library)
    opkiln.load("out").save("out")
    assert library.exists()


def test_gpu_check_replaces_only_its_own_tensors_and_index():
    tensors = Tensors({"x": np.ones(2)}, {"y": np.ones(2)}, {"y": np.zeros(())})
    for _ in range(2):
        check_index_place(Path("out"))
        write_index(Path("out"), [])
        tensors.save(Path("own.npz"))
    np.savez("other.npz", x=np.ones(2))
    with pytest.raises(opkiln.Error, match="would be replaced"):
        tensors.save(Path("other.npz"))
