"""`--weights external` and `--library`."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, weights

import opkiln
from opkiln.cli import main

X, W = weights(1, 8), weights(8, 16)


def dense(w=W):
    return model_of("(float[1, 8] x) => (float[1, 16] y) { y = MatMul(x, w) }", w=w)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for name, w in (("own", W), ("other", -W)):
        opkiln.build(dense(w), name="net", weights="external").save(folder / name)
    return folder


def test_the_library_takes_only_its_own_file(built):
    source, own = Path(__file__).with_name("weights_user.c"), built / "own"
    flags = ["-std=c11", "-Wall", "-Werror", "-I", own, "-o", built / "user"]
    subprocess.run(["cc", *flags, source, own / "libnet.a", "-lm"], check=True)
    *statuses, y = subprocess.check_output([built / "user", own / "net.weights", built / "other/net.weights"]).split()
    expected = "NULL_POINTER WRONG_WEIGHTS WRONG_WEIGHTS MISALIGNED_WORKSPACE NO_WEIGHTS OK WRONG_WEIGHTS OK"
    assert b" ".join(statuses).decode() == expected and np.float32(y) == W[1, 5]


def test_the_weights_are_in_the_file_alone(built):
    holders = [path.name for path in (built / "own").iterdir() if W[0, :4].tobytes() in path.read_bytes()]
    assert holders == ["net.weights"]


def test_python_maps_the_file_where_it_lies(built):
    module, other = opkiln.load(built / "own"), opkiln.load(built / "other")
    np.testing.assert_allclose([module(X), other(X), module(X)], [X @ W, -X @ W, X @ W], atol=1e-6)
    inodes = [line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "net.weights" in line]
    assert str((built / "own/net.weights").stat().st_ino) in inodes


def test_load_refuses_other_weights_and_none(built, tmp_path):
    folder = shutil.copytree(built / "own", tmp_path / "copy")
    shutil.copy(built / "other/net.weights", folder)
    with pytest.raises(opkiln.Error, match=r"net\.weights is damaged or is not the file"):
        opkiln.load(folder)
    (folder / "net.weights").unlink()
    with pytest.raises(opkiln.Error, match=r"net\.weights is missing"):
        opkiln.load(folder)


@pytest.mark.parametrize("target", ["arm64-neon"])
def test_a_foreign_module_takes_its_weights_along(target):
    np.testing.assert_allclose(opkiln.build(dense(), target, weights="external")(X), X @ W, atol=1e-6)


def test_each_build_leaves_only_its_own_files_and_runs(tmp_path):
    onnx.save(dense(), source := tmp_path / "net.onnx")
    for flags, files in (
        (["--library", "static", "--weights", "external"], {"libnet.a", "net.weights"}),
        (["--library", "shared"], {"libnet.so"}),
    ):
        assert main(["build", str(source), "-o", str(tmp_path / "out"), "--depfile", str(tmp_path / "d"), *flags]) == 0
        assert {path.name for path in (tmp_path / "out").glob("*net*")} == {"net.h", "net.json", *files}
        np.testing.assert_allclose(opkiln.load(tmp_path / "out")(X), X @ W, atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": "file"}, "give embedded or external"),
        ({"library": ["static"]}, "give both or static or shared"),
        ({"weights": "external", "target": "cuda"}, "does not go with the target cuda"),
    ],
)
def test_bad_choices_are_refused(keywords, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.build(dense(), **keywords)


def test_weights_that_do_not_fit_a_library_go_into_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr("opkiln.codegen.emit.libraries.MOST_EMBEDDED_BYTES", W.nbytes - 1)
    monkeypatch.setenv("OPKILN_CACHE_MB", "0")
    with pytest.warns(UserWarning, match=r"they are in net\.weights"):
        opkiln.build(dense(), name="net").save(tmp_path)
    assert (tmp_path / "net.weights").stat().st_size > W.nbytes
    np.testing.assert_allclose(opkiln.load(tmp_path)(X), X @ W, atol=1e-6)
