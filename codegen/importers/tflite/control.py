"""TFLite's loops, branches and resource variables."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.branches import branched
from opkiln.codegen.importers.common import AfterBlocker, Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.loops import counting, one_size, repeated, repeated_while
from opkiln.codegen.importers.tflite.layer import Subgraph, TfliteLayer
from opkiln.codegen.importers.tflite.records import FileModel
from opkiln.codegen.importers.tflite.variables import INITIALIZER, handle_key
from opkiln.codegen.ops.base import require
from opkiln.schedules.sizes import Size, ceil_div, maximum, minimum


def _body(layer: TfliteLayer, option: str) -> Subgraph:
    layer.get(option)
    require(option in layer.bodies, "it names no subgraph")
    return layer.bodies[option]


def _with_variables(layer: TfliteLayer, run: Callable[..., Sequence[Tensor]], *values: Tensor) -> list[Tensor]:
    """The variables that change come last, among the arguments and among the results."""
    count = len(values) - len(layer.variables.changing)
    layer.variables.restore(values[count:])
    return [*run(*values[:count]), *layer.variables.current]


def _keeping_variables(layer: TfliteLayer, results: Sequence[Tensor]) -> Sequence[Tensor]:
    count = len(results) - len(layer.variables.changing)
    layer.variables.restore(results[count:])
    return results[:count]


def _if(layer: TfliteLayer, condition: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    arguments = (*inputs, *layer.variables.current)
    then, otherwise = (
        partial(_with_variables, layer, _body(layer, f"{arm}SubgraphIndex").run, *arguments) for arm in ("Then", "Else")
    )
    return _keeping_variables(layer, branched(layer, condition, then, otherwise))


def _while(layer: TfliteLayer, *inputs: Tensor) -> Sequence[Tensor]:
    test, body = _body(layer, "CondSubgraphIndex"), _body(layer, "BodySubgraphIndex")
    require(len(test.model.outputs) == 1, "its condition is not one bool")
    increments = _increments(body.model)
    count, is_exact = _trip_count(layer, test.model, test.model.outputs[0], inputs, increments)

    def advance(number: Size, carried: Sequence[Tensor]) -> Sequence[Tensor]:
        return _with_variables(layer, body.run, *carried)

    def tested(values: Sequence[Tensor]) -> list[Tensor]:
        going, *variables = _with_variables(layer, test.run, *values)
        return [going, *values[: len(inputs)], *variables]

    initial = [*inputs, *layer.variables.current]
    step = counting(advance, layer, initial, increments)
    if count is not None and is_exact:
        return _keeping_variables(layer, repeated(layer, count, initial, step))
    results = repeated_while(layer, count, tested(initial), lambda number, carried: tested(step(number, carried[1:])))
    return _keeping_variables(layer, results)


def _increments(body: FileModel) -> dict[int, int]:
    """By position, the constant that a pass adds to a value. Weights are handed on as they are."""
    makers, found = {index: operator for operator in body.operators for index in operator.outputs}, {}
    for position, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=False)):
        maker = makers.get(new)
        if new == old:
            found[position] = 0
        elif maker and maker.kind == "ADD" and old in maker.inputs and not maker.options.get("FusedActivationFunction"):
            other = body.tensors[sum(maker.inputs) - old] if len(maker.inputs) == 2 else body.tensors[old]
            if other.data is not None and other.data.size == 1 and other.dtype in ("int32", "int64"):
                found[position] = other.data.item()
    return found


def _trip_count(
    layer: TfliteLayer, test: FileModel, flag: int, inputs: Sequence[Tensor], increments: Mapping[int, int]
) -> tuple[Size | None, bool]:
    """The most passes, where the condition compares counters with sizes, and whether nothing can end them sooner."""

    def line(index: int) -> tuple[Size | None, int]:
        """Its first value and its increment."""
        if (stored := test.tensors[index]).data is not None and stored.dtype in ("int32", "int64"):
            return one_size(constant(stored.data)), 0
        position = test.inputs.index(index) if index in test.inputs else -1
        is_whole = position in increments and position < len(inputs) and inputs[position].dtype in ("int32", "int64")
        return (one_size(inputs[position]), increments[position]) if is_whole else (None, 0)

    bounds: list[Size | None] = []
    needed = {flag}
    for operator in (each for each in reversed(test.operators) if needed.intersection(each.outputs)):
        needed.difference_update(operator.outputs)
        if operator.kind == "LOGICAL_AND":
            needed.update(operator.inputs)
        elif operator.kind == "LESS" and len(operator.inputs) == 2:
            (start, increment), (end, drift) = map(line, operator.inputs)
            if start is None or end is None or increment <= 0 or drift:
                bounds.append(None)
            else:
                bounds.append(maximum(ceil_div(end - start, increment), 0))
        else:
            bounds.append(None)
    sizes = [size for size in bounds if size is not None]
    is_plain = not needed and all(operator.kind in ("LESS", "LOGICAL_AND") for operator in test.operators)
    return minimum(*sizes) if sizes else None, is_plain and len(sizes) == len(bounds)


def _call_once(layer: TfliteLayer) -> Sequence[Tensor]:
    """The reader has run it, before anything else."""
    _body(layer, INITIALIZER)
    if layer.graph.enclosing:
        raise Unsupported("it lies in a loop or a branch", "initialize the variables in the main graph")
    return ()


def _handle(layer: TfliteLayer) -> Tensor:
    return layer.variables.handle(handle_key({name: layer.get(name) for name in ("Container", "SharedName")}))


def _read(layer: TfliteLayer, handle: Tensor) -> Tensor:
    value = layer.variables.values.get(layer.variables.key_of(handle))
    if value is None and layer.graph.blockers:
        raise AfterBlocker
    if value is None:
        raise Unsupported("it reads a variable that nothing has assigned", "export the model with its initializer")
    return value


def _assign(layer: TfliteLayer, handle: Tensor, value: Tensor) -> Sequence[Tensor]:
    layer.variables.assign(layer.variables.key_of(handle), value)
    return ()


TRANSLATORS: dict[str, Translator] = {
    "ASSIGN_VARIABLE": _assign,
    "CALL_ONCE": _call_once,
    "IF": _if,
    "READ_VARIABLE": _read,
    "VAR_HANDLE": _handle,
    "WHILE": _while,
}
WITHOUT_OUTPUTS = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF")
