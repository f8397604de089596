"""NAME.mjs and its types. Names from a model reach them only as string literals."""

import json
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any

from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.text import braced, paragraphs
from opkiln.codegen.program import Port
from opkiln.codegen.status import Status
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import dimensions_in, most, pinned, spelled

_MARK = "compiled by opkiln for WebAssembly"
_SUFFIXES = (".mjs", ".d.ts", ".d.mts")  # TypeScript looks for the last when it is told to import the first


class _Code(str):
    """JavaScript, where any other string is data."""


def files_of(manifest: Manifest, build_id: str) -> dict[str, str]:
    """`build_id` is the binary's own, so that one from a browser's cache is not run with another's sizes."""
    texts = (_module_text(manifest, build_id), *[_types_text(manifest)] * 2)
    return {manifest.name + suffix: text for suffix, text in zip(_SUFFIXES, texts, strict=True)}


def web_marks(name: str) -> dict[str, str]:
    """The files that only a WebAssembly module has, each with a pattern that is found in it."""
    texts = {name + suffix: rf"\A// {name}, {_MARK}" for suffix in _SUFFIXES}
    return {f"{name}.wasm": rf'(?s)\A\0asm.*?"weights": "{name}_set_weights"', **texts}


def _module_text(manifest: Manifest, build_id: str) -> str:
    def beside(name: str) -> _Code:
        return _Code(f"() => new URL({_literal(f'./{name}')}, import.meta.url)")  # in the form that bundlers follow

    facts = {
        "name": manifest.name,
        "id": build_id,
        "binary": beside(manifest.library_name),
        "weights": beside(manifest.weights_name) if manifest.weights_bytes else None,
        "variants": manifest.variants,
        "statuses": [(status.name, status.meaning) for status in Status],
    }
    lines = [f"{key}: {_literal(value)}," for key, value in facts.items() if value is not None]
    lines += ["functions: [", *(f"  {_literal(_function(each))}," for each in manifest.functions), "],"]
    choosing = re.sub(r"(?m)^export ", "", _text_of("opkiln.targets", "features/wasm32.mjs"))
    return _file(
        manifest, braced("const MODULE =", lines, "};"), [choosing], [_text_of("opkiln.codegen.emit", "js/module.mjs")]
    )


def _types_text(manifest: Manifest) -> str:
    unions = {"Variant": manifest.variants, "Status": [status.c_name for status in Status if status]}
    overloads = [_overload(each, len(manifest.functions) == 1 or not each.name) for each in manifest.functions]
    return _file(
        manifest,
        braced("export interface Run", overloads),
        [f"export type {name} = {_union(members)};" for name, members in unions.items()],
        [_text_of("opkiln.codegen.emit", "js/module.d.ts")],
    )


def _file(manifest: Manifest, *parts: Iterable[str]) -> str:
    return "\n".join(paragraphs([f"// {manifest.name}, {_MARK}. Do not edit."], *parts)) + "\n"


def _text_of(package: str, path: str) -> str:
    return resources.files(package).joinpath(path).read_text(encoding="ascii").rstrip()


def _literal(value: Any) -> str:
    """The keys of a dict are opkiln's own. Those without a value are left out."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key}: {_literal(each)}' for key, each in value.items() if each is not None)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return value if isinstance(value, _Code) else json.dumps(value).replace("<", r"\u003c")  # or it could end a script


def _map(pairs: Iterable[tuple[str, Any]]) -> _Code:
    return _Code(f"new Map({_literal([*pairs])})")


def _names_of(signature: Signature) -> list[str]:
    return [name for name in (signature.name, signature.alias, signature.symbol) if name is not None]


def _function(signature: Signature) -> dict[str, Any]:
    formulas = {
        text: _Code("(of) => " + spelled(size, lambda name: f"of({_literal(name)})", "Math.max", "Math.floor({}/{})"))
        for text, size in signature.derived_sizes.items()
        if text not in (signature.bounds or {})
    }
    return {
        "name": next(filter(None, _names_of(signature))),
        "names": _names_of(signature),
        "symbol": signature.symbol,
        "workspace": signature.workspace_symbol,
        "dims": signature.dims,
        "bounds": _map((signature.bounds or {}).items()),
        "formulas": _map(formulas.items()),
        "inputs": [_port(port, signature) for port in signature.inputs],
        "outputs": [_port(port, signature) for port in signature.outputs if port.role != "state"],
        "stateBytes": signature.outputs[-1].shape[0] if signature.states else None,
        "extents": signature.state_extents if signature.states else None,
    }


def _port(port: Port, signature: Signature) -> dict[str, Any]:
    def room(size: int | str) -> int | str:
        value = parsed(size, signature.dims)
        is_measured = any(each.name in signature.measured for each in dimensions_in(value))
        return max(most(pinned(value, signature.bounded)), 0) if is_measured else size

    rooms = tuple(map(room, port.shape))
    return {
        **{"name": port.name, "names": port.names, "dtype": port.dtype, "shape": port.shape, "strides": port.strides},
        **{"scale": port.scale, "zeroPoint": port.zero_point, "default": port.default},
        "room": None if rooms == port.shape else rooms,  # the largest shape, where the data decides
        "isSize": port.role == "size" or None,
    }


def _union(names: Iterable[str]) -> str:
    return " | ".join(map(_literal, names))


def _array_type(port: Port) -> str:
    dtype = DType(port.dtype)
    stored = DType.uint16 if dtype.is_float and dtype.bits == 16 else dtype.stored
    return f"{'Big' * (stored.is_integer and stored.bits == 64)}{stored.title()}Array"


def _overload(signature: Signature, is_default: bool) -> str:
    inputs = []
    for port in signature.inputs:
        array = _array_type(port) + " | Uint8ClampedArray" * (port.dtype == DType.uint8)
        optional = "?" * (port.default is not None or len(port.names) > 1)
        inputs += [f"{_literal(name)}{optional}: Input<{array}>" for name in port.names]
    outputs = [f"{_literal(port.name)}: Shaped<{_array_type(port)}>" for port in signature.results]
    optional = "?" * is_default
    options = f"options{optional}: RunOptions & {{ function{optional}: {_union(filter(None, _names_of(signature)))} }}"
    return f"(inputs: {{ {'; '.join(inputs)} }}, {options}): {{ {'; '.join(outputs)} }};"
