"""Custom operators that the user has defined. Their attributes are a flexbuffer's map, as the converter writes it."""

import struct
from functools import partial
from typing import Any

from flatbuffers import flexbuffers

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.plugins import BY_TFLITE_NAME
from opkiln.codegen.importers.tflite.layer import TfliteLayer
from opkiln.codegen.importers.tflite.records import FileOperator
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.definition import Definition
from opkiln.codegen.ops.quantized import Quantize


def translator_of(operator: FileOperator) -> Translator | None:
    definition = None if operator.custom_options is None else BY_TFLITE_NAME.get(operator.kind)
    return partial(_translate, definition) if definition else None


def _attributes(options: bytes) -> dict[str, Any]:
    try:
        attributes = flexbuffers.Loads(options) if options else {}
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError, MemoryError, struct.error):
        attributes = None
    if not isinstance(attributes, dict):
        raise Unsupported("its custom options are no flexbuffer map", "write its attributes as one")
    return attributes


def _translate(definition: Definition, layer: TfliteLayer, *inputs: Tensor) -> list[Tensor]:
    attributes = _attributes(layer.custom_options)
    if "T" not in definition.attributes:  # TensorFlow states the element type, which the tensors have
        attributes.pop("T", None)
    results = definition.add_to(layer.graph, inputs, attributes)
    count = len(layer.outputs)
    require(len(results) == count, f"{definition.name} makes {len(results)} outputs, but the file lists {count}")
    return [
        layer.add(Quantize(y.dtype, y.quant), x) if y.quant and x.dtype == "float32" else x
        for x, y in zip(results, layer.outputs, strict=True)
    ]
