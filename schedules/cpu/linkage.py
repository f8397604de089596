"""Making the module that TVM built fit to link with others, by changing its LLVM text. No binary tool is needed."""

import re

from opkiln.targets.machines import Cpu
from opkiln.targets.stack_probes import stack_probe

_KERNEL = re.compile(r"^define dllexport (.*) (?=#\d+ )", re.MULTILINE)
_FLOAT16_HELPER = re.compile(r"^define weak (?:dso_local )?(.*?^}\n)", re.MULTILINE | re.DOTALL)


def linkable(text: str, machine: Cpu) -> str:
    """The kernel becomes the only global symbol, which no shared library exports, and loses its debug information."""
    system = machine.system
    text = _KERNEL.sub(rf"define {system.format.kernel_linkage} \1 {system.kernel_attributes} ", text)
    text += "".join(f'module asm "{line}"\n' for line in stack_probe(machine))
    text = text.replace("emissionKind: FullDebug", "emissionKind: NoDebug")
    # TVM's float16 conversions are in this variant's instructions, so no other object may be given them.
    bare = _FLOAT16_HELPER.sub("", text)
    uses_float16 = re.search(r"^  .*\bhalf\b", bare, re.MULTILINE)
    return _FLOAT16_HELPER.sub(r"define internal \1", text) if uses_float16 and not system.converts_float16 else bare
