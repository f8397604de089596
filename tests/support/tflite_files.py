"""TFLite files made in memory, and LiteRT's answers for them."""

import numpy as np

from opkiln.checking.peers import LITERT_KERNELS
from opkiln.codegen.exporters.tflite import to_bytes
from opkiln.codegen.graph import Quant
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor


class TfliteFile:
    """Tensors are their indices. A quantization is a `Quant` or a (scale, zero point) pair.

    file = TfliteFile()
    x = file.input((4, 6), "int8", (0.1, 3))
    file.add("SPLIT", [file.constant(-1), x], "SplitOptions", outputs=2, NumSplits=2)
    expected = run_litert(file.bytes(), file.random_inputs(rng))
    """

    def __init__(self):
        self.tensors, self.operators, self.inputs = [], [], []

    def tensor(self, name, shape, dtype, quant=None, **more):
        quant = Quant.of(*quant) if isinstance(quant, tuple) else quant
        self.tensors.append(FileTensor(name or f"t{len(self.tensors)}", tuple(shape), dtype, quant, **more))
        return len(self.tensors) - 1

    def input(self, shape, dtype="float32", quant=None, name="", signature=None):
        self.inputs.append(self.tensor(name or f"x{len(self.inputs)}", shape, dtype, quant, signature=signature))
        return self.inputs[-1]

    def constant(self, value, dtype="int32", quant=None):
        data = np.asarray(value, dtype)
        return self.tensor("", data.shape, dtype, quant, data=data)

    def add(
        self, kind, inputs, table="", *, dtype=None, quant=None, shape=(), name="", outputs=1, custom=None, **options
    ):
        """Outputs are typed like the first computed input unless told otherwise. LiteRT works out their shapes."""
        given = [self.tensors[index] for index in inputs if index != OMITTED]
        like = next((tensor for tensor in given if tensor.data is None), given[0])
        dtype, quant = dtype or like.dtype, quant or (None if dtype else like.quant)
        written = tuple(self.tensor(name and name + "'" * i, shape, dtype, quant) for i in range(outputs))
        self.operators.append(FileOperator(kind, tuple(inputs), written, table, options, custom))
        return written[0] if outputs == 1 else written

    def model(self, outputs=None, **signature):
        """The outputs default to every result that nothing reads."""
        read = {index for operator in self.operators for index in operator.inputs}
        unread = [index for operator in self.operators for index in operator.outputs if index not in read]
        return FileModel(self.tensors, self.operators, tuple(self.inputs), tuple(outputs or unread), **signature)

    def bytes(self, outputs=None):
        return to_bytes(self.model(outputs))

    def save(self, path, outputs=None):
        path.write_bytes(self.bytes(outputs))
        return path

    def random_inputs(self, rng):
        specs = (self.tensors[index] for index in self.inputs)
        return {spec.name: random_values(rng, spec.shape, spec.dtype) for spec in specs}


def random_values(rng, shape, dtype):
    if dtype == "float32":
        return np.asarray(rng.uniform(-4, 4, shape), dtype)
    return np.asarray(rng.integers(0, 256 if dtype in ("int8", "uint8") else 2, shape)).astype(dtype)


def run_litert(content, feeds, kernels="optimized"):
    """The outputs by name, from one of `LITERT_KERNELS`."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType[LITERT_KERNELS[kernels]]
    interpreter = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
    for tensor in interpreter.get_input_details():
        interpreter.resize_tensor_input(tensor["index"], feeds[tensor["name"]].shape)
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], feeds[tensor["name"]])
    interpreter.invoke()
    return {tensor["name"]: interpreter.get_tensor(tensor["index"]) for tensor in interpreter.get_output_details()}
