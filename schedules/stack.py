"""How much stack a kernel takes, read from its assembly. Kernels have no recursion and no arrays of run-time size."""

import re

_OUTSIDE_THE_FRAME = 384  # saved registers, x86's red zone, and aligning the stack pointer
_X86_FRAME = re.compile(r"subq\s+\$(\d+), %rsp")
_ARM_FRAME = re.compile(r"sub\S*\s+\w+, sp, #(\d+)(, lsl #12)?|(?:sub\S*\s+sp, #|\[sp, #-)(\d+)")


def stack_bytes(assembly: str) -> int:
    """An upper bound: every instruction that moves the stack pointer down is counted."""
    x86 = sum(map(int, _X86_FRAME.findall(assembly)))
    arm = sum(int(size or small) << (12 if shifted else 0) for size, shifted, small in _ARM_FRAME.findall(assembly))
    return x86 + arm + _OUTSIDE_THE_FRAME
