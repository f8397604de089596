"""Writing layers in QDQ form: between DequantizeLinear and QuantizeLinear, which engines read as integer operators."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from opkiln.codegen.importers.onnx.files import names_read
from opkiln.errors import InvalidArgument
from opkiln.quantizing import encodings
from opkiln.quantizing.encodings import Encoded
from opkiln.quantizing.layers import PRODUCTS, Layer, Network, attribute, weight_axes
from opkiln.quantizing.ranges import Range

PRODUCER = "opkiln quantize"
MARK = rf"(?s)\A\x08.\x12\x0f{PRODUCER}"  # the file's first two fields: its IR version and its producer
_MOST_BIAS_STEPS = 2**24  # leaves the int32 sums their room


def quantized_model(
    network: Network, layers: Sequence[Layer], ranges: Mapping[str, Range], bits: int = 8
) -> onnx.ModelProto:
    """`ranges` has every activation of the layers. Those of weight-only layers are none."""
    writer, first_nodes = _Writer(network, _shared(layers, ranges), bits), {x.nodes[0].output[0]: x for x in layers}
    read = {name for layer in layers for name in layer.activations}
    rounded = read.intersection(name for layer in layers for name in layer.outputs).difference(network.outputs)
    for node in network.model.graph.node:
        layer = first_nodes.get(node.output[0])
        # Float readers take the rounded result too. The layer would otherwise have to be computed twice.
        inputs = writer.operands(layer) if layer else list(node.input)
        outputs = [writer.fresh(f"{name}_unrounded") if name in rounded else name for name in node.output]
        writer.copy(node, inputs, outputs, node.name)
        for name, unrounded in zip(node.output, outputs, strict=True):
            if name != unrounded:
                writer.rounded[name] = writer.round(unrounded, name, name)
    return writer.model(network.outputs)


def twinned_model(
    network: Network, layers: Sequence[Layer], ranges: Mapping[str, Range]
) -> tuple[onnx.ModelProto, dict[Layer, str]]:
    """The float model, in which each layer has a quantized twin that reads the float inputs; and the twins' results."""
    writer, results = _Writer(network, _shared(layers, ranges), 8), dict[Layer, str]()
    writer.nodes += network.model.graph.node
    for layer in layers:
        inputs = writer.operands(layer)
        for node in layer.nodes:
            inputs = inputs if node is layer.nodes[0] else [results[layer], *node.input[1:]]
            results[layer] = writer.fresh(f"{node.output[0]}_twin")
            writer.copy(node, inputs, [results[layer]], "")
        if (name := layer.outputs[0]) in ranges and name not in network.outputs:
            results[layer] = writer.round(results[layer], name, writer.fresh(f"{name}_twin"))
    return writer.model([*network.outputs, *results.values()]), results


def encoded_weights(network: Network, layer: Layer, bits: int, least_scales: np.ndarray | float = 0) -> Encoded:
    weights = stored_values(network, layer.constants[0])
    channels, depth = weight_axes(layer.nodes[0], weights.ndim) if layer.op in PRODUCTS else (0, weights.ndim - 1)
    if bits == 4 and weights.shape[depth] >= encodings.BLOCK:  # in shorter blocks, the scales would outweigh the gain
        return encodings.in_blocks(weights, depth)
    if layer.op == "MatMul" and weights.ndim > 2:  # engines take scales by column only of a matrix
        return encodings.by_tensor(weights)
    return encodings.by_channel(weights, channels, least_scales)


def stored_values(network: Network, name: str) -> np.ndarray:
    if not np.isfinite(values := numpy_helper.to_array(network.stored[name])).all():
        raise InvalidArgument(f"the weights {name!r} hold infinities or NaN, which no integer stands for; export again")
    return values


def _shared(layers: Iterable[Layer], ranges: Mapping[str, Range]) -> dict[str, Range]:
    """What only picks elements keeps its input's range, and so needs no arithmetic."""
    shared = dict(ranges)
    for layer in layers:
        if layer.selects and layer.activations:
            shared |= dict.fromkeys(layer.outputs, shared[layer.activations[0]])
    return shared


class _Writer:
    def __init__(self, network: Network, ranges: Mapping[str, Range], bits: int) -> None:
        self._network, self._ranges, self._bits = network, ranges, bits
        self.nodes: list[NodeProto] = []
        self.rounded: dict[str, str] = {}  # for a float tensor, the one that holds it as its integers do
        self._stored = dict(network.stored)
        self._by_content: dict[tuple[object, ...], str] = {}
        self._names = set(_names_in(network.model.graph))

    def fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def copy(self, node: NodeProto, inputs: Sequence[str], outputs: Sequence[str], name: str) -> None:
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs, name, domain=node.domain or None))
        self.nodes[-1].attribute.extend(node.attribute)

    def round(self, source: str, like: str, result: str) -> str:
        """To the steps of the tensor `like`."""
        scale, zero_point = encodings.affine(*self._ranges[like])
        steps = [self._store(f"{like}_scale", scale), self._store(f"{like}_zero_point", zero_point)]
        integers = self.fresh(f"{like}_quantized")
        self.nodes.append(helper.make_node("QuantizeLinear", [source, *steps], [integers]))
        self.nodes.append(helper.make_node("DequantizeLinear", [integers, *steps], [result]))
        return result

    def operands(self, layer: Layer) -> list[str]:
        """The inputs of its first node, dequantized from integers."""
        for name in layer.activations:
            if name not in self.rounded:
                self.rounded[name] = self.round(name, name, self.fresh(f"{name}_rounded"))
        inputs = [self.rounded[name] if name in layer.activations else name for name in layer.nodes[0].input]
        if layer.op in (*PRODUCTS, "Gather") and layer.constants:
            replaced = self._weights(layer)
        else:
            values = {name: stored_values(self._network, name) for name in layer.constants}
            replaced = {name: self._dequantized(name, encodings.by_tensor(each)) for name, each in values.items()}
        return [replaced.get(name, name) for name in inputs]

    def model(self, kept: Iterable[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._network.model)
        model.producer_name, model.producer_version = PRODUCER, ""
        read = {*kept, *(name for node in self.nodes for name in names_read(node))}
        del model.graph.node[:], model.graph.initializer[:]
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(tensor for name, tensor in self._stored.items() if name in read)
        return model

    def _weights(self, layer: Layer) -> dict[str, str]:
        (name,), bias_name = layer.constants, self._integer_bias(layer)
        if bias_name is None:
            return {name: self._dequantized(name, encoded_weights(self._network, layer, self._bits))}
        bias, (scale, _) = (
            stored_values(self._network, bias_name),
            encodings.affine(*self._ranges[layer.activations[0]]),
        )
        # A channel of tiny weights would give its bias more steps than int32 has.
        weights = encoded_weights(self._network, layer, self._bits, abs(bias) / (float(scale) * _MOST_BIAS_STEPS))
        steps = encodings.as_bias(bias, scale * weights.scales)
        return {name: self._dequantized(name, weights), bias_name: self._dequantized(bias_name, steps)}

    def _integer_bias(self, layer: Layer) -> str | None:
        """The bias, if it is stored and is added as it is, one to a channel, to sums of integers."""
        node, stored = layer.nodes[0], self._network.stored
        if not layer.activations or len(node.input) < 3 or node.input[2] not in stored:
            return None
        shape = stored[node.input[1]].dims
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        fits = list(stored[node.input[2]].dims) == [shape[weight_axes(node, len(shape))[0]]]
        return node.input[2] if is_plain and fits else None

    def _dequantized(self, name: str, encoded: Encoded) -> str:
        parts = {"quantized": encoded.integers, "scale": encoded.scales, "zero_point": encoded.zero_points}
        inputs = [self._store(f"{name}_{part}", values) for part, values in parts.items()]
        result = self.fresh(f"{name}_rounded")
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [result]))
        self.nodes[-1].attribute.extend(helper.make_attribute(*item) for item in encoded.attributes.items())
        return result

    def _store(self, name: str, values: np.ndarray) -> str:
        """Weights that several layers read are stored once, where they are encoded alike."""
        key = name, values.dtype, values.shape, values.tobytes()
        if key not in self._by_content:
            self._by_content[key] = name = self.fresh(name)
            self._stored[name] = numpy_helper.from_array(values, name)
        return self._by_content[key]


def _names_in(graph: onnx.GraphProto) -> Iterable[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer))
    for node in graph.node:
        yield from node.output
        yield from (name for each in node.attribute if each.HasField("g") for name in _names_in(each.g))
