"""Libraries for every system from the `cross` extra alone, and what Apple's and Android's hold. Nothing is run."""

import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest
from support.functions import LARGE, add_ramp_twice, build_functions

import opkiln
from opkiln.cli import main
from opkiln.errors import InvalidArgument
from opkiln.runtime.module import files_of, manifest_of
from opkiln.targets import host
from opkiln.targets.machines import ARCHITECTURES, CPUS
from opkiln.targets.systems import ELF, EMSCRIPTEN, WASM
from opkiln.targets.table import best_target, resolve_target

pytestmark = [pytest.mark.builds_nothing, pytest.mark.needs("llvm-nm", "llvm-objdump", "llvm-readobj")]

TOOLS = {name: shutil.which(f"llvm-{name}") for name in ("nm", "objdump", "readobj")}
INTERFACE = {"net_run", "net_supported", "net_workspace_bytes"}
LEAST = {cpu.architecture: cpu.name for cpu in reversed(CPUS)}
PLACES = [(LEAST[each], system) for each in ARCHITECTURES for system in each.systems if system != EMSCRIPTEN]


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def build(target, system, size=64, **options):
    return build_functions(
        lambda machine: [add_ramp_twice(machine, size)], resolve_target(target, system=system), **options
    )


def inspected(tool, module, name, *flags):
    path = files_of(module)[0].with_name(name)
    return subprocess.run([TOOLS[tool], *flags, path], capture_output=True, text=True, check=True).stdout


def symbols(module, name, *flags):
    listed = inspected("nm", module, name, "-j", *flags).split()
    return {each.removeprefix("_") for each in listed if not each.endswith(":")}


@pytest.mark.parametrize(("target", "system"), PLACES, ids=str)
def test_each_target_and_system_gets_its_libraries(target, system):
    # For these shared libraries zig first compiles a runtime, which takes seconds. Two are tested below.
    library = "static" if system.format in (ELF, WASM) else "both"
    module = build(target, system.name, library=library)
    manifest = manifest_of(module)
    assert manifest.system == system.name
    assert manifest.libraries == ["libnet.a", manifest.library_name][: 1 + (library == "both")]
    assert system.format.name.replace("WebAssembly", "WASM").lower() in inspected("readobj", module, "libnet.a").lower()
    defined = {each for each in symbols(module, "libnet.a", "-g", "--defined-only") if not each.startswith(".refptr.")}
    assert defined >= INTERFACE and all(each.startswith("net_") for each in defined)
    assert re.search(r"NET_STACK_BYTES \d+", files_of(module)[0].with_name("net.h").read_text())


@pytest.mark.parametrize(
    ("target", "system", "platform"),
    [
        ("arm64", "macos", "macos"),
        ("x86-64", "macos", "macos"),
        ("arm64", "ios", "ios"),
        ("x86-64", "ios", "iossimulator"),
    ],
)
def test_an_apple_library_needs_only_libsystem(target, system, platform):
    module = build(target, system)
    for name in ("libnet.a", "libnet.dylib"):
        assert {*re.findall(r"platform (\w+)", inspected("objdump", module, name, "-p", "--macho"))} == {platform}
    used = inspected("objdump", module, "libnet.dylib", "--macho", "--dylibs-used")
    assert re.findall(r"\t(\S+)", used) == ["@rpath/libnet.dylib", "/usr/lib/libSystem.B.dylib"]
    assert {each for each in symbols(module, "libnet.dylib", "-gU") if "net" in each} == INTERFACE
    assert "sysctlbyname" in symbols(module, "libnet.dylib", "-u")
    assert not re.search(r"\b[xw]18\b", inspected("objdump", module, "libnet.a", "-d", "--no-show-raw-insn"))


@pytest.mark.parametrize("target", ["x86-64", "arm64"])
def test_a_dll_exports_the_interface_and_needs_only_windows(target):
    module = build(target, "windows")
    assert {*re.findall(r"Name: (\w+)", inspected("readobj", module, "net.dll", "--coff-exports"))} == INTERFACE
    needed = re.findall(r"Name: (\S+)", inspected("readobj", module, "net.dll", "--coff-imports"))
    assert all(re.fullmatch(r"api-ms-win-crt-.*|KERNEL32.dll", name) for name in needed)
    assert {*re.findall(r"__imp_(\w+)", inspected("nm", module, "net.lib"))} == INTERFACE
    assert ".drectve" not in inspected("objdump", module, "libnet.a", "-h")  # which MSVC's linker would obey


@pytest.mark.parametrize("target", ["x86-sse2", "arm64-neon"])
def test_the_pool_that_python_loads_is_exported(target):
    exports = inspected("readobj", build(target, "windows", LARGE), "net-pool.dll", "--coff-exports")
    assert "opkiln_pool_create" in exports and "opkiln_pool_parallel_for" in exports
    assert "opkiln_pool_parallel_for" in symbols(build(target, "macos", LARGE), "libnet-pool.dylib", "-gU")


@pytest.mark.parametrize(("system", "needed"), [("linux", {"libc.so.6"}), ("android", {"libc.so", "libm.so"})])
def test_an_elf_library_names_its_systems_own(system, needed):
    module = build("arm64-neon", system)
    assert {*re.findall(r"NEEDED +(\S+)", inspected("objdump", module, "libnet.so", "-p"))} == needed
    assert symbols(module, "libnet.so", "-D", "--defined-only") == INTERFACE


def test_builds_repeat_their_bytes_and_replace_another_systems_files(tmp_path):
    for system, names in (("windows", {"net.dll", "net.lib"}), ("macos", {"libnet.dylib"}), ("ios", {"libnet.dylib"})):
        first, second = (build("arm64-neon", system) for _ in range(2))
        assert manifest_of(first).files == manifest_of(second).files
        first.save(tmp_path / "out")
        common = {"libnet.a", "net.h", "net.json", "opkiln_pool.c", "opkiln_pool.h"}
        assert {path.name for path in (tmp_path / "out").iterdir()} == common | names


def test_the_temporary_folder_changes_no_byte(monkeypatch, tmp_path):
    plain = build("x86-sse2", "windows")
    (tmp_path / "a user's é").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a user's é"))
    assert manifest_of(build("x86-sse2", "windows")).files == manifest_of(plain).files


def test_what_cannot_be_built_or_run_is_refused(tmp_path, capsys):
    (source := tmp_path / "ops.toml").write_text(
        'format = 1\n[ops.x]\nop = "hardswish"\ndtype = "float32"\nshape = [4]'
    )
    for arguments, message in [
        (["build", "--system=beos"], "no system 'beos'; .* one of linux, android, macos, ios, windows"),
        (["inspect", "--system=windows", "--target=armv7"], "armv7-neon has no system 'windows'; leave --system out\n"),
        (["build", "--target=Windows"], "that is a system, so pass --system windows"),
        (["build", "--target=cortex-m7"], "pass --target cortex-m4 --cpu cortex-m7"),
        (["build", "--system=macos", "--export=tvm-ffi"], "for Linux and Android"),
        (["build", "--system=macos", "--cc=/usr/bin/cc"], "does not build for macOS"),
        (["verify", "--system=ios"], "cannot run .* for iOS.*--system linux"),
        (["verify", "--system=windows", "--ssh=board"], "devices run Linux or Android"),
        (["verify", "--system=windows"], "apt install wine"),
    ]:
        assert main([*arguments, str(source)]) == 2
        assert re.search(message, capsys.readouterr().err)
    with pytest.raises(InvalidArgument, match=r"cannot run .* for macOS"):
        opkiln.build(source, system="macos")([0.0] * 4)


def test_without_proc_the_processor_is_known_from_numpy(monkeypatch):
    from_proc = host.host_processor()
    monkeypatch.setattr(sys, "platform", "win32")
    found = host.host_processor.__wrapped__()
    assert found.architecture == from_proc.architecture and found.features <= from_proc.features
    assert best_target(found).cpus[0].vector_bytes == best_target(from_proc).cpus[0].vector_bytes


def test_building_and_running_need_none_of_what_only_posix_has(tmp_path):
    """Python's own modules and TVM are imported first, as they know that this is Linux."""
    (tmp_path / "ops.toml").write_text(
        'format = 1\n[ops.x]\nop = "clamp"\ndtype = "float32"\nshape = [2]\nmin = 0\nmax = 1'
    )
    script = """if True:
        import asyncio, concurrent.futures.process, concurrent.futures.thread, logging, os, random, signal, sys, tvm
        del os.fork, os.register_at_fork, os.sched_getaffinity
        del signal.SIGHUP, signal.SIGALRM, signal.SIGPIPE, signal.setitimer, signal.pthread_sigmask
        sys.modules["fcntl"] = sys.modules["resource"] = None
        import numpy, opkiln.cli
        assert opkiln.cli.main(["build", "ops.toml", "-o", "out"]) == 0
        assert opkiln.load("out")(numpy.float32([-1, 2])).tolist() == [0, 1]
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PATH": os.defpath}, check=True)
