"""Which nodes of a model can run in integers, and which are worth it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper

from opkiln.codegen.importers.onnx.files import names_read, node_name

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Each value of their result is one of their first input's, so both have one scale.
_SELECTIONS = (
    *("DepthToSpace", "Flatten", "Gather", "GlobalMaxPool", "MaxPool", "Reshape", "Slice", "SpaceToDepth", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
)
_CLAMPS = ("Clip", "Relu")
_OF_FIRST_INPUT = (
    *_CLAMPS,
    *("AveragePool", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu", "Pad", "ReduceMean", "Resize"),
    *("Sigmoid", "Tanh"),
)
_OF_ALL_INPUTS = ("Add", "Concat", "Mul", "Sub")
_LEAST_ROWS = 32  # a smaller table, such as one of token types, saves no space, and its error is in every result


@dataclass(frozen=True, eq=False)
class Layer:
    """A node, and the clamp after it if that alone reads it: nothing is rounded between the two."""

    nodes: tuple[NodeProto, ...]
    activations: tuple[str, ...]  # the computed tensors that it would read as integers
    constants: tuple[str, ...]  # the same of stored ones; a product has only its weights here

    @property
    def name(self) -> str:
        return node_name(self.nodes[0])

    @property
    def op(self) -> str:
        return self.nodes[0].op_type

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.nodes[-1].output)

    @property
    def selects(self) -> bool:
        return self.op in _SELECTIONS


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def weight_axes(node: NodeProto, rank: int) -> tuple[int, int]:
    """The axis of a product's weights that has its output channels, and the one that is summed over."""
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return 0, 1
    return (1, 0) if node.op_type == "ConvTranspose" else (rank - 1, rank - 2)


class Network:
    """A prepared model, whose nodes are in running order. Those in branches and loops stay as they are."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in names_read(node):
                self.readers[name].append(node)
        inferred = onnx.shape_inference.infer_shapes(model).graph
        types = {
            v.name: v.type.tensor_type.elem_type for v in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        types |= {name: tensor.data_type for name, tensor in self.stored.items()}
        self.floats = {name for name, code in types.items() if code == TensorProto.FLOAT}

    def weighted_layers(self) -> list[Layer]:
        """Products with stored weights, and lookups in tables of embeddings."""
        layers = []
        for node in self.model.graph.node:
            if not node.domain and node.op_type in (*PRODUCTS, "Gather"):
                name = node.input[node.op_type in PRODUCTS]
                is_matrix = name in self.floats and name in self.stored and self._is_matrix(name)
                if is_matrix and (node.op_type in PRODUCTS or self.stored[name].dims[0] >= _LEAST_ROWS):
                    layers.append(Layer((node,), (), (name,)))
        return layers

    def integer_layers(self, in_float: Collection[str] = ()) -> list[Layer]:
        """Every product, and what lies between products. Elsewhere, rounding would only lose accuracy.

        `in_float` has the first outputs of layers to leave out.
        """
        candidates, fused = [], set[str]()
        for node in self.model.graph.node:
            if node.output[0] not in fused and (layer := self._layer(node)):
                fused.update(layer.outputs)
                candidates.append(layer)
        after, computed = [], set[str]()
        for layer in (layer for layer in candidates if layer.outputs[0] not in in_float):
            if layer.op in PRODUCTS or computed.issuperset(layer.activations):
                after.append(layer)
                computed.update(name for name in layer.outputs if name not in self.outputs)
        between, wanted = [], set[str]()
        for layer in reversed(after):
            if layer.op in PRODUCTS or wanted.intersection(layer.outputs).difference(self.outputs):
                between.append(layer)
                wanted.update(layer.activations)
        return between[::-1]

    def _is_matrix(self, name: str) -> bool:
        return len(self.stored[name].dims) >= 2 and math.prod(self.stored[name].dims) > 0

    def _layer(self, node: NodeProto) -> Layer | None:
        operands: Sequence[str] = ()
        if node.op_type in PRODUCTS:
            operands = node.input[:2]
        elif node.op_type in _OF_ALL_INPUTS:
            operands = node.input
        elif node.op_type in (*_SELECTIONS, *_OF_FIRST_INPUT):
            operands = node.input[:1]
        activations = tuple(name for name in operands if name not in self.stored)
        constants = tuple(name for name in operands if name in self.stored)
        if node.domain or not activations or not self.floats.issuperset([*operands, *node.output]):
            return None
        if node.op_type in PRODUCTS and (operands[0] in self.stored or not all(map(self._is_matrix, constants))):
            return None
        nodes, readers = [node], self.readers[node.output[0]]
        is_private = len(readers) == 1 and node.output[0] not in self.outputs
        if is_private and node.op_type not in _SELECTIONS and readers[0].op_type in _CLAMPS and not readers[0].domain:
            nodes += readers if self.stored.keys() >= set(filter(None, readers[0].input[1:])) else []
        return Layer(tuple(nodes), activations, constants)
