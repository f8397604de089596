"""--cc and $CC with gcc, clang, musl and an Android triple, older processors, and an arm64 host."""

import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.compiled import run_fenced
from support.functions import add_ramp_twice, build_functions, ramp
from support.processors import CPUINFO

import opkiln
from opkiln.cli import main
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.executors import link_module
from opkiln.runtime.module import executor_of, files_of, manifest_of
from opkiln.targets import host
from opkiln.targets.runners import Invocation, NativeRunner, QemuRunner, open_runner, run_guarded
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

pytestmark = pytest.mark.needs("arm64-neon", "armv7-neon", "x86-avx2", "clang", "ld.lld", "llvm-nm", "musl-gcc")

X = ramp(64)
FOREIGN = {"x86_64": "arm64-neon", "aarch64": "x86-avx2"}[platform.machine()]


@pytest.fixture(autouse=True)
def no_cc(monkeypatch):
    monkeypatch.delenv("CC", raising=False)


def build(target, cc=None):
    return build_functions(lambda machine: [add_ramp_twice(machine)], target, cc=cc)


def file_of(module, name):
    return files_of(module)[0].with_name(name)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def clang_with_sysroot(folder, triple):
    """Debian's cross C library, laid out as a device's root folder."""
    sysroot = folder / "sys root"
    (sysroot / "usr").mkdir(parents=True)
    for link, to in (("usr/include", "include"), ("usr/lib", "lib"), ("lib", "lib"), (f"usr/{triple}", "")):
        (sysroot / link).symlink_to(Path("/usr", triple, to))
    return shlex.join(["clang", f"--target={triple}", f"--sysroot={sysroot}", "--gcc-toolchain=/usr", "-fuse-ld=lld"])


@pytest.mark.parametrize(
    ("target", "cc"),
    [
        ("arm64-neon", "aarch64-linux-gnu-gcc"),
        ("armv7-neon", "arm-linux-gnueabihf-gcc"),
        ("host", "clang"),
        ("host", "musl-gcc"),
        (FOREIGN, "sysroot"),
        ("armv7-neon", "sysroot"),
    ],
)
def test_a_compiler_builds_a_module_and_its_harness(target, cc, tmp_path):
    if cc == "sysroot":
        triple = Toolchain.find(resolve_target(target)).triple
        cc = clang_with_sysroot(tmp_path, triple)
    module = build(target, cc)
    toolchain = Toolchain.find(resolve_target(target), cc)
    harness = link_module(manifest_of(module), files_of(module)[0].parent, toolchain)
    (result,) = run_guarded(open_runner(toolchain), harness, [Invocation("net_run", [X], [X], threads=2)])
    np.testing.assert_array_equal(result.outputs[0], 3 * X)
    exported = output_of("llvm-nm", "-g", "--defined-only", "-j", file_of(module, "libnet.a")).split()[1:]
    assert exported == ["net_run", "net_supported", "net_workspace_bytes"]


def test_an_android_triple_as_far_as_it_goes_without_the_ndk(tmp_path):
    """glibc's headers and an empty libm stand in for the NDK's, so the library is inspected, and run with glibc."""
    (tmp_path / "libm.a").write_text("!<arch>\n")
    headers = "-isystem /usr/aarch64-linux-gnu/include"
    cc = f"clang --target=aarch64-linux-android24 {headers} -nostdlib -fuse-ld=lld -L{shlex.quote(str(tmp_path))}"
    assert {cpu.triple for cpu in Toolchain.find(resolve_target("arm64"), cc).target.cpus} == {
        "aarch64-unknown-linux-android24"
    }
    module = build("arm64", cc)
    library = file_of(module, "libnet.so")
    assert not re.search(r"\b[xw]18\b", output_of("llvm-objdump", "-d", "--no-show-raw-insn", library))
    assert set(output_of("llvm-nm", "-D", "-u", "-j", library).split()) <= {"getauxval", "memcpy", "memmove", "memset"}
    segments = [line.split() for line in output_of("llvm-readelf", "-lW", library).splitlines()]
    assert {words[-1] for words in segments if words[:1] == ["LOAD"]} == {"0x4000"}
    np.testing.assert_array_equal(run_fenced(module, {"x": X})["y"], 3 * X)


@pytest.mark.parametrize(
    ("target", "cc", "message"),
    [
        ("arm64", "arm-linux-gnueabihf-gcc", "does not build aarch64 code.*gcc-aarch64-linux-gnu"),
        ("x86-avx2", "clang --target=x86_64-linux-gnu -m32", "does not build x86_64 code"),
        ("arm64", "clang --target=aarch64_be-linux-gnu", "does not build aarch64 code"),
        ("arm64", "clang --target=aarch64-freebsd", "does not build for Linux or Android or"),
        ("armv7-neon", "clang --target=arm-linux-gnueabi", "soft-float"),
        ("armv7-neon", "clang --target=armv7a-linux-androideabi24", "soft-float"),
        ("host", "no-such-cc -O2", "was not found"),
        ("host", "", "was not found"),
        ("host", "gcc '", "no command line"),
        ("host", "false", "failed with status 1"),
    ],
)
def test_an_unfit_compiler_is_refused(target, cc, message):
    with pytest.raises(Error, match=message):
        Toolchain.find(resolve_target(target), cc)


def test_a_missing_cross_compiler_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(Error, match=re.escape('pip install "opkiln[cross]"')):
        Toolchain.find(resolve_target("host"))
    for cc in (None, "arm-linux-gnueabihf-gcc"):
        with pytest.raises(Error, match="apt install gcc-arm-linux-gnueabihf"):
            Toolchain.find(resolve_target("armv7-neon"), cc)


def test_cc_in_the_environment_serves_only_its_own_architecture(monkeypatch):
    monkeypatch.setenv("CC", "clang --target=armv7a-linux-gnueabihf")
    assert Toolchain.find(resolve_target("armv7-neon")).command[1] == "--target=armv7a-linux-gnueabihf"
    assert Path(Toolchain.find(resolve_target("host")).command[0]).name == "cc"


def test_a_compiler_at_a_relative_path_with_a_space(monkeypatch, tmp_path):
    (tmp_path / "my tools").mkdir()
    (tmp_path / "my tools" / "cc").symlink_to(shutil.which("cc"))
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(build("host", "my tools/cc")(X), 3 * X)


@pytest.mark.parametrize(
    ("target", "dispatching", "model"), [("x86-avx2", "x86-64", "Nehalem"), ("arm64-dotprod", "arm64", "cortex-a53")]
)
def test_an_older_processor_is_refused_or_gets_the_baseline(target, dispatching, model):
    with pytest.raises(InvalidArgument, match=f"lacks instructions of the target {target}"):
        run_fenced(build(target), {"x": X}, runner=QemuRunner(model))
    np.testing.assert_array_equal(run_fenced(build(dispatching), {"x": X}, runner=QemuRunner(model))["y"], 3 * X)


@pytest.fixture
def arm64_host(monkeypatch, tmp_path):
    """opkiln is told that it runs on a Cortex-A76, where `cc` builds arm64 code."""
    machine, cpuinfo = CPUINFO["a55 and a76"]
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    (tmp_path / "cc").symlink_to(shutil.which("aarch64-linux-gnu-gcc"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=":")
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(host, "CPUINFO", tmp_path / "cpuinfo")
        host.host_processor.cache_clear()
        yield
    host.host_processor.cache_clear()


def test_an_arm64_host_builds_for_itself_and_emulates_the_rest(arm64_host, capsys):
    module = build("host")
    assert module.target == "arm64-dotprod"
    assert "AArch64" in output_of("llvm-readelf", "-h", file_of(module, "libnet.so"))
    np.testing.assert_array_equal(run_fenced(module, {"x": X}, runner=QemuRunner())["y"], 3 * X)

    for target, kind in [("arm64", NativeRunner), ("arm64-i8mm", QemuRunner), ("armv7-neon", QemuRunner)]:
        assert isinstance(open_runner(Toolchain.find(resolve_target(target))), kind)
    foreign = build("x86-avx2")
    np.testing.assert_array_equal(foreign(X), 3 * X)
    assert isinstance(executor_of(foreign).runner, QemuRunner)

    assert main(["targets"]) == 0
    assert re.search(r"arm64-dotprod +natively.*x86-64 +under QEMU", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_a_users_flags_change_no_byte(compiler, tmp_path):
    source = tmp_path / "sum.toml"
    source.write_text('format = 1\n[ops.sum]\nop = "quantized_add"\nshape = [16]')
    flags = "-Ofast -ffast-math -fvisibility=hidden -Wall -Wextra -Werror"
    plain, flagged = (manifest_of(opkiln.build(source, cc=cc)).files for cc in (compiler, f"{compiler} {flags}"))
    assert flagged == plain
