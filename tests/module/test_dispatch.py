"""Choosing a variant, on QEMU's models of older and newer processors."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.compiled import compile_graph, run_fenced
from support.functions import add_ramp_twice, build_functions, ramp
from support.lowered import lowered
from support.onnx_models import model_of, weights

import opkiln
from opkiln.codegen.emit.dispatch import dispatch_lines
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.status import Status
from opkiln.codegen.variants import poorest_kernel, without_repeats
from opkiln.runtime.state import aligned_bytes
from opkiln.targets.host import host_processor
from opkiln.targets.llvm import _instructions
from opkiln.targets.machines import CPUS, X86_64, X86_AMX, X86_AVX2, X86_AVX512, X86_AVX512_VNNI, X86_SSE2
from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import resolve_target

NAMES = [cpu.name for cpu in CPUS]
ZEROS = {"x": np.zeros(64, np.float32)}
# What the AVX2 variant may use beyond SSE2, by LLVM's name and QEMU's.
AVX2_FLAGS = {"bmi": "bmi1", "lzcnt": "abm", "sahf": "lahf-lm", "sse3": "pni", "crc32": "sse4.2"} | {
    name: name
    for name in ("avx", "avx2", "bmi2", "cx16", "f16c", "fma", "movbe", "popcnt", "sse4.1", "sse4.2", "ssse3", "xsave")
}
LEAST_SSE2 = "qemu64,-pni,-cx16,-lahf-lm"
LEAST_AVX2 = ",+".join(["qemu64", *AVX2_FLAGS.values()])


def telltale(machine):
    """A function whose answer names the variant that computed it."""
    return [add_ramp_twice(machine, ramp_scale=NAMES.index(machine.name))]


def variant_of(outputs):
    index = int(outputs["y"][1] / 2)
    np.testing.assert_array_equal(outputs["y"], 2 * index * ramp(64))
    return NAMES[index]


@pytest.mark.parametrize(
    ("target", "choices"),
    [
        (
            "x86-64",
            {
                "qemu64": "x86-sse2",
                "Nehalem": "x86-sse2",
                "IvyBridge": "x86-sse2",  # AVX, but no AVX2
                "Haswell": "x86-avx2",
                LEAST_AVX2: "x86-avx2",
                **{f"Haswell,-{flag}": "x86-sse2" for flag in AVX2_FLAGS.values()},
            },
        ),
        ("arm64", {"cortex-a53": "arm64-neon", "cortex-a76": "arm64-dotprod", "max": "arm64-i8mm"}),
    ],
)
@pytest.mark.needs("qemu")
def test_the_best_variant_that_the_processor_runs_is_chosen(target, choices):
    module = build_functions(telltale, target)
    assert {model: variant_of(run_fenced(module, ZEROS, runner=QemuRunner(model))) for model in choices} == choices


@pytest.mark.parametrize("cpu", resolve_target("x86-64").cpus, ids=lambda cpu: cpu.name)
def test_llvm_may_use_only_what_is_checked_for(cpu):
    """QEMU has no AVX-512 to try. The test above hides each of `AVX2_FLAGS` in turn."""
    baseline = _instructions(X86_SSE2.triple, X86_SSE2.core)
    allowed = _instructions(cpu.triple, cpu.core, *(f"+{feature}" for feature in cpu.features))
    checked = {*cpu.features, *(AVX2_FLAGS if set(X86_AVX2.features) <= set(cpu.features) else ())}
    assert allowed - baseline - checked <= {"allow-light-256-bit"}  # a preference, and no instruction


@pytest.mark.parametrize(
    ("target", "processors"),
    [
        ("x86-64", [LEAST_SSE2, "Nehalem", "Haswell,-f16c", LEAST_AVX2]),
        ("arm64", ["cortex-a53", "cortex-a76", "max,sve=off"]),
        ("armv7-neon", ["cortex-a8"]),
    ],
)
@pytest.mark.needs("qemu")
def test_each_variant_runs_on_the_least_processor_that_accepts_it(target, processors):
    text = """(float[5,37] x, float16[5,37] h, int8[5,37] q) => (float16[5,37] half, float[5,37] full,
              float[5,24] product, int32[5,24] sums, float[5,37] whole) {
        half = Cast<to=10>(x)
        full = Cast<to=1>(h)
        product = MatMul(x, w)
        sums = MatMulInteger(q, bytes)
        whole = Floor(x)
    }"""
    model = model_of(text, w=weights(37, 24), bytes=(weights(37, 24) * 30).astype(np.int8))
    x = weights(5, 37) * 9
    feeds = {"x": x, "h": x.astype(np.float16), "q": x.astype(np.int8)}
    module, expected = compile_graph(model, target), ReferenceEvaluator(model).run(None, feeds)
    for processor in processors:
        for output, right in zip(
            run_fenced(module, feeds, runner=QemuRunner(processor)).values(), expected, strict=True
        ):
            np.testing.assert_allclose(output, right, rtol=0, atol=1e-4, err_msg=processor)


def test_this_processor_gets_the_variant_that_host_names():
    target = "x86-64" if host_processor().architecture == X86_64 else "arm64"
    assert variant_of(build_functions(telltale, target).run(ZEROS)) == resolve_target("host").name


@pytest.mark.parametrize(
    ("target", "model"), [("x86-avx2", "Nehalem"), ("arm64-i8mm", "cortex-a76"), ("armv7-neon", "cortex-r5f")]
)
@pytest.mark.needs("qemu")
def test_a_single_variant_knows_that_an_older_processor_cannot_run_it(target, model):
    module, runner = build_functions(telltale, target), QemuRunner(model)
    with pytest.raises(opkiln.Error, match="lacks instructions"):
        run_fenced(module, ZEROS, runner=runner)


def test_nobody_meets_an_illegal_instruction(tmp_path):
    """The richest x86 target either runs here, or is refused from both Python and C."""
    module = build_functions(telltale, "x86-amx")
    if resolve_target("host").name == module.target:
        assert variant_of(module.run(ZEROS)) == module.target
        return
    with pytest.raises(opkiln.Error, match="lacks instructions of the target x86-amx"):
        module.run(ZEROS)
    if host_processor().architecture == X86_64:
        module.save(tmp_path)
        library, buffers = ctypes.CDLL(str(tmp_path / "libnet.so")), [aligned_bytes(256) for _ in range(3)]
        assert library.net_supported() == 0
        assert library.net_run(*(ctypes.c_void_p(b.ctypes.data) for b in buffers), None) == Status.UNSUPPORTED_MACHINE


def test_amx_adds_no_weights_and_no_kernels_but_its_products():
    layers = "a = MatMulInteger(x, w)  y = Relu(a)  z = Abs(x)"
    model = model_of(f"(uint8[64,256] x) => (y, z) {{ {layers} }}", w=(weights(256, 128) * 99).astype(np.int8))
    graph = read_model(model, SizeRequest(), print)
    variants = {cpu: [lowered(graph, cpu)] for cpu in (X86_AMX, X86_AVX512_VNNI, X86_AVX512)}
    (amx,), (vnni,), _ = variants.values()
    np.testing.assert_equal(amx.constants, vnni.constants)
    own = [call.kernel for call in amx.calls if poorest_kernel(call.kernel, variants).machine == X86_AMX]
    assert [kernel.family.name for kernel in own] == ["amx_product"] and len(amx.calls) > 1
    assert [*without_repeats(variants)] == [*variants]


_STAND_INS = """
#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
static unsigned given[4]; /* leaf 7's EDX, EAX of its second part, XCR0 and the system's answer */
static int leaf(unsigned number, unsigned part, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
  *a = part ? given[1] : 1, *b = *c = ~0u, *d = number == 7 ? given[0] : ~0u;
  return 1;
}
#define __get_cpuid_count leaf
#define __get_cpuid(number, ...) leaf(number, 0, __VA_ARGS__)
"""
_MAIN = """
int main(int count, char **words) {
  for (int i = 1; i < count; i++) given[i - 1] = strtoul(words[i], NULL, 10);
  printf("%d", variant());
}"""


@pytest.mark.skipif(host_processor().architecture != X86_64, reason="it needs x86's cpuid.h")
def test_the_newest_x86_variants_follow_intels_bits(tmp_path):
    """No emulator has them, so the processor's and the system's answers are made up."""
    cpus = resolve_target("x86-64", precision="bf16").cpus
    text = re.sub(r'__asm__ volatile\("xgetbv".*', "saved = given[2];", "\n".join(dispatch_lines(cpus)))
    text = re.sub(r'__asm__ volatile\("syscall".*', "status = -(long)given[3];", text)
    (tmp_path / "main.c").write_text(_STAND_INS + text + _MAIN)
    subprocess.run(["cc", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    tiles, vnni, bf16, all_saved = 1 << 22 | 1 << 24 | 1 << 25, 1 << 4, 1 << 5, 0x600E7
    for answers, name in [
        ((tiles, vnni | bf16, all_saved, 0), "x86-amx"),
        ((tiles, vnni | bf16, all_saved, 28), "x86-avx512-bf16"),
        ((tiles, vnni | bf16, 0xE7, 0), "x86-avx512-bf16"),
        ((tiles - (1 << 25), vnni | bf16, all_saved, 0), "x86-avx512-bf16"),
        ((0, vnni, 0xE7, 0), "x86-avx512-vnni"),
        ((0, vnni, 7, 0), "x86-avx2-vnni"),
        ((0, bf16, 7, 0), "x86-avx2"),
    ]:
        assert cpus[int(subprocess.check_output([tmp_path / "main", *map(str, answers)]))].name == name, answers
