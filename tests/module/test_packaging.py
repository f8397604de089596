"""The package, installed away from this checkout. Its dependencies are the running Python's."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from support.networks import convolutions

ROOT = Path(__file__).parents[2]
PARTS = ("opkiln", "codegen", "schedules", "targets")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
USERS_SCRIPT = """
import numpy as np
import opkiln
import targets  # the user's own

print("started")
module = opkiln.build("net.onnx")
maps, means = module(np.ones((1, 3, 8, 8), np.float32), threads=2)
print(opkiln.__file__, np.allclose(maps.mean((2, 3), keepdims=True), means, atol=1e-5), targets.MINE)
"""


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a package is built from, as building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for part in PARTS:
        shutil.copytree(ROOT / part, folder / part, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":  # a file in a linked work tree
            shutil.copy(file, folder)
    return folder


def assert_works(site, folder):
    """A script without a main guard, whose name and neighbour are also names of the package's folders."""
    onnx.save(convolutions(8), folder / "net.onnx")
    (folder / "codegen.py").write_text(USERS_SCRIPT)
    (folder / "targets.py").write_text("MINE = 'mine'\n")
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = run(sys.executable, "codegen.py", cwd=folder, env=environment)
    assert printed == f"started\n{site}/opkiln/__init__.py True mine\n"
    assert "arm64" in run(sys.executable, site / "bin/opkiln", "targets", cwd=folder, env=environment)


@pytest.mark.needs("git")
def test_it_installs_from_a_git_url(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    git = ["git", f"--git-dir={tmp_path / 'repository'}", f"--work-tree={source}", *identity]
    for command in (["init"], ["add", "."], ["commit", "--message=all"]):
        run(*git, *command, cwd=source)
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", f"git+{(tmp_path / 'repository').as_uri()}")
    assert_works(tmp_path / "site", tmp_path)


def test_the_wheel_holds_every_file_under_one_package_and_works(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # by way of the source archive
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = {path.relative_to(source) for part in PARTS for path in (source / part).rglob("*") if path.is_file()}
    assert packed == {str(path if path.parts[0] == "opkiln" else "opkiln" / path) for path in files}
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", wheel)
    assert_works(tmp_path / "site", tmp_path)
