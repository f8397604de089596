"""ONNX's recurrent layers, as loops. The products with the inputs do not wait for earlier steps, so they are one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.loops import backwards, repeated, row_of
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add, Clamp, HardSigmoid, Mul, Sub
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.functions import Abs, Elu, LeakyRelu, Sigmoid, Softplus, Tanh
from opkiln.codegen.ops.logic import Compare, Div, Where
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.sizes import Size, is_open, most


def _scaled_tanh(layer: OnnxLayer, x: Tensor, alpha: float, beta: float) -> Tensor:
    return layer.add(Mul(), layer.add(Tanh(), layer.add(Mul(), x, beta)), alpha)


def _thresholded_relu(layer: OnnxLayer, x: Tensor, alpha: float) -> Tensor:
    return layer.add(Where(), layer.add(Compare("gt"), x, alpha), x, 0)


def _softsign(layer: OnnxLayer, x: Tensor) -> Tensor:
    return layer.add(Div(), x, layer.add(Add(), layer.add(Abs(), x), 1))


def _by_operator(make: Callable[..., Op]) -> Callable[..., Tensor]:
    return lambda layer, x, **parameters: layer.add(make(**parameters), x)


# Each function, and the defaults of the parameters that it takes. None is for one that the model must state.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float | None]]] = {
    "affine": (lambda layer, x, alpha, beta: layer.affine(x, alpha, beta), {"alpha": None, "beta": None}),
    "elu": (_by_operator(Elu), {"alpha": 1.0}),
    "hardsigmoid": (_by_operator(HardSigmoid), {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (_by_operator(LeakyRelu), {"alpha": 0.01}),
    "relu": (_by_operator(partial(Clamp, 0)), {}),
    "scaledtanh": (_scaled_tanh, {"alpha": None, "beta": None}),
    "sigmoid": (_by_operator(Sigmoid), {}),
    "softplus": (_by_operator(Softplus), {}),
    "softsign": (_softsign, {}),
    "tanh": (_by_operator(Tanh), {}),
    "thresholdedrelu": (_thresholded_relu, {"alpha": 1.0}),
}

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    layer: OnnxLayer
    hidden: int
    activations: list[Activation]
    blocks: list[tuple[Tensor, Tensor]]  # weights [hidden, gates * hidden] and bias, for the previous step's output
    peepholes: Tensor | None

    def gate(self, values: Tensor, index: int, count: int = 1) -> Tensor:
        return self.layer.stretch(values, values.rank - 1, index * self.hidden, count * self.hidden)

    def activate(self, index: int, values: Tensor) -> Tensor:
        if limit := self.layer.get("clip"):
            values = self.layer.add(Clamp(-limit, limit), values)
        return self.activations[index](values)

    def sums(self, projected: Tensor, h: Tensor) -> Tensor:
        return self.layer.add(Add(), self.layer.add(MatMul(), h, *self.blocks[0]), projected)


def _rnn_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.activate(0, cell.sums(projected, h))]


def _gru_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    add = cell.layer.add
    gates = cell.activate(0, cell.sums(cell.gate(projected, 0, 2), h))
    update, reset = cell.gate(gates, 0), cell.gate(gates, 1)
    if cell.layer.get("linear_before_reset"):
        remembered = add(Mul(), add(MatMul(), h, *cell.blocks[1]), reset)
    else:
        remembered = add(MatMul(), add(Mul(), h, reset), *cell.blocks[1])
    candidate = cell.activate(1, add(Add(), remembered, cell.gate(projected, 2)))
    return [add(Add(), add(Mul(), add(Sub(), 1, update), candidate), add(Mul(), update, h))]


def _lstm_step(cell: _Cell, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    add, sums = cell.layer.add, cell.sums(projected, h)

    def gate(index: int, memory: Tensor) -> Tensor:
        level = cell.gate(sums, index)
        if cell.peepholes:
            level = add(Add(), level, add(Mul(), cell.gate(cell.peepholes, index), memory))
        return cell.activate(0, level)

    admit = gate(0, c)
    keep = add(Sub(), 1, admit) if cell.layer.get("input_forget") else gate(2, c)
    c = add(Add(), add(Mul(), keep, c), add(Mul(), admit, cell.activate(1, cell.gate(sums, 3))))
    return [add(Mul(), gate(1, c), cell.activations[2](c)), c]


@dataclass(frozen=True)
class _CellType:
    step: Callable[..., list[Tensor]]
    activations: tuple[str, ...]  # the defaults
    blocks: tuple[tuple[int, int], ...]  # the first gate and the number of gates of each recurrent product
    states: int = 1


def _activations(layer: OnnxLayer, kind: _CellType, directions: int) -> list[Activation]:
    """Of one direction after the other. Those that take an alpha or a beta use up the stated ones in turn."""
    count = len(kind.activations) * directions
    names = [name.lower() for name in layer.get("activations") or kind.activations * directions][:count]
    require(len(names) == count, f"it needs {count} activations, and has {len(names)}")
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise Unsupported(f"its activation {min(unknown)!r} is not supported", "export it with one of ONNX's own")
    parameters = [dict(_ACTIVATIONS[name][1]) for name in names]
    for key in ("alpha", "beta"):
        stated, takers = layer.get(f"activation_{key}", []), [i for i in range(count) if key in parameters[i]]
        if len(stated) == count and any(stated[i] != value for i, value in zip(takers, stated, strict=False)):
            reason = f"its activation_{key} has values for activations that take none, which engines read in two ways"
            raise Unsupported(reason, "export it with values only for those that take one")
        for i, value in zip(takers, stated, strict=False):
            parameters[i][key] = value
        require(all(parameters[i][key] is not None for i in takers), f"its activation_{key} has too few values")
    return [partial(_ACTIVATIONS[name][0], layer, **own) for name, own in zip(names, parameters, strict=True)]


def _one_direction(layer: OnnxLayer, kind: _CellType, direction: int, backward: bool) -> list[Tensor]:
    """Every step's output, then each last state, all as [steps or 1, batch, hidden]."""

    def own(index: int) -> Tensor:
        return layer.without_axes(layer.stretch(layer.input(index), 0, direction, 1), [0])

    x, lengths = layer.input(0), layer.optional(4)
    (steps, batch, _), (width, hidden) = x.shape, own(2).shape
    biases = own(3) if layer.optional(3) else constant(np.zeros(2 * width), x.dtype)
    weights = layer.transpose(own(2), (1, 0))
    spans = [(first * hidden, count * hidden) for first, count in kind.blocks]
    blocks = [(layer.stretch(weights, 1, start, n), layer.stretch(biases, 0, width + start, n)) for start, n in spans]
    require(layer.get("hidden_size", hidden) == hidden, f"its hidden_size is not the {hidden} of its weights")
    activations = _activations(layer, kind, layer.input(1).shape[0])[direction * len(kind.activations) :]
    cell = _Cell(layer, hidden, activations, blocks, own(7) if layer.optional(7) else None)
    projected = layer.add(MatMul(), x, layer.transpose(own(1), (1, 0)), layer.stretch(biases, 0, 0, width))
    zeros = layer.add(Broadcast((batch, hidden)), constant(0, x.dtype))
    initial = [layer.reshape(own(5 + i), zeros.shape) if layer.optional(5 + i) else zeros for i in range(kind.states)]
    if lengths and lengths.data is not None:
        inside = np.all((lengths.data >= 0) & (lengths.data <= most(steps)))
        require(inside, f"a sequence's length is outside 0 to {steps}")
    if lengths and lengths.data is not None and set(lengths.data.tolist()) == {steps}:
        lengths = None

    def step(number: Size, states: Sequence[Tensor]) -> list[Tensor]:
        time = steps - 1 - number if backward else number
        updated = kind.step(cell, row_of(layer, projected, time), *states)
        if lengths is None:
            return [*updated, updated[0]]
        now = layer.graph.shape_tensor(time, lengths.dtype)
        running = layer.add(Compare("gt"), layer.reshape(lengths, (batch, 1)), now)
        kept = (layer.add(Where(), running, new, old) for new, old in zip(updated, states, strict=True))
        return [*kept, layer.add(Where(), running, updated[0], 0)]

    first = []
    if not is_open(steps) and steps > 1 and all(state.data is not None for state in initial):
        *initial, output = step(0, initial)  # apart, since its product folds away
        first = [layer.with_axis(output, 0)]
    *states, rest = repeated(layer, steps - len(first), initial, lambda number, now: step(number + len(first), now))
    outputs = layer.concat([backwards(layer, rest), *first] if backward else [*first, rest], 0)
    return [outputs, *(layer.with_axis(state, 0) for state in states)]


def _recurrence(kind: _CellType, layer: OnnxLayer) -> list[Tensor]:
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    order, swap = directions[layer.choice("direction", directions)], (1, 0, 2) if layer.get("layout") else (0, 1, 2)
    operands = [layer.optional(index) for index in range(len(layer.operands))]
    layer = layer.on(*(layer.transpose(x, swap) if x and i in (0, 5, 6) else x for i, x in enumerate(operands)))
    outputs, *states = zip(*(_one_direction(layer, kind, *each) for each in enumerate(order)), strict=True)
    y = layer.concat([layer.with_axis(output, 1) for output in outputs], 1)
    y = layer.transpose(y, (2, 0, 1, 3)) if layer.get("layout") else y
    return [y, *(layer.transpose(layer.concat(state, 0), swap) for state in states)]


_LSTM = _CellType(_lstm_step, ("sigmoid", "tanh", "tanh"), ((0, 4),), states=2)


def lstm_reading(read: Callable[[Tensor], Tensor], layer: OnnxLayer) -> list[Tensor]:
    """An LSTM whose product takes the previous step's output through this function."""
    return _recurrence(replace(_LSTM, step=lambda cell, x, h, c: _lstm_step(cell, x, read(h), c)), layer)


TRANSLATORS: dict[str, Translator] = {
    "GRU": partial(_recurrence, _CellType(_gru_step, ("sigmoid", "tanh"), ((0, 2), (2, 1)))),
    "LSTM": partial(_recurrence, _LSTM),
    "RNN": partial(_recurrence, _CellType(_rnn_step, ("tanh",), ((0, 1),))),
}
