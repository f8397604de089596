"""Each input's shape, from the model's declaration and the user's `--shape` and `--dim` flags."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import DIMENSION_NAME

Notice = Callable[[str], None]
Declared = Sequence[int | str | None] | None  # numbers, symbols and unknown sizes; or not even a rank


def stated_shapes(declared: Mapping[str, Declared], request: SizeRequest, notice: Notice) -> dict[str, StatedShape]:
    """In numbers and the names of `request.dims`. What one flag makes of a symbol holds for every input."""
    check_shape_names(request.shapes, declared)
    symbols: dict[str, int | str] = {}
    for name, shape in request.shapes.items():
        _bind_symbols(name, declared[name], shape, symbols)
        if unbounded := [size for size in shape if isinstance(size, str) and size not in request.dims]:
            raise InvalidArgument(f"the dimension {unbounded[0]!r} has no bounds; pass {_dim_flag(unbounded[0])}")
    symbols |= {name: name for name in request.dims}
    stated, problems = dict(request.shapes), []
    for name, dims in declared.items():
        if name in stated:
            continue
        if dims is None:
            problems.append(f"input {name!r} has no shape; pass {_shape_flag(name, ['D0', 'D1', '...'])}")
            continue
        known = [symbols.get(dim) if isinstance(dim, str) else dim for dim in dims]
        batch_is_open = known[:1] == [None]
        known[:batch_is_open] = [1] * batch_is_open
        if None in known:
            example = [size if isinstance(size, int) else dim for size, dim in zip(known, dims, strict=True)]
            problems.append(f"input {name!r} has the open shape {_shape_text(dims)}; pass {_shape_flag(name, example)}")
            continue
        stated[name] = tuple(size for size in known if size is not None)
        if batch_is_open:
            other = _shape_flag(name, ["N", *known[1:]])
            notice(f"input {name!r} has an open batch, which is taken as 1; pass {other} for another")
    if problems:
        lines = [f"{problem}, with a number for each name" for problem in problems]
        raise InvalidArgument("\n".join([*lines, "or keep a named dimension open with --dim NAME=LEAST..MOST"]))
    return {name: stated[name] for name in declared}


def check_shape_names(shapes: Iterable[str], inputs: Collection[str]) -> None:
    if unknown := [name for name in shapes if name not in inputs]:
        known = ", ".join(map(repr, inputs)) or "none"
        raise InvalidArgument(f"--shape names {unknown[0]!r}, which is no input of the model; its inputs are {known}")


def check_dimension_names(request: SizeRequest, declared: Mapping[str, Declared]) -> None:
    """The symbols of an input that has a `--shape` do not count."""
    shapes = {**declared, **request.shapes}.values()
    names = dict.fromkeys(size for shape in shapes for size in shape or () if isinstance(size, str))
    if unknown := [name for name in request.dims if name not in names]:
        known = f"their dimensions are {', '.join(map(repr, names))}" if names else "none of them has a name"
        raise InvalidArgument(
            f"--dim names {unknown[0]!r}, which is no dimension of the model's inputs; {known}. "
            "An axis gets a name from a flag such as --shape INPUT=batch,3,height,width"
        )


def identifiers(names: Collection[str]) -> dict[str, str]:
    """A distinct identifier for each dimension, since a model may call one "past + 1"."""
    found = {name: name for name in names if DIMENSION_NAME.fullmatch(name)}
    for name in (name for name in names if name not in found):
        word = "_".join("".join(c if c.isascii() and c.isalnum() else " " for c in name).split())
        word = word if DIMENSION_NAME.fullmatch(word) else f"dim_{word}".rstrip("_")
        while word in found.values():
            word += "_"
        found[name] = word
    return {name: found[name] for name in names}


def _bind_symbols(name: str, dims: Declared, shape: StatedShape, symbols: dict[str, int | str]) -> None:
    """A name may also open an axis that the model declares as fixed."""
    if dims is None:
        return
    pairs = list(zip(dims, shape, strict=False))
    if len(dims) != len(shape) or any(isinstance(d, int) and isinstance(n, int) and d != n for d, n in pairs):
        sizes = ("," if any(isinstance(size, str) for size in shape) else "x").join(map(str, shape))
        flag = shlex.quote(f"{name}={sizes}")
        raise InvalidArgument(
            f"--shape {flag} does not fit input {name!r}, whose shape is {_shape_text(dims)}; "
            "keep its rank and its fixed dimensions"
        )
    for dim, size in pairs:
        if isinstance(dim, str):
            symbols.setdefault(dim, size)


def _shape_text(dims: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def _shape_flag(name: str, dims: Sequence[int | str | None]) -> str:
    sizes = "x".join(f"D{axis}" if dim is None else str(dim).upper() for axis, dim in enumerate(dims))
    return f"--shape {shlex.quote(f'{name}={sizes}')}"


def _dim_flag(name: str) -> str:
    return f"--dim {shlex.quote(f'{name}=LEAST..MOST')}"
