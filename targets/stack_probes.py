"""Windows grows a stack one page at a time, so LLVM calls a routine that touches each page of a large frame.

MSVC's and MinGW's libraries name it differently. With a local one of its own, an object links with either.
"""

from opkiln.targets.machines import AARCH64, X86_64, Cpu

_ROUTINES = {
    # The frame's bytes are in rax, and no register may change.
    X86_64: (
        *("___chkstk_ms:", "__chkstk:"),
        *("push %rcx", "push %rdx", "lea 24(%rsp), %rcx", "mov %rcx, %rdx", "sub %rax, %rdx"),
        *("1:", "sub $4096, %rcx", "cmp %rdx, %rcx", "cmovb %rdx, %rcx", "testb $0, (%rcx)", "cmp %rdx, %rcx"),
        *("jne 1b", "pop %rdx", "pop %rcx", "ret"),
    ),
    # A sixteenth of them is in x15, and only x16 and x17 may change.
    AARCH64: (
        *(".balign 4", "__chkstk:", "mov x16, sp", "sub x17, x16, x15, lsl #4"),
        *("1:", "sub x16, x16, #4096", "cmp x16, x17", "csel x16, x17, x16, lo", "ldr xzr, [x16]", "b.hi 1b", "ret"),
    ),
}


def stack_probe(machine: Cpu) -> tuple[str, ...]:
    """Lines of assembly for each object, or none."""
    return (".text", *_ROUTINES[machine.architecture]) if machine.system.probes_stack else ()
