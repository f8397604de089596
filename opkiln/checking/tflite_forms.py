"""The TFLite files that LiteRT is given in place of a core operator, or of a file that it would get wrong."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from opkiln.codegen.exporters.tflite import one_operator, to_bytes
from opkiln.codegen.graph import Quant, Tensor
from opkiln.codegen.importers.core import Operator
from opkiln.codegen.importers.core.add import ScaledAdd
from opkiln.codegen.importers.core.clamp import Clamp
from opkiln.codegen.importers.core.hardswish import HardSwish
from opkiln.codegen.importers.core.pooling import GlobalAveragePool
from opkiln.codegen.importers.core.split import Split
from opkiln.codegen.importers.tflite import recurrent
from opkiln.codegen.importers.tflite.flatbuffer import read_file
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor
from opkiln.codegen.ops import arithmetic
from opkiln.schedules.dtypes import DType

_RELUS: dict[tuple[float, float], str] = {(0, np.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_WITH_WEIGHTS = (
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "BATCH_MATMUL",
    "TRANSPOSE_CONV",
    *recurrent.TRANSLATORS,
)


def operator_file(operator: Operator) -> bytes | None:
    """None where TFLite lacks the operator: TensorFlow's quantized add, and hardswish with another slope."""
    inputs, outputs = ([_stored(x) for x in tensors] for tensors in (operator.operands, operator.results))
    match operator:
        case HardSwish() if (np.float32(operator.alpha), operator.beta) == (np.float32(1 / 6), 0.5):
            return to_bytes(one_operator("HARD_SWISH", inputs, outputs))
        case Split():
            given = [_integers("axis", operator.axis), *inputs]
            return to_bytes(one_operator("SPLIT", given, outputs, "SplitOptions", NumSplits=len(outputs)))
        case Clamp() if operator.dtype.is_float and operator.bounds in _RELUS:
            return to_bytes(one_operator(_RELUS[operator.bounds], inputs, outputs))
        case Clamp():
            model = FileModel(inputs, [], (0,), (0,))
        case ScaledAdd():
            model = one_operator("ADD", inputs, outputs, "AddOptions")
        case GlobalAveragePool():
            rank = len(operator.shape)
            given = [*inputs, _integers("axes", range(1, rank - 1))]
            model = one_operator("MEAN", given, outputs, "ReducerOptions", KeepDims=rank == 4)
        case _:
            return None
    y = operator.results[0]
    return to_bytes(_bounded(model, outputs[0], *arithmetic.Clamp(*operator.bounds).bounds(y)))


def _stored(tensor: Tensor) -> FileTensor:
    """LiteRT wants a scale on every tensor of bytes."""
    quant = tensor.quant or (None if tensor.dtype.is_float else Quant.of(1, 0))
    return FileTensor(tensor.name, tensor.shape, tensor.dtype, quant)


def _integers(name: str, values: object) -> FileTensor:
    data = np.array(values, np.int32)
    return FileTensor(name, data.shape, "int32", data=data)


def _bounded(model: FileModel, y: FileTensor, low: float, high: float) -> FileModel:
    """With a MAXIMUM and a MINIMUM after it, for those bounds that can have an effect."""
    tensors, operators, (last,) = list(model.tensors), list(model.operators), model.outputs
    least, most = arithmetic.Clamp().bounds(Tensor(y.name, (), DType(y.dtype)))
    for kind, bound, idle in (("MAXIMUM", low, least), ("MINIMUM", high, most)):
        if bound != idle or not operators:
            if operators:
                tensors[last] = replace(y, name=f"before {kind}")
            tensors += [FileTensor(kind, (), y.dtype, y.quant, np.array(bound, y.dtype)), y]
            operators.append(FileOperator(kind, (last, len(tensors) - 2), (len(tensors) - 1,)))
            last = len(tensors) - 1
    return FileModel(tensors, operators, model.inputs, (last,))


def runnable(path: Path, function: str) -> bytes:
    """A file whose first subgraph is the signature `function`, since that is the one that LiteRT's `invoke` runs."""
    model = _signature(path, function)
    return to_bytes(model) if model.subgraph else path.read_bytes()


def _signature(path: Path, function: str) -> FileModel:
    return next(model for model in read_file(path) if model.key == function)


def for_litert(path: Path, function: str) -> bytes:
    """As `runnable`, with weight-only quantization undone.

    LiteRT quantizes such a layer's input as it runs, which costs about 1% and would hide smaller faults.
    """
    model = _signature(path, function)
    undone = _with_float_weights(model)
    return runnable(path, function) if undone == model else to_bytes(undone)


def _with_float_weights(model: FileModel) -> FileModel:
    tensors, operators = list(model.tensors), []
    for operator in model.operators:
        if operator.kind in _WITH_WEIGHTS and tensors[operator.outputs[0]].dtype == "float32":
            for index in set(operator.inputs) - {OMITTED}:
                tensors[index] = _dequantized(tensors[index])
        bodies = {option: _with_float_weights(body) for option, body in operator.bodies.items()}
        operators.append(replace(operator, bodies=bodies))
    return replace(model, tensors=tensors, operators=operators)


def _dequantized(tensor: FileTensor) -> FileTensor:
    if tensor.data is None or tensor.quant is None:
        return tensor
    scales, zero_points = tensor.quant.arrays(tensor.data.ndim)
    # LiteRT reads symmetric weights as signed, whatever their declared type.
    levels = tensor.data - zero_points if zero_points.any() else tensor.data.view(np.int8)
    return FileTensor(tensor.name, tensor.shape, "float32", data=levels.astype(np.float32) * scales)


def rewritten(path: Path, function: str) -> bytes:
    """The model as opkiln reads it, without the old converters' slips that LiteRT has come to refuse."""
    return to_bytes(_signature(path, function))
