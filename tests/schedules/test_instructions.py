"""The machine code of typical layers: the intended instructions, in inner loops that are neither scalar nor spill."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.layers import BYTES, FLOATS, WIDE_WEIGHTS, activations, convolution, kernel_of, layer, values

from opkiln.codegen.graph import constant
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.quantized import Lookup, Quantize
from opkiln.schedules.cpu.native import compile_kernel
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.reduction import ColumnReduction
from opkiln.schedules.cpu.vectors import Vectors
from opkiln.schedules.cpu.window import WindowTiles
from opkiln.targets.machines import CPUS
from opkiln.targets.table import TARGETS, resolve_target
from opkiln.targets.toolchain import Toolchain

_rng = np.random.default_rng(0)
LAYERS = {
    "float product": (ProductTiles, convolution(_rng, (28, 28), 192, 192, FLOATS)),
    "float strided 3x3": (ProductTiles, convolution(_rng, (28, 28), 32, 64, FLOATS, size=3, stride=2)),
    "int8 product": (ProductTiles, convolution(_rng, (28, 28), 192, 192, BYTES)),
    "wide weights": (ProductTiles, convolution(_rng, (28, 28), 192, 192, WIDE_WEIGHTS)),
    "float depthwise": (WindowTiles, convolution(_rng, (28, 28), 64, 64, FLOATS, size=3, groups=64)),
    "int8 depthwise": (WindowTiles, convolution(_rng, (28, 28), 64, 64, BYTES, size=3, groups=64)),
    "mean": (ColumnReduction, layer(Mean((1,)), activations((1, 169, 1024), FLOATS))),
    "clamp": (Vectors, layer(Clamp(0, 6), activations((4096,), FLOATS))),
    "table": (Vectors, layer(Lookup(), activations((4096,), BYTES), constant(values(_rng, 256, "int8")))),
    "quantize": (Vectors, layer(Quantize("int8", BYTES.quant(3)), activations((4096,), FLOATS))),
}


def _x86(register, multiply, dot, pairs, **others):
    """Each pattern must end in a whole register."""
    names = {"float product": multiply, "float strided 3x3": multiply, "float depthwise": multiply}
    names |= {"int8 product": dot, "wide weights": pairs, "mean": "addps", "clamp": "maxps", "quantize": "divps"}
    return {key: rf"{name}\s.*%{register}\d+$" for key, name in (names | others).items()}


def _fma(register, dot):
    fma = r"vfmadd\d+ps"
    return _x86(register, fma, dot, "vpmaddwd", table="vpshufb", **{"int8 depthwise": fma})


_FMLA_LANE, _SMLAL_LANE = r"fmla\s.*\.4s, v\d+\.s\[\d\]", r"smlal2?\s.*\.h\[\d\]"
_ARM64 = {
    "float product": _FMLA_LANE,
    "float strided 3x3": _FMLA_LANE,
    "int8 product": _SMLAL_LANE,
    "wide weights": _SMLAL_LANE,
    "float depthwise": r"fmla\s+v\d+\.4s",
    "int8 depthwise": r"smlal2?\s+v\d+\.4s",
    "mean": r"fadd\s+v\d+\.4s",
    "clamp": r"fmax\s+v\d+\.4s",
    "table": r"tbx\s+v\d+\.16b",
    "quantize": r"fcvtns\s+v\d+\.4s",
}
_VMLA_LANE, _VMLAL_LANE = r"vmla\.f32\s+q.*\[\d\]", r"vmlal\.s16\s+q.*\[\d\]"
INTENDED = {
    "x86-sse2": _x86("xmm", "mulps", "pmaddwd", "pmaddwd"),
    "x86-avx2": _fma("ymm", "vpmaddwd"),
    "x86-avx2-vnni": {"int8 product": r"vpdpbusd\s.*%ymm\d+$"},
    "x86-avx512": _fma("zmm", "vpmaddwd"),
    "x86-avx512-vnni": _fma("zmm", "vpdpbusd") | {"wide weights": r"(vpmaddwd|vpdpwssd)\s.*%zmm\d+$"},
    "arm64-neon": _ARM64,
    "arm64-dotprod": _ARM64 | {"int8 product": r"sdot\s.*\.4b\[\d\]"},
    "arm64-i8mm": _ARM64 | {"int8 product": r"smmla\s+v\d+\.4s"},
    "armv7-neon": {
        "float product": _VMLA_LANE,
        "float strided 3x3": _VMLA_LANE,
        "int8 product": _VMLAL_LANE,
        "wide weights": _VMLAL_LANE,
        "float depthwise": r"vmla\.f32\s+q",
        "int8 depthwise": r"vmlal\.s16\s+q",
        "mean": r"vadd\.f32\s+q",
        "clamp": r"vmax\.f32\s+q",
        "table": r"vtbx\.8",
    },
}
CASES = [(target, name) for target, patterns in INTENDED.items() for name in patterns]

# armv7 has no vector load with an offset, so it spills through a general register with vstmia and vldmia.
SPILLED = {"x86_64": r"%[xyz]mm.*\(%rsp\)", "aarch64": r"\bst\w+\s+[qd]\d.*\[sp", "arm": r"\bvstm|\bvst.*\[sp"}
RELOADED = {"x86_64": r"\(%rsp\).*%[xyz]mm", "aarch64": r"\bld\w+\s+[qd]\d.*\[sp", "arm": r"\bvldm|\bvld.*\[sp"}
SPILL = {architecture: f"{SPILLED[architecture]}|{RELOADED[architecture]}" for architecture in SPILLED}
SCALAR = {
    "x86_64": r"\bv?(add|mul|max|min|div|fmadd\d+)ss\b|\bimul|\bv?(pinsr|pextr)",
    "aarch64": r"\bf(add|mul|madd|max|min|div|csel)\s+s\d|\b(madd|ldrs?b|ldrs?h)\s",
    "arm": r"\bv(add|mul|mla|cmp)\.f32\s+s\d|\b(mla|smlabb|ldrs?b|ldrs?h)\s",
}


@cache
def compiled(target, name):
    family, graph = LAYERS[name]
    return compile_kernel(kernel_of(graph, TARGETS[target].cpus[0], family), "kernel", listings=True)


def hot_loops(assembly, pattern):
    """The innermost loops with that instruction. Where LLVM has unrolled them all, the stretches that hold it."""
    bodies = re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?.*\1\n)", assembly, re.MULTILINE)
    loops = [body for _, body in bodies if re.search(pattern, body, re.MULTILINE)]
    return loops or re.findall(rf"{pattern}(?:.*\n(?!\.LBB))*.*{pattern}", assembly, re.MULTILINE)


def test_every_machine_is_listed():
    """WebAssembly, which has no registers, and microcontrollers have files of their own."""
    listed = (cpu for cpu in CPUS if not (cpu.architecture.runs_in_javascript or cpu.narrow_floats or cpu.board))
    assert set(INTENDED) == {cpu.name for cpu in listed}


@pytest.mark.parametrize("target", INTENDED)
def test_the_intended_instructions_are_in_the_objects(target, tmp_path):
    toolchain, path = Toolchain.find(TARGETS[target]), tmp_path / "kernel.o"
    for name, pattern in INTENDED[target].items():
        path.write_bytes(compiled(target, name).object)
        assert re.search(pattern, toolchain.disassemble([path]), re.MULTILINE), name


@pytest.mark.builds_nothing
@pytest.mark.parametrize(("target", "name"), CASES)
def test_hot_loops_stay_in_vector_registers(target, name):
    architecture, assembly = TARGETS[target].architecture.name, compiled(target, name).assembly
    loops = hot_loops(assembly, INTENDED[target][name])
    assert loops
    for loop in loops:
        # A table is as large as sixteen registers, so some of it is read from the stack. Nothing may be written there.
        assert not re.search((SPILLED if name == "table" else SPILL)[architecture], loop), loop
        assert not re.search(SCALAR[architecture], loop), loop
    assert not re.search(r"\t(callq?|blx?)\t", assembly)


@pytest.mark.builds_nothing
@pytest.mark.parametrize("target", ["x86-avx2", "arm64-neon", "armv7-neon"])
def test_a_tile_that_is_too_large_is_seen_to_spill(target):
    kernel = kernel_of(LAYERS["float product"][1], TARGETS[target].cpus[0], ProductTiles)
    greedy = replace(kernel, knobs=replace(kernel.knobs, rows=6, vectors=6))
    (loop,) = hot_loops(compile_kernel(greedy, "kernel", listings=True).assembly, INTENDED[target]["float product"])
    assert re.search(SPILL[kernel.machine.architecture.name], loop)


@pytest.mark.builds_nothing
@pytest.mark.parametrize("target", ["arm64-neon", "armv7-neon"])
def test_arm_requantizes_with_saturating_narrowing(target):
    assert re.search(r"\b(sqxtn|vqmovn)", compiled(target, "int8 product").assembly)


@pytest.mark.builds_nothing
@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512"])
def test_x86_requantizes_with_packs(target):
    assembly = compiled(target, "int8 product").assembly
    assert "vpackssdw" in assembly and "vpmovsdw" not in assembly


def test_armv7_quantizes_by_a_true_division():
    assembly = compiled("armv7-neon", "quantize").assembly
    assert "vdiv.f32" in assembly and not re.search(r"vrecp|\tblx?\t", assembly)


def _loads_and_sums(target, core, name):
    """The busiest loop, with L for each load and S for each multiply-add."""
    family, graph = LAYERS[name]
    kernel = kernel_of(graph, resolve_target(target, core).cpus[0], family)
    loops = hot_loops(compile_kernel(kernel, "kernel", listings=True).assembly, INTENDED[target][name])
    names = re.findall(r"^\t(ld|fmla|smlal|sdot)", max(loops, key=len), re.MULTILINE)
    return "".join("L" if each == "ld" else "S" for each in names)


@pytest.mark.builds_nothing
@pytest.mark.parametrize(("target", "core"), [("arm64-neon", None), ("arm64-dotprod", "cortex-a53")])
@pytest.mark.parametrize("name", ["float product", "float depthwise", "int8 depthwise"])
def test_an_a53_loads_in_a_few_batches(target, core, name):
    order = _loads_and_sums(target, core, name)
    assert order.startswith("L" * 8) and order.count("SL") <= 2 and 2 * order.count("L") < order.count("S")


@pytest.mark.builds_nothing
@pytest.mark.parametrize(("target", "core"), [("arm64-dotprod", None), ("arm64-neon", "cortex-a55")])
def test_an_a55_loads_between_multiply_adds(target, core):
    later = _loads_and_sums(target, core, "float product").lstrip("L")
    assert "LL" not in later and later.count("L") > 10
