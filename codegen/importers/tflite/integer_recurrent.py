"""Fully quantized LSTM and SVDF: int8 at both ends and int16 within, with the same bits on every target.

Each rescaling is the one rounding of `RoundScaled`. Gates are looked up in tables, in which 2^15 stands for 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tflite import ActivationFunctionType as Activation

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.common import Unsupported, constant_value
from opkiln.codegen.importers.loops import scanned
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.importers.tflite.lstm_inputs import LstmInputs
from opkiln.codegen.importers.tflite.records import FileTensor
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.ops.quantized import RoundScaled, requantized
from opkiln.schedules.dtypes import DType

_ONE = 2**15
_GATE_STEP = 2.0**-12  # of a gate's level, so that int16 reaches from -8 to 8, as in LiteRT
_TABLE_STEP = 2.0**-10  # which moves a tanh by a sixteenth of an int8 step at most
_TABLE_END = 2**13
_CELL_STATE, _HIDDEN = 19, 4  # an LSTM's input, and one of its intermediates
_TIME_WEIGHTS, _SVDF_STATE = 2, 4


def _quant(stored: FileTensor | None) -> Quant:
    if stored is None or stored.quant is None:
        raise ValueError("a scale is missing")
    return stored.quant


def _rounded(layer: TfliteLayer, x: Tensor, factor: Any, limits: Sequence[float] = DType.int16.limits) -> Tensor:
    """As int32."""
    operands = (constant(each, "float32") for each in (factor, *limits))
    return layer.cast(layer.graph.add(RoundScaled(), x, *operands), "int32")


def _looked_up(layer: TfliteLayer, function: Callable[[np.ndarray], np.ndarray], x: Tensor, step: float) -> Tensor:
    levels = np.rint(function(np.arange(-_TABLE_END, _TABLE_END) * _TABLE_STEP) * _ONE)
    index = layer.add(Add(), _rounded(layer, x, step / _TABLE_STEP, (-_TABLE_END, _TABLE_END - 1)), _TABLE_END)
    return layer.cast(layer.add(Gather(0), constant(np.minimum(levels, _ONE - 1), "int16"), index), "int32")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _sums(layer: TfliteLayer, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, np.ndarray]:
    """The exact product with the rows of all these, and the scale of each of its columns."""
    require(all(w.dtype == "int8" and not any(w.affine.zero_points) for w in weights), "its weights are not int8")
    scales = np.concatenate([np.broadcast_to(np.array(w.affine.scales, np.float32), w.shape[:1]) for w in weights])
    matrix = np.concatenate([constant_value(w, "weights") for w in weights]).T.copy()
    w = constant(matrix, name=weights[0].name, quant=Quant.of(1, 0))
    return layer.graph.add(MatMul(), x, w, like=Tensor(f"{w.name}/sums", (), DType.int32)), scales * x.affine.scale


def lstm(layer: TfliteLayer, x: Tensor, given: LstmInputs) -> Sequence[Tensor]:
    if given.norms or given.peepholes or len(layer.intermediates) != _HIDDEN + 1:
        reason = "with int8 activations it can have no peepholes, layer normalization or 8-bit cells"
        raise Unsupported(reason, "convert it with float32 activations")
    if layer.get("FusedActivationFunction") != Activation.TANH:
        raise Unsupported("with int8 activations it can only have tanh", "convert it with float32 activations")
    add, cell_step = layer.add, float(_quant(layer.stored_inputs[_CELL_STATE]).scale)
    hidden = Tensor(f"{layer.graph.layer}/hidden", (), DType.int8, _quant(layer.intermediates[_HIDDEN]))
    most = min(int(layer.get("CellClip") / cell_step), _ONE - 1) if layer.get("CellClip") > 0 else _ONE
    sums, scales = _sums(layer, x, [*given.weights.values()])
    projected = _rounded(layer, add(Add(), sums, layer.concat([*given.biases.values()], 0)), scales / _GATE_STEP)

    def step(h: Tensor, c: Tensor, row: Tensor) -> list[Tensor]:
        sums, scales = _sums(layer, h, [*given.recurrent.values()])
        levels = given.by_gate(layer, add(Add(), _rounded(layer, sums, scales / _GATE_STEP), row))
        gates = {
            gate: _looked_up(layer, np.tanh if gate == "cell" else _sigmoid, level, _GATE_STEP)
            for gate, level in levels.items()
        }
        admit = gates.get("input") or add(Sub(), _ONE - 1, gates["forget"])
        kept = _rounded(layer, add(Mul(), gates["forget"], layer.cast(c, "int32")), 1 / _ONE)
        admitted = _rounded(layer, add(Mul(), admit, gates["cell"]), 1 / (_ONE**2 * cell_step))
        c = add(Clamp(-most, min(most, _ONE - 1)), add(Add(), kept, admitted))
        product = add(Mul(), gates["output"], _looked_up(layer, np.tanh, c, cell_step))
        y = requantized(layer.graph, product, 1 / (_ONE**2 * hidden.affine.scale), hidden)
        y = _projected(layer, y, given) if given.projection else layer.graph.labelled(y, h.quant)
        return [y, layer.cast(c, "int16"), y]

    layer.get("ProjClip")  # it is idle without a projection
    return scanned(layer, [projected], given.states(layer, x), step)


def _projected(layer: TfliteLayer, hidden: Tensor, given: LstmInputs) -> Tensor:
    if layer.get("ProjClip") > 0:
        raise Unsupported("with int8 activations its projection cannot be clipped", "convert it without proj_clip")
    (sums, scales), h = _sums(layer, hidden, [*filter(None, [given.projection])]), given.output_state
    sums = layer.add(Add(), sums, given.projection_bias) if given.projection_bias else sums
    return requantized(layer.graph, sums, scales / h.affine.scale, replace(h, name=f"{h.name}/projected"))


def svdf_responses(layer: TfliteLayer, x: Tensor, weights: Tensor) -> Tensor:
    state = layer.stored_inputs[_SVDF_STATE]
    if state is None or state.dtype != "int16":
        raise Unsupported("with int8 activations its state must be int16", "convert the model again")
    sums, scales = _sums(layer, x, [weights])
    return layer.cast(_rounded(layer, sums, scales / _quant(state).scale), "int16")


def svdf_output(layer: TfliteLayer, total: Tensor) -> Tensor:
    """LiteRT leaves its ReLU to the output's range."""
    require(layer.get("FusedActivationFunction") in (Activation.NONE, Activation.RELU), "its activation is not ReLU")
    state, weights = (_quant(layer.stored_inputs[index]).scale for index in (_SVDF_STATE, _TIME_WEIGHTS))
    return requantized(layer.graph, total, state * weights / layer.output.affine.scale, layer.output)
