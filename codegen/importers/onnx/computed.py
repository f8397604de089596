"""Range, Slice, Pad, Reshape and Expand where the data give a parameter.

Its value may then decide its meaning, so the standard's rules are followed in tensors, and only their result measured.
"""

import math
from functools import reduce

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.onnx.layer import OnnxLayer, checked_axes
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import with_extent
from opkiln.codegen.ops.checks import checked_divisor, unless
from opkiln.codegen.ops.functions import Ceil
from opkiln.codegen.ops.logic import And, Compare, Div, Maximum, Minimum, Mod, Where
from opkiln.codegen.ops.movement import Broadcast, Gather
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, ceil_div, exact_quotient, is_open, least, minimum, most

Value = Size | Tensor  # a tensor is one int64

_MOST_PLANNED = 2**24  # elements at the bounds of a new shape, beyond which the user is asked for a limit


def depends_on_data(layer: OnnxLayer, *inputs: int) -> bool:
    """Whether any element of these inputs is neither a number nor a size."""
    given = [x for x in map(layer.optional, inputs) if x and x.data is None and not is_open(*x.shape)]
    measurer = Measurer(layer.graph)
    return any(measurer.known(x, index) is None for x in given for index in range(x.size))


def _values(layer: OnnxLayer, index: int) -> list[Value]:
    x, measurer = layer.input(index), Measurer(layer.graph)
    sizes, flat = [measurer.known(x, i) for i in range(x.size)], layer.reshape(layer.cast(x, "int64"), (x.size,))
    return [layer.slice(flat, 0, i, 1) if size is None else size for i, size in enumerate(sizes)]


def _tensor(layer: OnnxLayer, value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else layer.graph.shape_tensor([value], "int64")


def _steps_over(layer: OnnxLayer, span: Tensor, step: Tensor) -> Tensor:
    """Their quotient as integers, rounded up."""
    if step.data is not None and step.data.item() == 1:
        return span
    span, step = layer.cast(span, "int64"), checked_divisor(layer.graph, span, layer.cast(step, "int64"))
    return layer.add(Div(), layer.add(Add(), span, layer.add(Mod(), layer.add(Sub(), 0, span), step)), step)


def range_of(layer: OnnxLayer) -> Tensor:
    start, limit, delta = (layer.reshape(x, ()) for x in layer.inputs)
    span = limit if start.data is not None and start.data == 0 else layer.add(Sub(), limit, start)
    if span.dtype.is_float:
        span = layer.add(Div(), *(layer.cast(x, "float64") for x in (span, delta)))
        steps = layer.cast(layer.add(Ceil(), span), "int64")
    else:
        steps = _steps_over(layer, span, delta)
    return layer.affine(layer.counting(Measurer(layer.graph).count(steps), start.dtype), delta, start)


def slice_of(layer: OnnxLayer) -> Tensor:
    x, starts, ends = layer.input(), _values(layer, 1), _values(layer, 2)
    axes = checked_axes(layer.parameter("axes", 3) or range(len(starts)), x.rank)
    steps = _values(layer, 4) if layer.optional(4) else [1] * len(axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(layer, x, axis, _tensor(layer, start), _tensor(layer, end), step)
    return x


def _sliced(layer: OnnxLayer, x: Tensor, axis: int, start: Tensor, end: Tensor, step: Value) -> Tensor:
    """A view if the step is a number."""
    extent, stride = x.shape[axis], layer.add(Clamp(-MAX_ELEMENTS, MAX_ELEMENTS), _tensor(layer, step))
    shift = layer.add(Clamp(-1, 0), stride)  # backwards, the ends lie one place lower
    last = layer.add(Add(), shift, extent)
    first = layer.add(Minimum(), layer.add(Clamp(0), layer.from_start(start, extent)), last)
    past = layer.add(Minimum(), layer.add(Maximum(), layer.from_start(end, extent), shift), last)
    steps = _steps_over(layer, layer.add(Sub(), past, first), stride)
    if stride.data is None:
        places = layer.counting(Measurer(layer.graph).count(steps, most(extent)), "int64")
        return layer.add(Gather(axis), x, layer.affine(places, stride, first))
    # Where the end is the start plus a known length, that bounds the result.
    length = Measurer(layer.graph).difference(end, start) if (number := stride.data.item()) > 0 else None
    longest = most(extent) if length is None or least(length) < 0 else min(most(extent), most(length))
    count = Measurer(layer.graph).count(steps, ceil_div(longest, abs(number)))
    return layer.slice(x, axis, Measurer(layer.graph).count(first, most(extent), "start"), count, number)


def pad_of(layer: OnnxLayer) -> Tensor:
    """Each element of a padded axis is gathered from where the mode says."""
    mode = layer.choice("mode", ("constant", "edge", "reflect", "wrap"))
    x, amounts, given = layer.input(), _values(layer, 1), layer.optional(2)
    value = layer.reshape(given, ()) if given else constant(0, x.dtype)
    axes = checked_axes(layer.parameter("axes", 3) or range(x.rank), x.rank)
    for axis, *pair in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if pair == [0, 0]:
            continue
        extent, (before, after) = _tensor(layer, x.shape[axis]), (_tensor(layer, each) for each in pair)
        total = Measurer(layer.graph).size(layer.add(Add(), layer.add(Add(), extent, before), after))
        # A negative amount cuts first. Places count from the first element that is kept.
        cuts = [layer.add(Clamp(0), layer.add(Sub(), 0, each)) for each in (before, after)]
        kept = layer.add(Sub(), extent, layer.add(Add(), *cuts))
        places = layer.add(Sub(), layer.counting(total, "int64"), layer.add(Clamp(0), before))
        if mode == "constant":
            inside = layer.add(And(), layer.add(Compare("ge"), places, 0), layer.add(Compare("lt"), places, kept))
            x = layer.concat([x, layer.add(Broadcast(with_extent(x.shape, axis, 1)), value)], axis)
            sources = layer.add(Where(), inside, layer.add(Add(), places, cuts[0]), extent)
        else:
            kept = unless(layer.graph, kept, layer.add(Compare("lt"), kept, minimum(total, 1)))
            sources = layer.add(Add(), _repeated(layer, mode, places, kept), cuts[0])
        x = layer.add(Gather(axis), x, sources)
    return x


def _repeated(layer: OnnxLayer, mode: str, places: Tensor, count: Tensor) -> Tensor:
    last = layer.add(Sub(), count, 1)
    if mode == "edge":
        return layer.add(Minimum(), layer.add(Clamp(0), places), last)
    period = count if mode == "wrap" else layer.add(Clamp(1), layer.add(Mul(), last, 2))
    place = layer.add(Mod(), places, period)
    return place if mode == "wrap" else layer.add(Minimum(), place, layer.add(Sub(), period, place))


def reshape_of(layer: OnnxLayer) -> Tensor:
    x, stated = layer.input(), _values(layer, 1)
    if not layer.get("allowzero"):
        stated[: x.rank] = [_unless_zero(layer, new, old) for new, old in zip(stated, x.shape, strict=False)]
    open_axes = [axis for axis, each in enumerate(stated) if isinstance(each, Tensor) or each == -1]
    known = math.prod(each for each in stated if not isinstance(each, Tensor) and each != -1)
    extents = [_tensor(layer, each) for each in stated]
    product = reduce(lambda a, b: layer.add(Mul(), a, b), extents)
    rest = layer.add(Div(), _tensor(layer, x.size), layer.add(Clamp(1), layer.add(Sub(), 0, product)))
    resolved = {i: layer.add(Where(), layer.add(Compare("eq"), extents[i], -1), rest, extents[i]) for i in open_axes}
    if len(open_axes) == 1 and known != 0 and (only := exact_quotient(x.size, known)) is not None:
        x, sizes = unless(layer.graph, x, layer.add(Compare("ne"), *resolved.values(), only)), {open_axes[0]: only}
    else:
        # Beside an extent of 0, the number of elements bounds no other.
        bound = most(x.size) // max(least(known), 1) if x.size else layer.graph.data_limit("its shape")
        # Memory is planned with every extent at its bound at once.
        if bound ** len(open_axes) * most(known) > max(_MOST_PLANNED, most(x.size)):
            bound = min(bound, layer.graph.data_limit("its shape"))
        sizes = {axis: Measurer(layer.graph).size(extent, bound=bound) for axis, extent in resolved.items()}
    sizes |= {axis: each for axis, each in enumerate(stated) if not isinstance(each, Tensor) and each != -1}
    return layer.reshape(x, [sizes[axis] for axis in range(len(stated))])


def _unless_zero(layer: OnnxLayer, new: Value, old: Size) -> Value:
    return layer.add(Where(), layer.add(Compare("eq"), new, 0), old, new) if isinstance(new, Tensor) else new or old


def expand_of(layer: OnnxLayer) -> Tensor:
    """An extent other than 1 stays, whether the shape repeats it or has 1 there."""
    x, stated = layer.input(), _values(layer, 1)
    shape = [*[1] * (len(stated) - x.rank), *x.shape]
    for axis, new in enumerate(stated, len(shape) - len(stated)):
        if shape[axis] == 1:
            shape[axis] = Measurer(layer.graph).size(new) if isinstance(new, Tensor) else new
        else:
            differs = (layer.add(Compare("ne"), _tensor(layer, new), allowed) for allowed in (1, shape[axis]))
            x = unless(layer.graph, x, layer.add(And(), *differs))
    return layer.add(Broadcast(tuple(shape)), x)
