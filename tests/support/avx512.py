"""Ways to run AVX-512's kernels on a processor that lacks it."""

from dataclasses import replace

from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import lanes_of, shuffle
from opkiln.schedules.problems import named
from opkiln.targets.machines import X86_AVX2

_call = tirx.call_llvm_pure_intrin

# These work within 16-byte parts of their registers, so each equals two of AVX2's.
_HALVES = {
    "llvm.x86.avx512.pmaddw.d.512": ("llvm.x86.avx2.pmadd.wd", 2),
    "llvm.x86.avx512.pmaddubs.w.512": ("llvm.x86.avx2.pmadd.ub.sw", 2),
    "llvm.x86.avx512.pshuf.b.512": ("llvm.x86.avx2.pshuf.b", 2),
    "llvm.x86.avx512.packssdw.512": ("llvm.x86.avx2.packssdw", 2),
    "llvm.x86.avx512.packsswb.512": ("llvm.x86.avx2.packsswb", 2),
    "llvm.x86.avx512.packuswb.512": ("llvm.x86.avx2.packuswb", 2),
    "llvm.x86.avx512.mask.cvtps2dq.512": ("llvm.x86.avx.cvt.ps2dq.256", 1),
}


def on_avx2(machine):
    """AVX2's features with another machine's registers and dot instruction, and so with its tiles."""
    return replace(machine, features=X86_AVX2.features)


def _half(vector, upper):
    lanes = lanes_of(vector) // 2
    return shuffle([vector], range(upper * lanes, (upper + 1) * lanes))


def described_call(dtype, name, *operands):
    """Stands in for `tirx.call_llvm_pure_intrin`, so that all but the instructions themselves is the real code."""
    if name == "llvm.x86.avx512.vpdpbusd.512":
        sums, unsigned, signed = operands
        assert (DType.of(unsigned), DType.of(signed)) == ("uint8", "int8")
        products = unsigned.astype("int32x64") * signed.astype("int32x64")
        return named(products, lambda each: sum((shuffle([each], range(i, 64, 4)) for i in range(4)), sums))
    if name not in _HALVES:
        return _call(dtype, name, *operands)
    (narrower, count), (element, _, lanes) = _HALVES[name], dtype.partition("x")
    halves = [
        _call(f"{element}x{int(lanes) // 2}", narrower, *(_half(operand, upper) for operand in operands[:count]))
        for upper in range(2)
    ]
    return shuffle(halves, range(int(lanes)))
