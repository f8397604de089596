import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from opkiln import ops
from opkiln.codegen.importers.core import Split
from opkiln.ops import direct
from opkiln.runtime import cache as disk
from opkiln.targets.table import resolve_target

USE = """
import sys
import numpy as np
from opkiln import ops

n = int(sys.argv[1])
x = np.arange(6 * n, dtype=np.uint8).reshape(1, 6, n)
scales = dict(input_scale=n / 8, output_scale=n / 4)
assert ops.clamp(x, n, 200, output_stride=n + 1).min() == n
assert ops.hardswish(x, **scales).shape == x.shape
assert ops.global_average_pool(x, **scales).shape == (1, n)
assert len(ops.split(x, 2, n)) == n
for y in (x, x[0, 0], x[0, 0, 0]):
    assert ops.add(y, x, a_scale=n, b_scale=1, output_scale=2).shape == x.shape
    assert ops.quantized_add(x, y, 0, n, 0, 1)[2] == n * 2**14
print("tvm" in sys.modules)
"""


@cache
def library_bytes():
    return direct._compile(Split(dtype="int8", shape=(2,), axis=0, num_splits=2))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a library through an empty cache, and counts the builds."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "käche dir"))

    def build():
        load.builds += 1
        return library_bytes()

    def load(key="key"):
        assert disk.cached_library("label", key, build).ops_supported()

    load.builds = 0
    return load


def test_a_warm_cache_serves_other_sizes_and_scales_without_tvm(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["use", "2"])
    exec(USE, {})
    for seed in "12":  # they order sets differently
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        done = subprocess.run([sys.executable, "-c", USE, "7"], capture_output=True, text=True, check=False)
        assert done.stdout == "False\n", done.stderr


def test_a_target_reads_the_same_in_every_process():
    script = "from opkiln.targets.table import TARGETS; print(TARGETS)"
    seeds = ({**os.environ, "PYTHONHASHSEED": str(seed)} for seed in range(4))
    assert len({subprocess.check_output([sys.executable, "-c", script], env=env) for env in seeds}) == 1


def test_the_key_and_the_compilers_code_choose_the_entry(load, monkeypatch):
    for key in ("a", "a", "b"):
        load(key)
    assert load.builds == 2
    monkeypatch.setattr(disk, "_compiler_digest", lambda: b"another release")
    load("a")
    assert load.builds == 3


def test_the_target_is_in_the_key(monkeypatch):
    keys = []
    monkeypatch.setattr(direct, "cached_library", lambda label, key, build: keys.append(key))
    for target in ("x86-avx2", "x86-avx512"):
        monkeypatch.setattr(direct, "_libraries", {})
        monkeypatch.setattr(direct, "resolve_target", lambda _, name=target: resolve_target(name))
        direct._library(Split(shape=(2,), axis=0, num_splits=2))
    assert len(set(keys)) == 2


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-100], lambda old: old[:900] + bytes([old[900] ^ 1]) + old[901:]]
)
def test_a_damaged_entry_is_built_again(load, damage):
    load()
    (entry,) = disk.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    load()
    load()
    assert load.builds == 2


def test_writers_that_race_leave_one_whole_entry(load):
    library_bytes()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(load, ["key"] * 32))
    builds = load.builds
    load()
    assert (load.builds, len(list(disk.cache_folder().iterdir()))) == (builds, 1)


def test_a_cache_that_cannot_be_written_is_done_without(load):
    disk.cache_folder().write_text("a file")
    load()
    assert disk.cache_folder().read_text() == "a file"


def test_a_loaded_operator_outlives_its_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(direct, "_libraries", {})
    ops.split(np.zeros(1234, np.int8), 0, 2)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(b"")
    assert ops.split(np.int8([1, 2]), 0, 2)[1] == 2


def test_where_the_cache_lies(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.delenv("OPKILN_CACHE_DIR", raising=False)
    for name, value, folder in [
        ("XDG_CACHE_HOME", "relative", "/home/user/.cache/opkiln"),
        ("XDG_CACHE_HOME", "/xdg", "/xdg/opkiln"),
        ("OPKILN_CACHE_DIR", "~/mine", "/home/user/mine"),
    ]:
        monkeypatch.setenv(name, value)
        assert disk.cache_folder() == Path(folder)
