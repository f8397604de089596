import pytest

from opkiln.codegen.emit.stack import deepest_frame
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
