"""ONNX's recurrent layers, unrolled over the sequence. Every step has the same shapes, so all share their kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_node_count
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.ops.arithmetic import Add, Clamp, HardSigmoid, Mul, Sub
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.functions import Abs, Elu, LeakyRelu, Sigmoid, Softplus, Tanh
from opkiln.codegen.ops.logic import Compare, Div, Where
from opkiln.codegen.ops.products import MatMul


def _affine(call: Call, x: Tensor, alpha: float, beta: float) -> Tensor:
    return call.add(Add(), call.add(Mul(), x, alpha), beta)


def _scaled_tanh(call: Call, x: Tensor, alpha: float, beta: float) -> Tensor:
    return call.add(Mul(), call.add(Tanh(), call.add(Mul(), x, beta)), alpha)


def _thresholded_relu(call: Call, x: Tensor, alpha: float) -> Tensor:
    return call.add(Where(), call.add(Compare("gt"), x, alpha), x, 0)


def _softsign(call: Call, x: Tensor) -> Tensor:
    return call.add(Div(), x, call.add(Add(), call.add(Abs(), x), 1))


def _by_operator(make: Callable[..., Op]) -> Callable[..., Tensor]:
    return lambda call, x, **parameters: call.add(make(**parameters), x)


# Each function, and the defaults of the parameters that it takes. None is for one that the model must state.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float | None]]] = {
    "affine": (_affine, {"alpha": None, "beta": None}),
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

    call: Call
    hidden: int
    activations: list[Activation]
    blocks: list[tuple[Tensor, Tensor]]  # weights [hidden, gates * hidden] and bias, for the previous step's output
    peepholes: Tensor | None

    def gate(self, values: Tensor, index: int, count: int = 1) -> Tensor:
        return self.call.slice(values, values.rank - 1, index * self.hidden, count * self.hidden)

    def activate(self, index: int, values: Tensor) -> Tensor:
        if limit := self.call.get("clip"):
            values = self.call.add(Clamp(-limit, limit), values)
        return self.activations[index](values)

    def sums(self, projected: Tensor, h: Tensor) -> Tensor:
        return self.call.add(Add(), self.call.add(MatMul(), h, *self.blocks[0]), projected)


def _rnn_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.activate(0, cell.sums(projected, h))]


def _gru_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    add = cell.call.add
    gates = cell.activate(0, cell.sums(cell.gate(projected, 0, 2), h))
    update, reset = cell.gate(gates, 0), cell.gate(gates, 1)
    if cell.call.get("linear_before_reset"):
        remembered = add(Mul(), add(MatMul(), h, *cell.blocks[1]), reset)
    else:
        remembered = add(MatMul(), add(Mul(), h, reset), *cell.blocks[1])
    candidate = cell.activate(1, add(Add(), remembered, cell.gate(projected, 2)))
    return [add(Add(), add(Mul(), add(Sub(), 1, update), candidate), add(Mul(), update, h))]


def _lstm_step(cell: _Cell, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    add, sums = cell.call.add, cell.sums(projected, h)

    def gate(index: int, memory: Tensor) -> Tensor:
        level = cell.gate(sums, index)
        if cell.peepholes:
            level = add(Add(), level, add(Mul(), cell.gate(cell.peepholes, index), memory))
        return cell.activate(0, level)

    admit = gate(0, c)
    keep = add(Sub(), 1, admit) if cell.call.get("input_forget") else gate(2, c)
    c = add(Add(), add(Mul(), keep, c), add(Mul(), admit, cell.activate(1, cell.gate(sums, 3))))
    return [add(Mul(), gate(1, c), cell.activations[2](c)), c]


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Tensor]]
    activations: tuple[str, ...]  # the defaults
    blocks: tuple[tuple[int, int], ...]  # the first gate and the number of gates of each recurrent product
    states: int = 1


def _activations(call: Call, kind: _Kind, directions: int) -> list[Activation]:
    """Of one direction after the other. Those that take an alpha or a beta use up the stated ones in turn."""
    count = len(kind.activations) * directions
    names = [name.lower() for name in call.get("activations") or kind.activations * directions][:count]
    require(len(names) == count, f"it needs {count} activations, and has {len(names)}")
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise Unsupported(f"its activation {min(unknown)!r} is not supported", "export it with one of ONNX's own")
    parameters = [dict(_ACTIVATIONS[name][1]) for name in names]
    for key in ("alpha", "beta"):
        stated, takers = call.get(f"activation_{key}", []), [i for i in range(count) if key in parameters[i]]
        if len(stated) == count and any(stated[i] != value for i, value in zip(takers, stated, strict=False)):
            reason = f"its activation_{key} has values for activations that take none, which engines read in two ways"
            raise Unsupported(reason, "export it with values only for those that take one")
        for i, value in zip(takers, stated, strict=False):
            parameters[i][key] = value
        require(all(parameters[i][key] is not None for i in takers), f"its activation_{key} has too few values")
    return [partial(_ACTIVATIONS[name][0], call, **own) for name, own in zip(names, parameters, strict=True)]


def _one_direction(call: Call, kind: _Kind, direction: int, backward: bool) -> list[Tensor]:
    """Every step's output, then each last state, all as [steps or 1, batch, hidden]."""

    def own(index: int) -> Tensor:
        return call.without_axes(call.slice(call.input(index), 0, direction, 1), [0])

    x, lengths = call.input(0), call.optional(4)
    (steps, batch, _), (width, hidden) = x.shape, own(2).shape
    biases = own(3) if call.optional(3) else constant(np.zeros(2 * width), x.dtype)
    weights = call.transpose(own(2), (1, 0))
    blocks = [
        (call.slice(weights, 1, first * hidden, n * hidden), call.slice(biases, 0, width + first * hidden, n * hidden))
        for first, n in kind.blocks
    ]
    require(call.get("hidden_size", hidden) == hidden, f"its hidden_size is not the {hidden} of its weights")
    activations = _activations(call, kind, call.input(1).shape[0])[direction * len(kind.activations) :]
    cell = _Cell(call, hidden, activations, blocks, own(7) if call.optional(7) else None)
    projected = call.add(MatMul(), x, call.transpose(own(1), (1, 0)), call.slice(biases, 0, 0, width))
    zeros = constant(np.zeros((1, batch, hidden)), x.dtype)
    states = [call.reshape(own(5 + i), zeros.shape) if call.optional(5 + i) else zeros for i in range(kind.states)]
    if lengths and lengths.data is not None:
        require(np.all((lengths.data >= 0) & (lengths.data <= steps)), f"a sequence's length is outside 0 to {steps}")
    outputs = [zeros] * steps
    for time in range(steps)[:: -1 if backward else 1]:
        check_node_count(f"{call.graph.model}, unrolled,", len(call.graph.nodes))
        updated = kind.step(cell, call.slice(projected, 0, time, 1), *states)
        outputs[time] = updated[0]
        if lengths and (lengths.data is None or np.any(lengths.data <= time)):
            running = call.add(Compare("gt"), call.reshape(lengths, (batch, 1)), time)
            outputs[time] = call.add(Where(), running, updated[0], 0)
            updated = [call.add(Where(), running, new, old) for new, old in zip(updated, states, strict=True)]
        states = updated
    return [call.concat(outputs, 0), *states]


def _layer(kind: _Kind, call: Call) -> list[Tensor]:
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards, swap = directions[call.choice("direction", directions)], (1, 0, 2) if call.get("layout") else (0, 1, 2)
    operands = [call.optional(index) for index in range(len(call.operands))]
    call = call.on(*(call.transpose(x, swap) if x and i in (0, 5, 6) else x for i, x in enumerate(operands)))
    outputs, *states = zip(*(_one_direction(call, kind, *each) for each in enumerate(backwards)), strict=True)
    y = call.concat([call.reshape(output, (output.shape[0], 1, *output.shape[1:])) for output in outputs], 1)
    y = call.transpose(y, (2, 0, 1, 3)) if call.get("layout") else y
    return [y, *(call.transpose(call.concat(state, 0), swap) for state in states)]


TRANSLATORS: dict[str, Translator] = {
    "GRU": partial(_layer, _Kind(_gru_step, ("sigmoid", "tanh"), ((0, 2), (2, 1)))),
    "LSTM": partial(_layer, _Kind(_lstm_step, ("sigmoid", "tanh", "tanh"), ((0, 4),), states=2)),
    "RNN": partial(_layer, _Kind(_rnn_step, ("tanh",), ((0, 1),))),
}
