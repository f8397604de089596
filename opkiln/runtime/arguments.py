"""From a caller's arrays to exactly what a module's C function takes, and back from what it gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.emit.text import shape_text
from opkiln.codegen.program import Port
from opkiln.codegen.status import INVALID_VALUES, Status, describe_status
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.state import aligned_bytes, holding, stored_sizes, values_in
from opkiln.schedules.dtypes import DType
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import dimensions_in, is_open, most, pinned, spanned

Sizes = dict[str, int]  # the run-time dimensions that are known so far


@dataclass(frozen=True)
class Arguments:
    """In the function's order. Each array has its port's type, shape and strides."""

    signature: Signature
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]  # one whose shape depends on the data is flat, and as long as it can get
    sizes: Sizes
    dims: list[int]

    def results(self, outputs: Sequence[np.ndarray] | None = None, with_state: bool = True) -> dict[str, np.ndarray]:
        """By name and in their real shapes, after a call that has filled its outputs or these copies of them."""
        signature, outputs = self.signature, self.outputs if outputs is None else outputs
        named = {port.name: y for port, y in zip(signature.outputs, outputs, strict=True) if port.role != "state"}
        sizes = self.sizes | {name: int(named[name]) for name in signature.measured}
        for port in signature.results if signature.measured else ():
            if not _is_settled(port, self.sizes):
                shape = [pinned(parsed(size), sizes) for size in port.shape]
                named[port.name] = named[port.name][: math.prod(shape)].reshape(shape).copy()
        return named | values_in(signature, outputs[-1]) if signature.states and with_state else named


class Outputs(dict[str, Any]):
    """Results under their tensors' own names, which a signature's names find too."""

    _own_names: Mapping[str, str] = {}

    @classmethod
    def of(cls, ports: Sequence[Port], values: Iterable[Any]) -> dict[str, Any]:
        """A plain dict where there are no other names."""
        plain = {port.name: value for port, value in zip(ports, values, strict=True)}
        if not any(port.aliases for port in ports):
            return plain
        outputs = cls(plain)
        outputs._own_names = own_names(ports)
        return outputs

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._own_names.get(name, name))

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self._own_names.get(name, name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._own_names.get(name, name), default)


def bind(
    signature: Signature,
    inputs: Mapping[str, Any],
    out: Mapping[str, np.ndarray] | None = None,
    dims: Mapping[str, int] | None = None,
    state: np.ndarray | None = None,
) -> Arguments:
    """Inputs are copied only where their layout is not the port's. `dims` gives what no array shows.

    Without a `state` buffer, `inputs` also has the value of each state.
    """
    sizes, held = dict(dims or {}), [part.input for part in signature.states or () if state is None]
    inputs = by_own_names("input", inputs, [*signature.inputs, *held], all_needed=True)
    out = by_own_names("output", {} if out is None else out, signature.results, all_needed=False)
    arrays, matched = {}, set()  # a decoder has scores of inputs of one shape
    for port in (*signature.inputs, *held):
        array = arrays[port.name] = _input_array(port, inputs[port.name])
        if (shapes := (port.shape, array.shape)) not in matched:
            match_shape(f"input {port.name!r}", port, array.shape, sizes)
            matched.add(shapes)
    if signature.bounds:
        _check_sizes(signature, sizes, {} if state is None else stored_sizes(signature, state))
    for text, size in signature.derived_sizes.items():
        if not is_open(value := pinned(size, sizes)):
            sizes[text] = value
    for port in signature.results:
        if port.name in out:
            _check_out(port, out[port.name], sizes, signature)
    laid_out = [_laid_out(port, arrays[port.name], sizes) for port in signature.inputs]
    outputs = [
        out[port.name] if port.name in out else _new_output(port, sizes, signature)
        for port in signature.outputs
        if port.role != "state"
    ]
    if out:
        _check_overlap(signature, out, laid_out)
    if signature.states:
        outputs.append(holding(signature, {p.name: arrays[p.name] for p in held}, sizes) if state is None else state)
    return Arguments(signature, laid_out, outputs, sizes, _known(signature.dims, sizes))


def _check_sizes(signature: Signature, sizes: Sizes, stored: Sizes) -> None:
    """As the function will, but with a reason, and before anything is allocated. Learns the state's own sizes."""
    bounds = signature.bounds or {}
    for name, size in stored.items():
        if sizes.setdefault(name, max(size, bounds[name][0])) != size and size > 0 and name in signature.dims:
            raise InvalidArgument(f"{name} is {sizes[name]}, but the state has {size}; reset it or use a new one")
    for name, (low, high) in bounds.items():
        if not low <= sizes.get(name, low) <= high:
            remedy = "reset the state, or build" if name not in signature.dims else "build"
            raise InvalidArgument(
                f"{name} is {sizes[name]}, and the module takes {low} to {high} ({Status.BAD_DIMENSION.c_name}); "
                f"{remedy} it with a wider --dim"
            )
    for rule in signature.rules or ():
        if not is_open((limit := rule.at(sizes)).size) and not limit.always_holds:
            values = ", ".join(f"{each.name}={sizes[each.name]}" for each in dimensions_in(parsed(rule.size)))
            raise InvalidArgument(
                f"{values} breaks a rule of the model ({Status.BAD_DIMENSION.c_name}): {rule.what}: {rule.at({})}"
            )


def _is_settled(port: Port, sizes: Sizes) -> bool:
    return all(isinstance(size, int) or size in sizes for size in port.shape)


def _new_output(port: Port, sizes: Sizes, signature: Signature) -> np.ndarray:
    if not signature.measured or _is_settled(port, sizes):
        return new_array(port, sizes)
    count = math.prod(max(most(pinned(parsed(size), sizes | signature.measured)), 0) for size in port.shape)
    return new_array(Port(port.name, port.dtype, (count,)), sizes)


def check_status(signature: Signature, status: int, dims: Sequence[int] = ()) -> None:
    if status:
        kind = InvalidArgument if status in INVALID_VALUES else Error
        sizes = ", ".join(f"{name}={size}" for name, size in zip(signature.dims, dims, strict=False))
        cause = f" for {sizes}" if sizes and status == Status.BAD_DIMENSION else ""
        raise kind(f"{signature.symbol} returned {describe_status(status)}{cause}")


def own_names(ports: Sequence[Port]) -> dict[str, str]:
    """The port's own name for every name that one goes by."""
    return {name: port.name for port in ports for name in port.names}


def by_own_names(role: str, given: object, ports: Sequence[Port], all_needed: bool) -> dict[str, Any]:
    """What a caller gave, with its names checked."""
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{role}s come as a dict by name ({listed(ports)}), not as a {type(given).__name__}")
    if given.keys() == {port.name for port in ports} or not (given or all_needed):
        return dict(given)
    known, values, problems = own_names(ports), {}, []
    for name, value in given.items():
        if name not in known:
            problems.append(f"there is no {role} {name!r}")
        elif known[name] in values:
            problems.append(f"the {role} {known[name]!r} is given under two of its names")
        else:
            values[known[name]] = value
    if all_needed:
        values = {port.name: np.array(port.default, port.dtype) for port in ports if port.default is not None} | values
        problems += [f"the {role} {port.name!r} is missing" for port in ports if port.name not in values]
    if problems:
        raise InvalidArgument(f"{'; '.join(problems)}; the {role}s are {listed(ports)}")
    return values


def match_shape(what: str, port: Port, shape: Sequence[int], sizes: Sizes) -> None:
    """Check a shape against the port's, and learn run-time dimensions from it."""
    if len(shape) == len(port.shape):
        pairs = zip(port.shape, shape, strict=True)
        if all(
            size == (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted) for wanted, size in pairs
        ):
            return
    wanted = [f"{size}={sizes[size]}" if isinstance(size, str) and size in sizes else size for size in port.shape]
    raise InvalidArgument(f"{what} has the shape {shape_text(shape)}, and must have {shape_text(wanted)}")


def new_array(port: Port, sizes: Sizes) -> np.ndarray:
    """An unset array in the port's layout. A stride that is still open becomes the dense one."""
    shape, item = _known(port.shape, sizes), DType(port.dtype).bytes
    if port.strides is None:
        return np.ndarray(shape, port.dtype, aligned_bytes(math.prod(shape) * item))
    strides, span = [0] * len(shape), 1
    for axis in reversed(range(len(shape))):
        wanted = port.strides[axis]
        strides[axis] = sizes.setdefault(wanted, span) if isinstance(wanted, str) else wanted
        span = strides[axis] * max(shape[axis], 1)
    reach = 0 if 0 in shape else spanned(shape, strides)
    return np.ndarray(shape, port.dtype, aligned_bytes(reach * item), strides=[stride * item for stride in strides])


def _known(values: Iterable[int | str], sizes: Sizes) -> list[int]:
    try:
        return [sizes[value] if isinstance(value, str) else value for value in values]
    except KeyError as error:
        raise InvalidArgument(f"no input shows the run-time dimension {error}; pass the outputs as out=") from None


def _input_array(port: Port, value: Any) -> np.ndarray:
    """Arrays must have the port's type. Python's numbers and lists have none, and take it if they fit."""
    if type(value) is np.ndarray and value.dtype == port.dtype:
        return value
    if isinstance(value, np.ndarray) and not value.shape and value.dtype in (float, int):
        value = value.item()  # as np.savez stores a Python number
    fitting = "biuf" if DType(port.dtype).is_float else "biu"
    try:
        array = np.asarray(value)
        if isinstance(value, int | float | list | tuple) and array.dtype.kind in fitting:
            with np.errstate(over="ignore"):
                return np.array(value, port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"input {port.name!r} is no {port.dtype} array: {error}") from error
    if array.dtype != port.dtype and array.dtype.name != port.dtype:  # the name is the same in either byte order
        remedy = f"convert it with astype({port.dtype!r})"
        if array.dtype.kind == "f" and isinstance(port.scale, float):
            remedy = f"quantize it with the scale {port.scale:.9g} and the zero point {port.zero_point}"
        raise InvalidArgument(f"input {port.name!r} has the type {array.dtype}, and must have {port.dtype}; {remedy}")
    return array


def _has_layout(port: Port, array: np.ndarray, sizes: Sizes) -> bool:
    """Whether C can use the array as it lies. If so, run-time strides are learnt from it."""
    if array.dtype != port.dtype or not array.flags.aligned:
        return False
    if port.strides is None:
        return array.flags.c_contiguous
    learnt, span = dict(sizes), 1
    for size, step, wanted in reversed(list(zip(array.shape, array.strides, port.strides, strict=True))):
        matters = size > 1 and array.size > 0  # numpy reports any stride for other axes
        found = step // array.itemsize if matters else span
        stride = learnt.setdefault(wanted, found) if isinstance(wanted, str) else wanted
        if matters and (stride != found or found < span):
            return False
        span = stride * max(size, 1)
    sizes.update(learnt)
    return True


def _laid_out(port: Port, array: np.ndarray, sizes: Sizes) -> np.ndarray:
    if _has_layout(port, array, sizes):
        return array
    copy = new_array(port, sizes)
    copy[...] = array
    return copy


def _check_out(port: Port, array: object, sizes: Sizes, signature: Signature) -> None:
    what = f"out[{port.name!r}]"
    if signature.measured and not _is_settled(port, sizes):
        raise InvalidArgument(f"the shape of {what} depends on the data; leave it out")
    if not isinstance(array, np.ndarray) or array.dtype != port.dtype:
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise InvalidArgument(f"{what} must be a numpy array of {port.dtype}, not {found}")
    match_shape(what, port, array.shape, sizes)
    if not array.flags.writeable:
        raise InvalidArgument(f"{what} is read-only; pass a writable array")
    if not _has_layout(port, array, sizes):
        layout = "be C-contiguous" if port.strides is None else f"have the element strides {shape_text(port.strides)}"
        raise InvalidArgument(f"{what} must {layout} and be aligned to its type, since it is written in place")


def _check_overlap(signature: Signature, out: Mapping[str, np.ndarray], inputs: Sequence[np.ndarray]) -> None:
    others = [(f"input {port.name!r}", array) for port, array in zip(signature.inputs, inputs, strict=True)]
    for name, array in out.items():
        for other, other_array in others:
            if np.shares_memory(array, other_array):
                raise InvalidArgument(f"out[{name!r}] overlaps {other}; each output needs memory of its own")
        others.append((f"out[{name!r}]", array))


def listed(ports: Sequence[Port]) -> str:
    return ", ".join(" or ".join(map(repr, port.names)) for port in ports) or "none"
