"""Pieces of C text. Names from a model are data, so they reach C only through `comment` and `Identifiers`."""

import re
from collections.abc import Iterable
from importlib import resources

from opkiln.codegen.emit.system_names import OTHER_SYSTEM_NAMES, STANDARD_HEADERS
from opkiln.codegen.program import Port
from opkiln.errors import InvalidArgument

_LONGEST_IDENTIFIER = 120
_LONGEST_COMMENT = 400


def c_file(name: str) -> str:
    """The text of a file in the folder c/."""
    return resources.files("opkiln.codegen.emit").joinpath("c", name).read_text(encoding="utf-8")


def comment(text: str) -> str:
    """A one-line ASCII comment, whatever the text holds."""
    plain = text[:_LONGEST_COMMENT].encode("unicode_escape").decode("ascii")
    # A backslash parts the pairs that close a comment, open one, or start a trigraph.
    return "/* " + re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1\\", plain) + " */"


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def braced(opening: str, body: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *indent(body), closing]


def paragraphs(*groups: Iterable[str]) -> list[str]:
    """The groups' lines, with an empty line between each two that have any."""
    return [line for group in map(list, groups) if group for line in ("", *group)][1:]


def shape_text(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def port_text(port: Port) -> str:
    text = f"{port.dtype}{shape_text(port.shape)}"
    if port.strides is not None:
        text += f", strides {shape_text(port.strides)}"
    if isinstance(port.scale, tuple):
        text += ", quantized per axis (see the manifest)"
    elif port.scale is not None:
        text += f", scale {port.scale:.9g}, zero point {port.zero_point}"
    return text


def _word(text: str) -> str:
    """Letters, digits and single underscores: C++ reserves double ones."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text)[:_LONGEST_IDENTIFIER].strip("_")


class Identifiers:
    """Hands out identifiers that differ even in upper case. The prefix keeps them clear of keywords and macros."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, prefix: str, text: str) -> str:
        wanted = identifier = f"{prefix}_{_word(text)}" if _word(text) else prefix
        number = 1
        while identifier.upper() in self._taken:
            number += 1
            identifier = f"{wanted}_{number}"
        self._taken.add(identifier.upper())
        return identifier


def default_module_name(text: str) -> str:
    """A valid module name that resembles a file's, and hides no header or library of the system."""
    word = _word(text)
    is_free = _is_module_name(word) and word not in STANDARD_HEADERS | OTHER_SYSTEM_NAMES
    return word if is_free else f"model_{word}".rstrip("_")


def check_module_name(name: str) -> None:
    """For a module that is about to be built."""
    check_symbol_prefix(name)
    if name in STANDARD_HEADERS:
        raise InvalidArgument(
            f"a module named {name!r} would hide the C library's <{name}.h> from programs that use it; "
            f"choose another name, for example {default_module_name(name)!r}"
        )


def check_symbol_prefix(name: str) -> None:
    if not _is_module_name(name):
        raise InvalidArgument(
            f"the name {name!r} cannot start C symbols: use up to 200 letters, digits and underscores, a letter first, "
            f"and not opkiln_pool; for example {default_module_name(str(name))!r}"
        )


def _is_module_name(name: str) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,199}", name)) and name != "opkiln_pool"
