"""The parts of an ONNX file as plain values: the model, its tensors and types, and its nodes in running order."""

import graphlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from opkiln.codegen import mapped_files
from opkiln.codegen.importers.common import Unsupported, check_folded_size, read_model_file
from opkiln.errors import Error
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import LEAST_ENCODED, encoded_nibbles

DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
_NIBBLES: dict[int, str] = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}


def load_model(path: Path) -> onnx.ModelProto:
    return parse_model(read_model_file(path), str(path))


def parse_model(content: bytes, title: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise Error(f"{title} is truncated or is no ONNX model; export or download it again") from None
    if any(isinstance(name, bytes) for name in _names(model.graph)):  # protobuf's answer to text that is not UTF-8
        raise Error(f"{title} is damaged: a name in it is not valid text; export or download it again")
    return model


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    for node in graph.node:
        yield from (node.op_type, node.domain, node.name, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    yield from (value.name for value in (*graph.input, *graph.output))


def model_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [value for value in model.graph.input if value.name not in weights]


def dtype_for(code: int) -> DType:
    if code not in DTYPES:
        names = {code: name.lower() for name, code in TensorProto.DataType.items()}
        raise Unsupported(
            f"the type {names.get(code, code)} is not supported",
            "export the model with float32, int8 or uint8 tensors",
        )
    return DTYPES[code]


def declared_shape(declared: onnx.TypeProto) -> list[int | str | None] | None:
    """Exporters write an unknown dimension as nothing, as -1 or as '?'."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?") or None
        for dim in declared.tensor_type.shape.dim
    ]


def tensor_values(tensor: TensorProto | onnx.SparseTensorProto, folder: Path | None) -> np.ndarray:
    """`folder` holds the model's external data. A model that came from no file has none."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor, folder)
    dtype_for(tensor.data_type)
    return _values(tensor, folder)


def initializers(graph: onnx.GraphProto, folder: Path | None) -> Iterator[tuple[str, TensorProto | np.ndarray]]:
    """By name. 4-bit ones that only one kind of dequantizing node reads come as the same numbers in another type.

    Large weights in blocks stay packed, behind float32. Others are bytes.
    """
    readers: dict[str, list[NodeProto | None]] = {value.name: [None] for value in graph.output}
    for node in graph.node:
        for name in names_read(node):
            readers.setdefault(name, []).append(node)
    for tensor in graph.initializer:
        name, nodes = tensor.name, readers.get(tensor.name, [])
        kinds = {node and node.op_type for node in nodes}
        if tensor.data_type not in _NIBBLES or kinds not in ({"DequantizeLinear"}, {"GatherBlockQuantized"}):
            yield name, tensor
        elif _is_large_matrix(tensor) and all(node and _scales_in_blocks(node, name) for node in nodes):
            yield name, _packed_nibbles(tensor, folder)
        else:  # to GatherBlockQuantized, a uint8 is several packed values
            dtype = _NIBBLES[tensor.data_type] if "DequantizeLinear" in kinds else "int8"
            yield name, _values(tensor, folder).astype(dtype)


def _is_large_matrix(tensor: TensorProto) -> bool:
    return len(tensor.dims) > 1 and min(tensor.dims) > 0 and math.prod(tensor.dims) >= LEAST_ENCODED


def _scales_in_blocks(node: NodeProto, name: str) -> bool:
    has_blocks = any(each.name == "block_size" and each.i > 0 for each in node.attribute)
    return name not in node.input[1:] and (has_blocks or node.op_type == "GatherBlockQuantized")


def _packed_nibbles(tensor: TensorProto, folder: Path | None) -> np.ndarray:
    as_bytes = TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, [(math.prod(tensor.dims) + 1) // 2]
    return encoded_nibbles(_values(as_bytes, folder), tuple(tensor.dims), tensor.data_type == TensorProto.INT4)


def with_external_data(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """The same model, which now holds all of its tensors itself."""
    for tensor in list(filter(external_data_helper.uses_external_data, _tensors_in(model))):
        tensor.CopyFrom(numpy_helper.from_array(_values(tensor, folder), tensor.name))
    return model


def _values(tensor: TensorProto, folder: Path | None) -> np.ndarray:
    source, remedy = "the model", "export or download the model again"
    if is_external := external_data_helper.uses_external_data(tensor):
        location = _location(tensor)
        if folder is None:
            raise Error(f"tensor {tensor.name!r} has external data in {location!r}; pass the path of the model's file")
        source, remedy = f"the external data file {folder / location}", "copy or download that file again"
        if not (folder / location).exists():
            raise Error(f"{source} is missing; keep it beside the model, under the name it was exported with")
    try:
        return _loaded(tensor, folder) if folder and is_external else numpy_helper.to_array(tensor)
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot read tensor {tensor.name!r} from {source} ({error}); {remedy}") from None


def _location(tensor: TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def _loaded(tensor: TensorProto, folder: Path) -> np.ndarray:
    """The model may name only files in its folder. These may be links, which onnx's own reader refuses."""
    location, info = Path(_location(tensor)), external_data_helper.ExternalDataInfo(tensor)
    if location.is_absolute() or ".." in location.parts:
        raise ValueError("it lies outside the model's folder")
    if not (folder / location).is_file():
        raise ValueError("it is no regular file")
    start, size = info.offset or 0, (folder / location).stat().st_size
    length = size - start if info.length is None else info.length
    if not 0 <= start <= start + length <= size:
        raise ValueError(f"it has {size} bytes, and the tensor takes {length} from byte {start}")
    dtype = DTYPES.get(tensor.data_type)
    if size >= mapped_files.LEAST_MAPPED_BYTES and dtype and length and (start | length) % dtype.bytes == 0:
        values = np.frombuffer(mapped_files.mapped(folder / location), dtype.numpy, length // dtype.bytes, start)
        return values.reshape(tensor.dims)
    with (folder / location).open("rb") as file:
        file.seek(start)
        return numpy_helper.to_array(
            TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(length))
        )


def external_files(path: Path) -> list[Path]:
    """The files that hold any of a model's tensors. That of a tensor which nothing reads may be missing."""
    files = {path.parent / _location(tensor) for tensor in _tensors_in(load_model(path))}
    return sorted(file for file in files if file.is_file())


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    """At any depth: in branches, functions, attributes and sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(part)


def _densified(tensor: onnx.SparseTensorProto, folder: Path | None) -> np.ndarray:
    values, indices = tensor_values(tensor.values, folder), tensor_values(tensor.indices, folder)
    check_folded_size(math.prod(tensor.dims) * values.itemsize)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def node_name(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, and what its branches take from the graph around them."""
    names = list(filter(None, node.input))
    for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*branch.input, *branch.initializer)}
        own.update(name for step in branch.node for name in step.output)
        read = [*(name for step in branch.node for name in names_read(step)), *(y.name for y in branch.output)]
        names += [name for name in read if name not in own]
    return names


def running_order(nodes: Sequence[NodeProto], given: Collection[str], wanted: Iterable[str]) -> list[NodeProto]:
    """The nodes that the wanted tensors need. Each comes after those it reads, in the file's order if that will do."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise Error(f"more than one node writes the tensor {name!r}; export the model again")
    needs = {index: [makers[name] for name in names_read(node) if name in makers] for index, node in enumerate(nodes)}
    order = list(needs)
    if any(earlier >= index for index in needs for earlier in needs[index]):
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(repr(node_name(nodes[index])) for index in error.args[1])
            raise Error(f"the graph has a cycle: {cycle}; export the model again") from None
    needed, kept = set(wanted), []
    for node in (nodes[index] for index in reversed(order)):
        if needed.intersection(node.output):
            needed.update(names_read(node))
            kept.append(node)
    if missing := sorted(name for name in needed if name not in makers and name not in given):
        raise Error(
            f"the tensor {missing[0]!r} is used, but no node, input or constant gives it; export the model again"
        )
    return kept[::-1]
