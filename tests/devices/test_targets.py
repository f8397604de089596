"""The target table, `host` on several processors, and --cpu."""

import subprocess
import sys

import pytest
from support.processors import CPUINFO

from opkiln.errors import Error, InvalidArgument
from opkiln.targets.host import read_processor
from opkiln.targets.llvm import llvm_target
from opkiln.targets.table import TARGET_NAMES, best_target, resolve_target

pytestmark = pytest.mark.builds_nothing


@pytest.mark.parametrize(
    ("name", "variants"),
    [
        ("x86-64", ["x86-amx", "x86-avx512-vnni", "x86-avx512", "x86-avx2-vnni", "x86-avx2", "x86-sse2"]),
        ("arm64", ["arm64-i8mm", "arm64-dotprod", "arm64-neon"]),
        ("armv7-neon", ["armv7-neon"]),
        ("cuda", ["cuda"]),
    ],
)
def test_variants_come_best_first(name, variants):
    assert [variant.name for variant in resolve_target(name).variants] == variants


def test_an_unknown_target_gets_the_list():
    with pytest.raises(InvalidArgument, match=f"unknown target 'arm'; choose one of {', '.join(TARGET_NAMES)}"):
        resolve_target("arm")


@pytest.mark.parametrize(
    ("machine", "target", "name"),
    [
        ("old x86", "x86-sse2", "Intel(R) Xeon(R) CPU E5-2670 0 (6:45)"),
        ("zen 2", "x86-avx2", "AMD EPYC (23:49)"),
        ("skylake", "x86-avx512", "Intel(R) Xeon(R) Processor (6:85)"),
        ("ice lake", "x86-avx512-vnni", "Intel(R) Xeon(R) Processor (6:106)"),
        ("alder lake", "x86-avx2-vnni", "12th Gen Intel(R) Core(TM) i7-12700 (6:151)"),
        ("zen 4", "x86-avx512-vnni", "AMD EPYC (25:17)"),
        ("sapphire rapids", "x86-amx", "Intel(R) Xeon(R) Processor (6:143)"),
        ("a72", "arm64-neon", "0x41:0xd08"),
        ("a55 and a76", "arm64-dotprod", "0x41:0xd05+0x41:0xd0b"),
        ("unlike cores", "arm64-neon", "0x41:0xd05+0x53:0x002"),
        ("neoverse v1", "arm64-i8mm", "0x41:0xd40"),
        ("a7", "armv7-neon", "0x41:0xc07"),
    ],
)
def test_host_is_the_best_that_every_core_runs(machine, target, name):
    processor = read_processor(*CPUINFO[machine])
    assert (best_target(processor).name, processor.name) == (target, name)


@pytest.mark.parametrize(
    ("machine", "precision", "target"),
    [("zen 4", "bf16", "x86-avx512-bf16"), ("zen 4", "f16", "x86-avx512-vnni"), ("neoverse v1", "bf16", "arm64-bf16")],
)
def test_host_takes_narrow_floats_only_where_they_are_allowed(machine, precision, target):
    assert best_target(read_processor(*CPUINFO[machine]), precision).name == target


def test_processors_without_a_target():
    with pytest.raises(Error, match="no target for a riscv64 processor"):
        read_processor("riscv64", "")
    with pytest.raises(Error, match="name one to cross-compile"):
        best_target(read_processor("armv7l", "Features : half thumb vfp"))


def test_cpu_sets_the_core_of_every_variant():
    assert {cpu.core for cpu in resolve_target("arm64", "cortex-a55").cpus} == {"cortex-a55"}


@pytest.mark.parametrize(
    ("target", "core", "message"),
    [
        ("arm64-neon", "Cortex_A55", "nearest names are cortex-a55"),
        ("arm64-neon", "znver2", "no aarch64 core"),
        ("x86-avx2", "i486", "no x86_64 core"),
        ("armv7-neon", "cortex-m4", "no arm core"),
        ("cuda", "sm_90", "leave it out"),
    ],
)
def test_a_core_of_another_kind_is_refused(target, core, message):
    with pytest.raises(InvalidArgument, match=message):
        resolve_target(target, core)


@pytest.mark.parametrize(
    ("target", "core", "kept", "withheld"),
    [
        ("x86-sse2", "znver3", {"sse2", "fast-lzcnt"}, {"avx", "ssse3", "lzcnt", "bmi"}),
        ("x86-avx2", "icelake-server", {"avx2", "fma"}, {"avx512f", "avx512vnni", "gfni"}),
        ("x86-avx512", "haswell", {"avx512bw"}, {"avx512vnni"}),
        ("arm64-neon", "cortex-a76", {"neon", "reserve-x18", "fuse-aes"}, {"dotprod", "lse", "fullfp16", "rdm"}),
        ("arm64-dotprod", "neoverse-v2", {"dotprod"}, {"i8mm", "sve", "sve2", "bf16"}),
        ("armv7-neon", "cortex-a15", {"neon"}, {"vfp4", "hwdiv", "hwdiv-arm"}),
    ],
)
def test_a_core_neither_adds_nor_removes_instructions(target, core, kept, withheld):
    from tvm.target import Target, codegen

    description = llvm_target(resolve_target(target, core).cpus[0])
    features = set(map(str, codegen.llvm_get_cpu_features(Target(description))))
    assert description["mcpu"] == core
    assert kept <= features
    assert not withheld & features


def test_targets_and_runners_do_not_import_tvm():
    code = (
        "import sys, opkiln.targets.runners, opkiln.targets.table as table; table.resolve_target('host');"
        "sys.exit(any(name.startswith('tvm') for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
