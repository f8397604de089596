"""Decoding a TFLite file. All of it is read here, so that damage shows before anything is translated."""

import math
import struct
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite

from opkiln.codegen.graph import MAX_FOLDED_BYTES, Quant
from opkiln.codegen.importers.common import check_node_count, is_tflite, read_model_file
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor
from opkiln.errors import Error
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape

_BODY_OPTIONS = {f"{role}SubgraphIndex" for role in ("Body", "Cond", "Else", "Init", "Then")}
_DEEPEST_BODY = 16


class Damage(Exception):
    """The file decodes, but contradicts itself."""


def read_file(path: Path) -> list[FileModel]:
    """One for each signature, or the first subgraph of a file that has none."""
    content = read_model_file(path)
    if not is_tflite(content):
        raise Error(f"{path} is not a TFLite model: it lacks the mark 'TFL3'; if it is ONNX, rename it to end in .onnx")
    try:
        return _models(path.name, content)
    except Error:
        raise
    except (Damage, struct.error, ValueError, TypeError, IndexError, OverflowError) as error:
        # Flatbuffers has no verifier in Python: an offset that leads outside the file fails in one of these ways.
        cause = error if isinstance(error, Damage) else "it points to data that it does not hold"
        raise Error(f"{path} is truncated or corrupt: {cause}; export or download the model again") from None


@cache
def _enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def _models(name: str, content: bytes) -> list[FileModel]:
    model = tflite.Model.GetRootAs(content)
    if not model.SubgraphsLength():
        raise Damage("it holds no graph")
    signatures = [model.SignatureDefs(i) for i in range(model.SignatureDefsLength())]
    places = [signature.SubgraphIndex() for signature in signatures] or [0]
    if max(places) >= model.SubgraphsLength():
        raise Damage(f"a signature uses subgraph {max(places)}, but it has {model.SubgraphsLength()}")
    counts = [model.Subgraphs(place).OperatorsLength() for place in range(model.SubgraphsLength())]
    if max(counts) * 4 > len(content):
        raise Damage("it counts more operators than it has room for")
    check_node_count(name, sum(counts))
    kinds = [_kind(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
    decoded = cache(lambda place: _subgraph(content, model, place, kinds))
    total = 0

    def linked(place: int, callers: tuple[int, ...]) -> FileModel:
        """With its operators' bodies. Each use of a body counts as so many more nodes."""
        nonlocal total
        if place in callers or len(callers) > _DEEPEST_BODY or not 0 <= place < len(counts):
            raise Damage(f"its subgraph {place} is missing, or calls itself")
        check_node_count(name, total := total + counts[place])
        operators = [
            replace(op, bodies={k: linked(v, (*callers, place)) for k, v in op.options.items() if k in _BODY_OPTIONS})
            for op in decoded(place).operators
        ]
        return replace(decoded(place), operators=operators)

    graphs = {place: linked(place, ()) for place in dict.fromkeys(places)}
    if not all(graph.outputs for graph in graphs.values()):
        raise Damage("its graph has no outputs")
    signed = [_signed(graphs[signature.SubgraphIndex()], signature) for signature in signatures]
    if len({each.key for each in signed}) < len(signed):
        raise Damage("two of its signatures have the same name")
    return signed or [graphs[0]]


def _signed(graph: FileModel, signature: Any) -> FileModel:
    def names(field: str) -> dict[str, int]:
        entries = map(getattr(signature, field), range(getattr(signature, f"{field}Length")()))
        return {_text(entry.Name()): entry.TensorIndex() for entry in entries}

    key = _text(signature.SignatureKey()) or f"subgraph_{graph.subgraph}"
    return replace(graph, key=key, input_names=names("Inputs"), output_names=names("Outputs"))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _subgraph(content: bytes, model: Any, place: int, kinds: list[tuple[str, bool]]) -> FileModel:
    graph = model.Subgraphs(place)
    tensors = [_tensor(content, model, graph.Tensors(i), i) for i in range(graph.TensorsLength())]
    operators = [_operator(graph.Operators(i), kinds) for i in range(graph.OperatorsLength())]
    inputs, outputs = _vector(graph, "Inputs"), _vector(graph, "Outputs")
    read = (index for operator in operators for index in operator.inputs if index != OMITTED)
    written = (index for operator in operators for index in (*operator.outputs, *operator.intermediates))
    for index in (*inputs, *outputs, *read, *written):
        if not 0 <= index < len(tensors):
            raise Damage(f"it uses tensor {index}, but has {len(tensors)} tensors")
    return FileModel(tensors, operators, inputs, outputs, subgraph=place)


def _vector(table: Any, field: str) -> tuple[Any, ...]:
    return tuple(getattr(table, f"{field}AsNumpy")().tolist()) if getattr(table, f"{field}Length")() else ()


def _kind(code: Any) -> tuple[str, bool]:
    """An operator's name, and whether it is custom."""
    # Old converters fill only a one-byte field, and some new ones only the wide one. The schema package's getter
    # hides a small value of the wide field, which is slot 10 of the table.
    slot = code._tab.Offset(10)
    (wide,) = struct.unpack_from("<i", code._tab.Bytes, code._tab.Pos + slot) if slot else (0,)
    number = max(wide, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()) or "CUSTOM", True
    return _enum_names(tflite.BuiltinOperator).get(number, f"builtin operator {number}"), False


def _operator(operator: Any, kinds: list[tuple[str, bool]]) -> FileOperator:
    kind, is_custom = kinds[operator.OpcodeIndex()]
    inputs, outputs = _vector(operator, "Inputs"), _vector(operator, "Outputs")
    if is_custom:
        return FileOperator(kind, inputs, outputs, custom_options=bytes(_vector(operator, "CustomOptions")))
    table_name = _enum_names(tflite.BuiltinOptions).get(operator.BuiltinOptionsType())
    union = operator.BuiltinOptions()
    if table_name is None or operator.BuiltinOptions2Type():
        return FileOperator(kind, inputs, outputs, options={"table of an unknown kind": True})
    if table_name == "NONE" or union is None:
        return FileOperator(kind, inputs, outputs)
    table = getattr(tflite, table_name)()
    table.Init(union.Bytes, union.Pos)
    options = {
        name: _vector(table, name) if is_vector else getattr(table, name)()
        for name, is_vector in _option_fields(table_name).items()
    }
    options |= _newer_fields(table_name, union)
    return FileOperator(kind, inputs, outputs, table_name, options, intermediates=_vector(operator, "Intermediates"))


def _newer_fields(table_name: str, table: Any) -> dict[str, bool]:
    """Those that are set in the file, and were added to the schema after the package's version of it."""
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{table_name}Start")(builder)
    # A table starts with the distance to its list of fields, which has two entries before theirs, its size first.
    (distance,) = struct.unpack_from("<i", table.Bytes, table.Pos)
    (size,) = struct.unpack_from("<H", table.Bytes, table.Pos - distance)
    slots = range(len(builder.current_vtable), size // 2 - 2)
    return {f"number {slot + 1} of {table_name}": True for slot in slots if table.Offset(4 + 2 * slot)}


@cache
def _option_fields(table_name: str) -> dict[str, bool]:
    """The fields of an options table, each with whether it is a vector."""
    getters = vars(getattr(tflite, table_name))
    return {name: f"{name}AsNumpy" in getters for name in getters if hasattr(tflite, f"{table_name}Add{name}")}


def _tensor(content: bytes, model: Any, tensor: Any, index: int) -> FileTensor:
    name = _text(tensor.Name()) or f"tensor_{index}"
    dtype = _enum_names(tflite.TensorType).get(tensor.Type(), f"type {tensor.Type()}").lower()
    shape, signature = _vector(tensor, "Shape"), _vector(tensor, "ShapeSignature")
    stored, data = _stored_bytes(content, model, tensor.Buffer()), None
    if stored.size and dtype == "int4":
        dtype, data = "int8", _from_nibbles(stored)[: math.prod(shape)]
    elif stored.size and dtype in list(DType):
        data = np.frombuffer(stored, dtype, stored.size // DType(dtype).bytes)
    if data is not None:
        if tensor.Sparsity() is not None:
            data = _densified(name, data, shape, tensor.Sparsity())
        if data.size < math.prod(shape) or min(shape, default=0) < 0:
            raise Damage(f"tensor {name!r} has the shape {list(shape)}, but holds {data.size} values")
        data = np.require(data.ravel()[: math.prod(shape)].reshape(shape), requirements="A")
    quant = _quant(name, tensor.Quantization(), shape) if "int" in dtype else None
    is_other = bool(tensor.Quantization() and tensor.Quantization().DetailsType())
    return FileTensor(name, shape, dtype, quant, data, signature or None, bool(tensor.IsVariable()), is_other)


def _stored_bytes(content: bytes, model: Any, index: int) -> np.ndarray:
    if index and index >= model.BuffersLength():
        raise Damage(f"it uses buffer {index}, but has {model.BuffersLength()} buffers")
    buffer = model.Buffers(index) if index else None  # buffer 0 is always empty
    if buffer is not None and buffer.Offset() > 1:  # it lies after the flatbuffer; 1 is the converter's placeholder
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer is not None and buffer.DataLength() else np.empty(0, np.uint8)


def _from_nibbles(stored: np.ndarray) -> np.ndarray:
    """Two signed values to a byte, the first in the low half."""
    return np.stack([stored << 4, stored], axis=1).view(np.int8).ravel() >> 4


def _quant(name: str, parameters: Any, shape: Shape) -> Quant | None:
    scales = _vector(parameters, "Scale") if parameters is not None else ()
    if not any(scales):  # the legacy converter writes a scale of 0 on tensors that are not quantized
        return None
    zero_points = _vector(parameters, "ZeroPoint") or (0,)
    if len(scales) == 1:
        return Quant(scales, zero_points[:1])
    # Some converters left the weights' axis on their one-dimensional biases.
    axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
    if len(zero_points) == 1:
        zero_points *= len(scales)
    if not (0 <= axis < len(shape) and shape[axis] == len(scales) == len(zero_points)):
        raise Damage(f"tensor {name!r} of shape {list(shape)} has {len(scales)} scales along axis {axis}")
    return Quant(scales, zero_points, axis)


def _densified(name: str, values: np.ndarray, shape: Shape, sparsity: Any) -> np.ndarray:
    """A sparse constant is a tree with a level for each axis, then one for each axis's blocks, dense or compressed."""
    if math.prod(shape) * values.itemsize > MAX_FOLDED_BYTES:
        raise Error(f"sparse tensor {name!r} unpacks to over 1 GiB, the limit for a folded constant; make it smaller")
    paths = np.zeros((1, 0), np.int64)  # for each node of a level, the index taken at every level so far
    levels = [sparsity.DimMetadata(i) for i in range(sparsity.DimMetadataLength())]
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 <= len(paths) * level.DenseSize() <= math.prod(shape):
                raise Damage(f"sparse tensor {name!r} has more values than its shape")
            children, indices = level.DenseSize(), np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            children = np.diff(_sparse_indices(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _sparse_indices(level.ArrayIndicesType(), level.ArrayIndices())
        paths = np.column_stack([np.repeat(paths, children, axis=0), indices])
    level_of = np.argsort(_vector(sparsity, "TraversalOrder"))
    position = [paths[:, level] for level in level_of[: len(shape)]]
    for axis, level in zip(_vector(sparsity, "BlockMap"), level_of[len(shape) :], strict=True):
        position[axis] = position[axis] * levels[level].DenseSize() + paths[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(position)] = values
    return dense


def _sparse_indices(kind: int, union: Any) -> np.ndarray:
    name = _enum_names(tflite.SparseIndexVector).get(kind, "NONE")
    if name == "NONE" or union is None:
        raise Damage("a sparse tensor lacks its indices")
    table = getattr(tflite, name)()
    table.Init(union.Bytes, union.Pos)
    return np.array(_vector(table, "Values"), np.int64)
