import re
import subprocess
from pathlib import Path

import pytest
import tvm

from opkiln.codegen.emit.stack import deepest_frame
from opkiln.schedules.cpu.linkage import linkable
from opkiln.targets.llvm import llvm_target
from opkiln.targets.stack_probes import stack_probe
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

SOURCE = """
void use(void *);
void shallow(void) { char small[8]; use(small); }
void deep(void) { char block[BYTES] __attribute__((aligned(ALIGNMENT))); use(block); }
"""


@pytest.mark.needs("clang", "llvm-objdump")
@pytest.mark.parametrize("target", ["x86-avx2", "arm64-neon", "armv7-neon"])
def test_the_bound_is_just_above_what_llvm_itself_reports(target, tmp_path):
    gnu = Toolchain.find(resolve_target(target))
    llvm = Toolchain.find(gnu.target, f"clang --target={gnu.target.cpus[0].triple}")
    (tmp_path / "frames.c").write_text(SOURCE)
    for size, alignment in [(128, 16), (480, 8), (3000, 64), (70_000, 16), (70_000, 64)]:
        flags = ["-fstack-usage", f"-DBYTES={size}", f"-DALIGNMENT={alignment}"]
        code = llvm.compile(tmp_path / "frames.c", tmp_path / "frames.o", flags)
        reported = max(int(line.split("\t")[1]) for line in (tmp_path / "frames.su").read_text().splitlines())
        listings = [toolchain.disassemble([code]) for toolchain in (gnu, llvm)]
        listings.append(llvm.compile(tmp_path / "frames.c", tmp_path / "frames.s", [*flags, "-S"]).read_text())
        for listing in listings:
            assert reported <= deepest_frame(listing, gnu.target.architecture) < reported + 5200


@pytest.mark.needs("clang")
@pytest.mark.builds_nothing
@pytest.mark.parametrize("system", ["windows", "macos"])
@pytest.mark.parametrize("target", ["x86-avx2", "arm64-neon"])
def test_other_systems_frames_are_read_too(target, system, tmp_path):
    fitted = Toolchain.find(resolve_target(target, system=system))
    toolchain = Toolchain.find(fitted.target, f"clang --target={fitted.triple}")
    (tmp_path / "frames.c").write_text(SOURCE)
    for size in (3000, 70_000):
        flags = [f"-DBYTES={size}", "-DALIGNMENT=64", "-S"]
        listing = toolchain.compile(tmp_path / "frames.c", tmp_path / "frames.s", flags).read_text()
        assert size < deepest_frame(listing, toolchain.target.architecture) < size + 5200
        assert ("chkstk" in listing) == (size > 4096 and bool(stack_probe(toolchain.target.cpus[0])))


@pytest.mark.parametrize("target", ["x86-sse2", "arm64-neon"])
def test_windows_stack_probe_opens_a_frames_pages_in_order(target, tmp_path):
    linux, windows = (Toolchain.find(resolve_target(target, system=system)) for system in ("linux", "windows"))
    (probe := tmp_path / "probe.s").write_text("\n".join([".globl __chkstk", *stack_probe(windows.target.cpus[0]), ""]))
    program = linux.link_program([Path(__file__).with_name("probe_user.c"), probe], tmp_path / "probe")
    emulator = [linux.target.architecture.emulator] if linux.target.is_emulated else []
    for frame, pages in [(256, 0), (4096 + 256, 1), (4096 + 272, 2), (70_000, 18)]:
        assert subprocess.check_output([*emulator, program, str(frame)]) == str(pages).encode()


@pytest.mark.needs("llvm-nm")
@pytest.mark.builds_nothing
@pytest.mark.parametrize("target", ["x86-sse2", "arm64-neon"])
def test_a_windows_kernel_with_a_large_frame_calls_its_own_probe(target, tmp_path):
    machine = Toolchain.find(resolve_target(target, system="windows")).target.cpus[0]
    text = f"""target triple = "{llvm_target(machine)["mtriple"]}"
define dllexport void @kernel() #0 {{
  %block = alloca [70000 x i8]
  store volatile i8 1, ptr %block
  ret void
}}
attributes #0 = {{ nounwind }}
"""
    (tmp_path / "kernel.ll").write_text(linkable(text, machine))
    built = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(tmp_path / "kernel.ll"), "ll")
    built.write_to_file(str(tmp_path / "kernel.o"))
    assert subprocess.check_output(["llvm-nm", "-gj", tmp_path / "kernel.o"]).split() == [b"kernel"]
    assert re.search(r"(callq|bl)\s+__chkstk", listing := built.inspect_source("asm"))
    assert 70_000 < deepest_frame(listing, machine.architecture) < 71_000
