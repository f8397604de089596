"""TFLite's fused recurrent layers. Each gives its outputs, and then the new values of its variable inputs.

Hybrid ones, with int8 weights and float32 activations, have their weights dequantized at build time.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tflite import ActivationFunctionType as Activation

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.loops import backwards, scanned
from opkiln.codegen.importers.tflite import integer_recurrent
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.importers.tflite.lstm_inputs import LstmInputs
from opkiln.codegen.importers.tflite.windows import float_weights
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Rsqrt, Sigmoid, Tanh
from opkiln.codegen.ops.products import MatMul

_NORMALIZATION_EPSILON = 1e-8

# From [steps, batch, features] and a direction's inputs to its last states, and then every step's output.
Direction = Callable[[TfliteLayer, Tensor, Sequence[Tensor | None]], Sequence[Tensor]]


def _activated(layer: TfliteLayer, x: Tensor) -> Tensor:
    return layer.add(Tanh(), x) if layer.get("FusedActivationFunction") == Activation.TANH else layer.activated(x)


def _clipped(layer: TfliteLayer, x: Tensor, option: str) -> Tensor:
    return layer.add(Clamp(-limit, limit), x) if (limit := layer.get(option)) > 0 else x


def _matrix(layer: TfliteLayer, *weights: Tensor) -> Tensor:
    """The second operand of a product, whose columns are the rows of all these."""
    return layer.transpose(layer.concat([float_weights(layer, w) for w in weights], 0), (1, 0))


def _normalized(layer: TfliteLayer, x: Tensor) -> Tensor:
    centered = layer.add(Sub(), x, layer.mean(x, (1,)))
    variance = layer.mean(layer.add(Mul(), centered, centered), (1,))
    return layer.add(Mul(), centered, layer.add(Rsqrt(), layer.add(Add(), variance, _NORMALIZATION_EPSILON)))


def _lstm(layer: TfliteLayer, x: Tensor, operands: Sequence[Tensor | None]) -> Sequence[Tensor]:
    given, add = LstmInputs.of(operands), layer.add
    if x.quant:
        return integer_recurrent.lstm(layer, x, given)
    early_bias = [] if given.norms else [layer.concat([*given.biases.values()], 0)]
    projected = add(MatMul(), x, _matrix(layer, *given.weights.values()), *early_bias)
    recurrent = _matrix(layer, *given.recurrent.values())
    peepholes = {gate: float_weights(layer, w) for gate, w in given.peepholes.items()}

    def step(h: Tensor, c: Tensor, row: Tensor) -> list[Tensor]:
        sums = given.by_gate(layer, add(Add(), add(MatMul(), h, recurrent), row))

        def level(gate: str, memory: Tensor) -> Tensor:
            total = add(Add(), sums[gate], add(Mul(), memory, peepholes[gate])) if gate in peepholes else sums[gate]
            if not given.norms:
                return total
            return layer.affine(_normalized(layer, total), given.norms[gate], given.biases[gate])

        keep = add(Sigmoid(), level("forget", c))
        admit = add(Sigmoid(), level("input", c)) if "input" in sums else add(Sub(), 1, keep)
        c = add(Add(), add(Mul(), keep, c), add(Mul(), admit, _activated(layer, level("cell", c))))
        c = _clipped(layer, c, "CellClip")
        h = add(Mul(), add(Sigmoid(), level("output", c)), _activated(layer, c))
        if given.projection:
            h = add(MatMul(), h, _matrix(layer, given.projection), *filter(None, [given.projection_bias]))
            h = _clipped(layer, h, "ProjClip")
        return [h, c, h]

    layer.get("ProjClip")  # it is idle without a projection
    return scanned(layer, [projected], given.states(layer, x), step)


def _rnn(layer: TfliteLayer, x: Tensor, operands: Sequence[Tensor | None]) -> Sequence[Tensor]:
    weights, recurrent, bias, state = filter(None, operands)
    matrix = _matrix(layer, recurrent)

    def step(h: Tensor, row: Tensor) -> list[Tensor]:
        return [_activated(layer, layer.add(Add(), layer.add(MatMul(), h, matrix), row))] * 2

    return scanned(layer, [layer.add(MatMul(), x, _matrix(layer, weights), bias)], [state], step)


def _time_first(layer: TfliteLayer, x: Tensor) -> Tensor:
    """And back again."""
    return x if layer.get("TimeMajor", None) in (None, True) else layer.transpose(x, (1, 0, 2))


def _one_way(direction: Direction, layer: TfliteLayer, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    if x.rank == 2:
        *states, y = direction(layer, layer.with_axis(x, 0), operands)
        return [layer.without_axes(y, [0]), *states]
    *states, y = direction(layer, _time_first(layer, x), operands)
    return [_time_first(layer, y), *states]


def _both_ways(
    direction: Direction, layer: TfliteLayer, x: Tensor, parts: Sequence[Sequence[Tensor | None]]
) -> list[Tensor]:
    """`parts` has each direction's inputs, and then the auxiliary ones."""
    if any(each and each.size for each in parts[2]):
        raise Unsupported("its auxiliary inputs are not supported", "convert each direction as a layer of its own")
    *ahead, first = direction(layer, _time_first(layer, x), parts[0])
    *behind, second = direction(layer, backwards(layer, _time_first(layer, x)), parts[1])
    outputs = [_time_first(layer, y) for y in (first, backwards(layer, second))]
    return [*([layer.concat(outputs, 2)] if layer.get("MergeOutputs") else outputs), *ahead, *behind]


def _bidirectional_lstm(layer: TfliteLayer, x: Tensor, *rest: Tensor | None) -> list[Tensor]:
    return _both_ways(_lstm, layer, x, [rest[:17] + rest[34:36], rest[17:34] + rest[36:38], rest[38:]])


def _bidirectional_rnn(layer: TfliteLayer, x: Tensor, *rest: Tensor | None) -> list[Tensor]:
    return _both_ways(_rnn, layer, x, [rest[:4], rest[4:8], rest[8:]])


def _svdf(
    layer: TfliteLayer, x: Tensor, by_feature: Tensor, by_time: Tensor, bias: Tensor | None, state: Tensor
) -> list[Tensor]:
    """Each filter remembers its latest responses to the input, and `Rank` filters make a unit."""
    (filters, memory), batch, rank = by_time.shape, x.shape[0], layer.get("Rank")
    require(rank > 0 and filters % rank == 0, f"its {filters} filters are no multiple of its rank {rank}")
    if x.quant:
        newest = integer_recurrent.svdf_responses(layer, x, by_feature)
    else:
        newest, by_time = layer.add(MatMul(), x, _matrix(layer, by_feature)), float_weights(layer, by_time)
    older = layer.slice(layer.reshape(state, (batch, filters, memory)), 2, 1, memory - 1)
    kept, wide = layer.concat([older, layer.with_axis(newest, 2)], 2), "int32" if x.quant else "float32"
    terms = layer.add(Mul(), layer.cast(kept, wide), layer.cast(by_time, wide))
    total = layer.without_axes(layer.combine(layer.reshape(terms, (batch, filters // rank, -1)), (2,), "sum"), [2])
    total = layer.add(Add(), total, bias) if bias else total
    y = integer_recurrent.svdf_output(layer, total) if x.quant else _activated(layer, total)
    return [y, layer.reshape(kept, state.shape)]


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"], partial(_one_way, _lstm)),
    **dict.fromkeys(["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"], partial(_one_way, _rnn)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "SVDF": _svdf,
}
