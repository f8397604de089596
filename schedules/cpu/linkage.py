"""Making the module that TVM built fit to link with others, by changing its LLVM text. No binary tool is needed."""

import re

from opkiln.targets.machines import Cpu

_FLOAT16_HELPER = re.compile(r"^define weak (?:dso_local )?(.*?^}\n)", re.MULTILINE | re.DOTALL)


def linkable(text: str, machine: Cpu) -> str:
    """The kernel becomes the only global symbol, which no shared library exports, and loses its debug information."""
    text = text.replace("define dllexport ", f"define {machine.system.format.kernel_linkage} ")
    text = text.replace("emissionKind: FullDebug", "emissionKind: NoDebug")
    # TVM's float16 conversions are in this variant's instructions, so no other object may be given them.
    bare = _FLOAT16_HELPER.sub("", text)
    uses_float16 = re.search(r"^  .*\bhalf\b", bare, re.MULTILINE)
    return _FLOAT16_HELPER.sub(r"define internal \1", text) if uses_float16 else bare
