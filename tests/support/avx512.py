"""Ways to run the kernels of AVX-512, AVX-VNNI and AMX on a processor that lacks them."""

import shlex
from dataclasses import replace
from pathlib import Path

from tvm import tirx

from opkiln.codegen.emit import dispatch, driver
from opkiln.schedules.cpu import bfloat16
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import lanes_of, shuffle
from opkiln.targets.machines import X86_AVX2

_call, _call_with_effects = tirx.call_llvm_pure_intrin, tirx.call_llvm_intrin
CC_WITH_AMX_MODEL = shlex.join(["cc", "-include", str(Path(__file__).with_name("amx_model.h"))])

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
    return replace(machine, features=(*X86_AVX2.features, *["amx-tile"] * machine.has_tiles))


def _half(vector, upper):
    lanes = lanes_of(vector) // 2
    return shuffle([vector], range(upper * lanes, (upper + 1) * lanes))


def described_call(dtype, name, *operands):
    """Stands in for `tirx.call_llvm_pure_intrin`, so that all but the instructions themselves is the real code."""
    if name.startswith("llvm.x86.avx512.vpdpbusd."):
        sums, unsigned, signed = operands
        assert (DType.of(unsigned), DType.of(signed)) == ("uint8", "int8")
        count = lanes_of(signed)
        products = unsigned.astype(f"int32x{count}") * signed.astype(f"int32x{count}")
        return named(products, lambda each: sum((shuffle([each], range(i, count, 4)) for i in range(4)), sums))
    if name not in _HALVES:
        return _call(dtype, name, *operands)
    (narrower, count), (element, _, lanes) = _HALVES[name], dtype.partition("x")
    halves = [
        _call(f"{element}x{int(lanes) // 2}", narrower, *(_half(operand, upper) for operand in operands[:count]))
        for upper in range(2)
    ]
    return shuffle(halves, range(int(lanes)))


def _described_bfloat16(sums, a, b):
    words = [tirx.reinterpret("uint32x16", each) for each in (a, b)]
    for shift in (tirx.const(0, "uint32"), tirx.const(16, "uint32")):
        x, w = (tirx.reinterpret("float32x16", word << shift & tirx.const(0xFFFF0000, "uint32")) for word in words)
        sums += x * w
    return sums


def _modelled_call(dtype, name, *operands):
    if not name.startswith("llvm.x86."):
        return _call_with_effects(dtype, name, *operands)
    wide = (
        each.astype("int32") if isinstance(each, tirx.IntImm) and DType.of(each).is_byte else each for each in operands
    )
    return tirx.call_extern("int32", name.replace("llvm.x86.", "model_"), *wide)


def describe_instructions(patch):
    """For a build of a machine `on_avx2`. AMX needs `CC_WITH_AMX_MODEL` too."""
    patch.setattr(tirx, "call_llvm_pure_intrin", described_call)
    patch.setattr(tirx, "call_llvm_intrin", _modelled_call)
    patch.setattr(bfloat16, "add_products", _described_bfloat16)
    patch.setattr(driver, "dispatch_lines", lambda _: dispatch.dispatch_lines([X86_AVX2]))
