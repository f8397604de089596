"""examples/two_models with CMake and with Make, natively and cross-compiled, and the CMake package's arguments."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.windows import MINGW, NEEDS_WINE

import opkiln

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_models"
PACKAGE = Path(opkiln.__file__).with_name("cmake")


def printed(sharpness=1):
    """Fourteen of a row's 30 windows hold an edge, and each of those has the strength 4."""
    chance = 1 / (1 + np.exp(-14 / 30 * 4 * sharpness**2))
    lines = [(chance, 1 - chance), (1 - chance, chance)]
    return "".join(f"vertical {vertical:.3f}, horizontal {horizontal:.3f}\n" for vertical, horizontal in lines)


def shell(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "MAKEFLAGS")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout if check else done.stderr


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shell(sys.executable, EXAMPLE / "make_models.py", folder, cwd=folder)
    return folder


@pytest.fixture
def project(tmp_path, models):
    folder = shutil.copytree(EXAMPLE, tmp_path / "my projéct", ignore=shutil.ignore_patterns("build", "models"))
    shutil.copytree(models, folder / "models")
    return folder


def halve_weights(project):
    weights = project / "models" / "edges.weights"
    (np.fromfile(weights, np.float32) / 2).tofile(weights)


def test_the_command_names_the_package(tmp_path):
    assert shell("opkiln", "--cmake-dir", cwd=tmp_path) == f"{PACKAGE}\n"
    assert printed() in (EXAMPLE / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("generator", "options", "emulator"),
    [
        ("Unix Makefiles", [], []),
        pytest.param(
            "Ninja",
            ["-DCMAKE_TOOLCHAIN_FILE=aarch64.cmake"],
            ["qemu-aarch64"],
            marks=pytest.mark.needs("ninja", "aarch64-linux-gnu-gcc", "qemu-aarch64"),
        ),
    ],
    ids=["native", "arm64"],
)
@pytest.mark.needs("cmake", "make")
def test_cmake_rebuilds_only_the_model_that_changed(project, generator, options, emulator):
    def rebuilt_modules():
        output = shell("cmake", "--build", "out dir", cwd=project)
        return [name for name in ("edges", "direction") if f"built {name} " in output]

    shell("cmake", "-B", "out dir", "-G", generator, f"-Dopkiln_DIR={PACKAGE}", *options, cwd=project)
    assert rebuilt_modules() == ["edges", "direction"]
    assert shell(*emulator, "out dir/two_models", cwd=project) == printed()
    (project / "main.c").touch()
    (project / "CMakeLists.txt").touch()
    assert rebuilt_modules() == []
    halve_weights(project)
    assert rebuilt_modules() == ["edges"]
    assert shell(*emulator, "out dir/two_models", cwd=project) == printed(0.5)
    assert rebuilt_modules() == []


@pytest.mark.needs("make", "armv7-neon")
def test_make_cross_compiles_and_follows_the_depfile(project):
    make = ("make", "TARGET=armv7-neon", "CC=arm-linux-gnueabihf-gcc", "LDFLAGS=-static")
    shell(*make, cwd=project)
    assert shell("qemu-arm", "build/armv7-neon/two_models", cwd=project) == printed()
    assert "opkiln build" not in shell(*make, "--dry-run", cwd=project)
    halve_weights(project)
    planned = shell(*make, "--dry-run", cwd=project)
    assert ("build models/edges.onnx" in planned, "build models/direction.onnx" in planned) == (True, False)


def configure(folder, call, *options, check=True):
    lines = ["cmake_minimum_required(VERSION 3.20)", "project(p C)", "find_package(opkiln REQUIRED)", call]
    (folder / "CMakeLists.txt").write_text("\n".join(lines), encoding="utf-8")
    return shell("cmake", "-B", "build", "-G", "Ninja", f"-Dopkiln_DIR={PACKAGE}", *options, cwd=folder, check=check)


def recorded_arguments(folder, call, *options):
    """What the build gives `opkiln` for the module `net`."""
    recorder, log = folder / "recorder", folder / "log"
    recorder.write_text(f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv[1:], open({str(log)!r}, 'w'))\n")
    recorder.chmod(0o755)
    configure(folder, call, f"-DOPKILN_EXECUTABLE={recorder}", *options)
    shell("ninja", "-C", "build", "net_opkiln", cwd=folder)
    return json.loads(log.read_text())


@NEEDS_WINE
@pytest.mark.needs("cmake", "ninja")
def test_cmake_builds_a_windows_program(project, wine):
    lists = project / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace(" SOURCE ", " TARGET x86-sse2 SOURCE "))
    options = ["-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={MINGW}"]
    shell("cmake", "-B", "out", "-G", "Ninja", f"-Dopkiln_DIR={PACKAGE}", *options, cwd=project)
    shell("cmake", "--build", "out", cwd=project)
    assert wine.start(project / "out" / "two_models.exe", b"", 60).output.decode().replace("\r", "") == printed()


@pytest.mark.needs("cmake", "ninja", "clang", "lld-link", "llvm-lib")
@pytest.mark.parametrize(
    ("variables", "target", "expected"),
    [
        ("SYSTEM_NAME=Darwin OSX_ARCHITECTURES=arm64 OSX_DEPLOYMENT_TARGET=12", "arm64", "=arm64-apple-macos12'"),
        (
            "SYSTEM_NAME=Windows C_COMPILER_TARGET=aarch64-pc-windows-msvc SYSTEM_PROCESSOR=ARM64",
            "arm64",
            "--system=windows",
        ),
    ],
)
def test_cmake_infers_the_system(variables, target, expected, tmp_path):
    (tmp_path / "net.onnx").touch()
    variables += " C_COMPILER=clang C_COMPILER_FORCED=ON INSTALL_NAME_TOOL=true"
    options = (f"-DCMAKE_{each}" for each in variables.split())
    arguments = recorded_arguments(tmp_path, "opkiln_add_module(net SOURCE net.onnx)", *options)
    assert f"--target={target}" in arguments and any(expected in argument for argument in arguments)


@pytest.mark.needs("cmake", "make", "armv7-neon", "clang", "ld.lld", "aarch64-linux-gnu-gcc")
def test_arguments_and_the_toolchain_reach_the_command_as_they_are(tmp_path):
    sysroot = tmp_path / "it's a root"
    sysroot.mkdir()
    for name in ("a model.onnx", "tuned.jsonl"):
        (tmp_path / name).touch()
    (tmp_path / "clang.cmake").write_text(
        "set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR armv7-a)\nset(CMAKE_C_COMPILER clang)\n"
        f'set(CMAKE_C_COMPILER_TARGET arm-linux-gnueabihf)\nset(CMAKE_SYSROOT "{sysroot}")\n'
        'set(CMAKE_C_FLAGS_INIT "-flto -mfloat-abi=hard -ffast-math -B /usr/bin")\nset(CMAKE_C_COMPILER_WORKS ON)\n'
        "set(CMAKE_EXE_LINKER_FLAGS_INIT -fuse-ld=lld)\nset(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)\n"
    )
    call = """opkiln_add_module(net SOURCE "a model.onnx" CPU cortex-a7 TUNING tuned.jsonl
                                SHAPE "-a;b:0=1x3" [[it's "$x" #1=2]]
                                OUTPUTS "a;b" c INPUTS_AT d INPUT x:uint8:mean=1,2,3 WEIGHTS external)"""
    arguments = recorded_arguments(tmp_path, call, "-DCMAKE_TOOLCHAIN_FILE=clang.cmake")
    (compiler,) = [argument.removeprefix("--cc=") for argument in arguments if argument.startswith("--cc=")]
    assert shlex.split(compiler) == [
        shutil.which("clang"),
        "--target=arm-linux-gnueabihf",
        f"--sysroot={sysroot}",
        "-mfloat-abi=hard",
        "-B",
        "/usr/bin",
        "-fuse-ld=lld",
    ]
    assert set(arguments) >= {
        f"{tmp_path}/a model.onnx",
        "--target=armv7-neon",
        "--cpu=cortex-a7",
        f"--tuning={tmp_path}/tuned.jsonl",
        "--shape=-a;b:0=1x3",
        *("--outputs=a;b", "--outputs=c", "--inputs-at=d", "--input=x:uint8:mean=1,2,3", "--weights=external"),
        '--shape=it\'s "$x" #1=2',
    }


@pytest.mark.needs("cmake", "make")
def test_mistaken_calls_are_explained(tmp_path):
    for call, message in [
        ("opkiln_add_module(net TARGET arm64)", "SOURCE is missing"),
        ("opkiln_add_module(net model.onnx)", '"model.onnx" is not expected'),
        ("opkiln_add_module(net SOURCE model.onnx CPU)", "CPU has no value"),
    ]:
        assert message in " ".join(configure(tmp_path, call, check=False).split())
