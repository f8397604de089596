"""How much stack the kernels take. Only their machine code tells, since LLVM decides what is spilled."""

import re

from opkiln.targets.machines import Architecture

_FUNCTION = re.compile(r"^[0-9a-f]+ <[^$].*>:$|^\s*\.globl\s", re.MULTILINE)  # $ starts Arm's section marks


def deepest_frame(listing: str, architecture: Architecture) -> int:
    """A bound on any one function's frame in objdump's or LLVM's listing, where all frames have fixed sizes."""
    functions = _FUNCTION.split(listing)
    return architecture.saved_stack_bytes + max(_reserved(function, architecture) for function in functions)


def _reserved(function: str, architecture: Architecture) -> int:
    patterns = architecture.stack_reservations
    found = [match.groupdict() for pattern in patterns for match in re.finditer(pattern, function)]
    return sum(_bytes(int(each["bytes"], 0), each) for each in found)


def _bytes(number: int, units: dict[str, str]) -> int:
    if units.get("pages"):  # the rest of such a frame may be taken from another register, so a page is added for it
        return (number + 1) << 12
    return 16 * number if units.get("sixteens") else number
