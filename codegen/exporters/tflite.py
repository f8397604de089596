"""Writing TFLite files, so that LiteRT can run an operator beside us."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import tflite

from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor

_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT = 16
_FIRST_VERSIONS = {"BROADCAST_TO": 2}  # LiteRT has a version 1 of every other operator


def one_operator(
    kind: str, inputs: Sequence[FileTensor | None], outputs: Sequence[FileTensor], table: str = "", **options: Any
) -> FileModel:
    """A model of one builtin, such as `one_operator("SPLIT", [axis, x], parts, "SplitOptions", NumSplits=2)`."""
    tensors = list(dict.fromkeys(tensor for tensor in (*inputs, *outputs) if tensor is not None))
    read = tuple(OMITTED if tensor is None else tensors.index(tensor) for tensor in inputs)
    written = tuple(map(tensors.index, outputs))
    fed = tuple(index for index in dict.fromkeys(read) if index != OMITTED and tensors[index].data is None)
    return FileModel(tensors, [FileOperator(kind, read, written, table, options)], fed, written)


def to_bytes(*models: FileModel) -> bytes:
    """Each is a subgraph, and has a signature if it has a key. Their operators' bodies follow them."""
    writer, models = _Writer(), _with_bodies(models)
    kinds = list(dict.fromkeys((op.kind, op.custom_options is not None) for model in models for op in model.operators))
    graphs = [writer.subgraph(model, kinds) for model in models]
    signatures = [writer.signature(model, place) for place, model in enumerate(models) if model.key]
    root = writer.table(
        "Model",
        Version=_SCHEMA_VERSION,
        OperatorCodes=writer.tables([writer.operator_code(*kind) for kind in kinds]),
        Subgraphs=writer.tables(graphs),
        SignatureDefs=writer.tables(signatures) if signatures else None,
        Buffers=writer.tables(writer.buffers),
    )
    writer.builder.Finish(root, b"TFL3")
    return bytes(writer.builder.Output())


def _with_bodies(models: Sequence[FileModel]) -> tuple[FileModel, ...]:
    listed = list(models)
    for place, model in enumerate(listed):  # which grows meanwhile
        operators = []
        for operator in model.operators:
            places = {option: len(listed) + number for number, option in enumerate(operator.bodies)}
            operators.append(replace(operator, options={**operator.options, **places}))
            listed += operator.bodies.values()
        listed[place] = replace(model, operators=operators)
    return tuple(listed)


class _Writer:
    """Each method writes one part and returns its offset. A table's parts are written before the table."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers = [self.table("Buffer")]

    def table(self, name: str, **fields: Any) -> int:
        getattr(tflite, f"{name}Start")(self.builder)
        for field, value in fields.items():
            if value is not None:
                getattr(tflite, f"{name}Add{field}")(self.builder, value)
        return getattr(tflite, f"{name}End")(self.builder)

    def vector(self, values: Any, dtype: str = "int32") -> int:
        return self.builder.CreateNumpyVector(np.asarray(values, dtype))

    def tables(self, offsets: list[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def subgraph(self, model: FileModel, kinds: list[tuple[str, bool]]) -> int:
        operators = [self.operator(op, kinds.index((op.kind, op.custom_options is not None))) for op in model.operators]
        return self.table(
            "SubGraph",
            Tensors=self.tables([self.tensor(tensor) for tensor in model.tensors]),
            Operators=self.tables(operators),
            Inputs=self.vector(model.inputs),
            Outputs=self.vector(model.outputs),
        )

    def signature(self, model: FileModel, place: int) -> int:
        text = self.builder.CreateString
        inputs, outputs = (
            self.tables([self.table("TensorMap", Name=text(name), TensorIndex=index) for name, index in names.items()])
            for names in (model.input_names, model.output_names)
        )
        key = text(model.key)
        return self.table("SignatureDef", Inputs=inputs, Outputs=outputs, SignatureKey=key, SubgraphIndex=place)

    def tensor(self, tensor: FileTensor) -> int:
        if tensor.data is not None:
            stored = np.frombuffer(np.asarray(tensor.data, tensor.dtype).tobytes(), np.uint8)
            self.builder.Prep(_BUFFER_ALIGNMENT, stored.size)
            self.buffers.append(self.table("Buffer", Data=self.vector(stored, "uint8")))
        quantization = tensor.quant and self.table(
            "QuantizationParameters",
            Scale=self.vector(tensor.quant.scales, "float32"),
            ZeroPoint=self.vector(tensor.quant.zero_points, "int64"),
            QuantizedDimension=tensor.quant.axis,
        )
        return self.table(
            "Tensor",
            Name=self.builder.CreateString(tensor.name),
            Shape=self.vector(tensor.shape),
            ShapeSignature=None if tensor.signature is None else self.vector(tensor.signature),
            Type=getattr(tflite.TensorType, tensor.dtype.upper()),
            Buffer=0 if tensor.data is None else len(self.buffers) - 1,
            Quantization=quantization,
            IsVariable=tensor.is_variable,
        )

    def operator(self, operator: FileOperator, code_index: int) -> int:
        fields = {name: self.vector(v) if isinstance(v, tuple | list) else v for name, v in operator.options.items()}
        fields |= {name: self.builder.CreateString(v) for name, v in fields.items() if isinstance(v, bytes)}
        return self.table(
            "Operator",
            OpcodeIndex=code_index,
            Inputs=self.vector(operator.inputs),
            Outputs=self.vector(operator.outputs),
            Intermediates=self.vector(operator.intermediates) if operator.intermediates else None,
            BuiltinOptionsType=getattr(tflite.BuiltinOptions, operator.options_table or "NONE"),
            BuiltinOptions=self.table(operator.options_table, **fields) if operator.options_table else None,
            CustomOptions=self.builder.CreateByteVector(operator.custom_options) if operator.custom_options else None,
        )

    def operator_code(self, kind: str, is_custom: bool) -> int:
        number = getattr(tflite.BuiltinOperator, "CUSTOM" if is_custom else kind)
        return self.table(
            "OperatorCode",
            BuiltinCode=number,
            Version=_FIRST_VERSIONS.get(kind, 1),
            DeprecatedBuiltinCode=min(number, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
            CustomCode=self.builder.CreateString(kind) if is_custom else None,
        )
