"""Operator lists: a TOML file with a table for each function of one library."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from opkiln.codegen.importers.core.add import ScaledAdd
from opkiln.codegen.importers.core.base import Operator
from opkiln.codegen.importers.core.clamp import Clamp
from opkiln.codegen.importers.core.custom import listed
from opkiln.codegen.importers.core.hardswish import HardSwish
from opkiln.codegen.importers.core.pooling import GlobalAveragePool
from opkiln.codegen.importers.core.quantized_add import QuantizedAdd
from opkiln.codegen.importers.core.split import Split
from opkiln.codegen.importers.plugins import BY_NAME
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.ranges import END_NAMES
from opkiln.errors import Error, InvalidArgument
from opkiln.schedules.sizes import Shape

FORMAT = 1
OPERATORS: dict[str, type[Operator]] = {
    kind.op: kind for kind in (QuantizedAdd, ScaledAdd, HardSwish, Clamp, Split, GlobalAveragePool)
}


def read_list(path: Path | str, shapes: Mapping[str, Shape] | None = None) -> list[Operator]:
    """The operators in the file's order. `shapes` pins a dimension by its name, or an input as TABLE.INPUT."""
    operators, problems = [], []
    for name, table in _tables(Path(path)).items():
        try:
            operators.append(_operator(name, table))
        except InvalidArgument as error:
            problems.append(f"  [ops.{name}]: {error}")
    if problems:
        raise InvalidArgument("\n".join([f"cannot compile {path}:", *problems]))
    for key, shape in (shapes or {}).items():
        try:
            operators = _pinned(operators, key, shape)
        except InvalidArgument as error:
            raise InvalidArgument(f"--shape {key}={'x'.join(map(str, shape))}: {error}") from None
    return operators


def _tables(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; give the path of an operator list") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}") from None
    for key in document:
        require(key in ("format", "ops"), f"{path} has the {unknown('key', key, ['format', 'ops'])}")
    require("format" in document, f"{path} states no format; make `format = {FORMAT}` its first line")
    version, tables = document["format"], document.get("ops")
    require(type(version) is int and version == FORMAT, f"{path} has format = {version!r}; this opkiln reads {FORMAT}")
    require(isinstance(tables, dict) and tables, f"{path} lists no operators; add a table such as [ops.relu]")
    _check_names(path, document["ops"])
    return document["ops"]


def _check_names(path: Path, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        require(re.search("[A-Za-z0-9]", name), f"{path}: the table name {name!r} needs an ASCII letter or a digit")
        other = seen.setdefault(re.sub("[^A-Za-z0-9]+", "_", name).strip("_").upper(), name)
        require(other == name, f"{path}: the tables {other!r} and {name!r} would have one name in C; rename one")


def unknown(what: str, given: Any, known: Sequence[str]) -> str:
    guess = difflib.get_close_matches(str(given).lower(), known, n=1)
    remedy = f"did you mean {guess[0]!r}?" if guess else f"use one of {', '.join(known)}"
    return f"unknown {what} {given!r}; {remedy}"


def _kind(op: Any) -> type[Operator]:
    problem = unknown("op", op, [*OPERATORS, *BY_NAME]) + " (an operator of your own needs --plugin FILE.py)"
    require(isinstance(op, str) and (op in OPERATORS or op in BY_NAME), problem)
    return OPERATORS.get(op) or listed(BY_NAME[op])


def _spelled_as_listed(op: Any) -> Any:
    """Capitals and separators do not count, so that HardSwish and GlobalAveragePool are found."""
    bare = {name.replace("_", ""): name for name in OPERATORS}
    return bare.get(re.sub("[-_]", "", op.lower()), op) if isinstance(op, str) and op not in BY_NAME else op


def _operator(name: str, table: Any) -> Operator:
    require(isinstance(table, dict), f"it must be a table of keys, not {table!r}")
    require("op" in table, f"the key 'op' is missing; set it to one of {', '.join(OPERATORS)}")
    given = dict(table)
    op = _spelled_as_listed(given.pop("op"))
    kind = _kind(op)
    keys = {field.name: field for field in fields(kind) if field.name != "name"}
    for key in given:
        is_end = kind is QuantizedAdd and key in END_NAMES
        require(not is_end, f"{key} is an input of the built function; leave it out here, and pass it in each call")
        require(key in keys, f"{op} has the {unknown('key', key, list(keys))}")
    missing = [
        key for key, field in keys.items() if field.default is field.default_factory is MISSING and key not in given
    ]
    require(not missing, f"{op} needs {' and '.join(map(repr, missing))}")
    return kind(name=name, **given)


def _pinned(operators: list[Operator], key: str, shape: Shape) -> list[Operator]:
    dims = list(dict.fromkeys(name for operator in operators for name in operator.dims))
    if key in dims:
        require(len(shape) == 1, f"{key!r} is a dimension, so it takes one number")
        return [operator.pinned({key: shape[0]}) for operator in operators]
    values = [_dimensions_from(operator, key, shape) for operator in operators]
    known = [*dims, *(f"{operator.name}.{port.name}" for operator in operators for port in operator.inputs)]
    require(any(found is not None for found in values), unknown("dimension or input", key, known))
    return [operator.pinned(found or {}) for operator, found in zip(operators, values, strict=True)]


def _dimensions_from(operator: Operator, key: str, shape: Shape) -> dict[str, int] | None:
    """What an input's whole shape says of the dimensions, or None if `key` names no input of this operator."""
    for port in operator.inputs:
        if key in (port.name, f"{operator.name}.{port.name}"):
            values: dict[Any, int] = {s: n for s, n in zip(port.shape, shape, strict=False) if isinstance(s, str)}
            fits = [values.get(size, size) for size in port.shape] == [*shape]
            require(fits, f"it does not fit {operator.name}.{port.name}, whose shape is {[*port.shape]}")
            return values
    return None
