"""ONNX's loops and branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.branches import branched
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.loops import backwards, counting, one_size, repeated_while, scanned
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.base import require
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, maximum, most


@dataclass(frozen=True)
class Subgraph:
    """An attribute's graph. `run` translates it for these inputs, within the names around its node."""

    proto: onnx.GraphProto
    run: Callable[..., list[Tensor]]

    def passes_on(self, source: int, target: int) -> bool:
        """Whether that output is that input."""
        copies = {
            node.output[0]: node.input[0] for node in self.proto.node if node.op_type == "Identity" and node.input
        }
        name = self.proto.output[target].name
        while name in copies:
            name = copies.pop(name)
        return name == self.proto.input[source].name


def _subgraph(layer: OnnxLayer, name: str) -> Subgraph:
    require(isinstance(layer.get(name), Subgraph), f"it has no {name}")
    return layer.get(name)


def _if(layer: OnnxLayer) -> Sequence[Tensor]:
    return branched(layer, layer.input(), _subgraph(layer, "then_branch").run, _subgraph(layer, "else_branch").run)


def _trip_count(layer: OnnxLayer) -> Size | Tensor | None:
    """Exporters write the largest int32 or int64 for none."""
    if (count := layer.optional(0)) is None:
        return None
    require(count.dtype == "int64" and count.size == 1, f"its trip count {count} is not one int64")
    if (size := one_size(count)) is None:
        return count
    return maximum(size, 0) if most(size) < MAX_ELEMENTS else None


def _loop(layer: OnnxLayer) -> Sequence[Tensor]:
    body = _subgraph(layer, "body")
    initial = [layer.optional(1) or constant(True), *map(layer.input, range(2, len(layer.operands)))]

    def step(number: Size, carried: Sequence[Tensor]) -> Sequence[Tensor]:
        return body.run(layer.graph.shape_tensor(number, "int64"), *carried)

    unchanged = {index: 0 for index in range(1, len(initial)) if body.passes_on(index + 1, index)}
    has_stacks = len(body.proto.output) > len(initial)
    return repeated_while(layer, _trip_count(layer), initial, counting(step, layer, initial, unchanged), has_stacks)


def _scan(layer: OnnxLayer) -> Sequence[Tensor]:
    if layer.opset >= 9:
        return _scan_once(layer, "scan_input_directions", *layer.inputs)
    if layer.optional(0):
        raise Unsupported("its sequence_lens are not supported", "upgrade the model with onnx.version_converter")
    return scanned(layer, layer.inputs, [], partial(_scan_once, layer, "directions"))  # over a batch


def _scan_once(layer: OnnxLayer, directions: str, *inputs: Tensor) -> Sequence[Tensor]:
    def listed(name: str, tensors: Sequence[Tensor]) -> list[int]:
        return layer.get(name) or [0] * len(tensors)

    count = len(inputs) - layer.get("num_scan_inputs")
    require(0 <= count < len(inputs), f"it cannot scan {layer.get('num_scan_inputs')} of {len(inputs)} inputs")
    given, rows = inputs[count:], []
    for x, axis, is_reversed in zip(given, listed("scan_input_axes", given), listed(directions, given), strict=True):
        first = checked_axis(axis, x.rank)
        x = layer.transpose(x, [first, *(other for other in range(x.rank) if other != first)])
        rows.append(backwards(layer, x) if is_reversed else x)
    results = scanned(layer, rows, inputs[:count], _subgraph(layer, "body").run)
    stacks, results = results[count:], results[:count]
    axes, reversals = listed("scan_output_axes", stacks), listed("scan_output_directions", stacks)
    for y, axis, is_reversed in zip(stacks, axes, reversals, strict=True):
        order = list(range(1, y.rank))
        order.insert(checked_axis(axis, y.rank), 0)
        results.append(layer.transpose(backwards(layer, y) if is_reversed else y, order))
    return results


TRANSLATORS: dict[str, Translator] = {"If": _if, "Loop": _loop, "Scan": _scan}
