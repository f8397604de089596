"""The TFLite importer. `flatbuffer` decodes the file, and `reader` hands each operator to its translator."""

from opkiln.codegen.importers.tflite.reader import read_tflite, supported_operators

__all__ = ["read_tflite", "supported_operators"]
