"""Comparing a model with the engine that its format belongs to. This is what shows a misread file.

Right kernels differ by a step in a quantized layer, and such steps grow on their way through a network. So each
layer is compared on the peer's own input to it, and the outputs are judged by how far right results scatter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opkiln.checking import drift, peers, tflite_forms
from opkiln.checking.differences import Allowance, Arrays, Finding, largest_distance, mismatch
from opkiln.checking.peers import Peer
from opkiln.checking.samples import without_variables
from opkiln.checking.tolerances import Tolerance, UserTolerance, compare, conclusion
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Cast, Clamp
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.products import Product
from opkiln.codegen.ops.quantized import Quantize
from opkiln.codegen.ops.randomness import RandomBits
from opkiln.schedules.sizes import is_open

if TYPE_CHECKING:
    from onnx import ModelProto

_PEER_ROUNDING = 1e-4  # peers approximate exp, tanh and erf more loosely than the reference does
# The shares of a quantized layer's values that a right engine may put a step away: those on a tie, and in TFLite also
# those that LiteRT's fixed-point multipliers round twice. The smaller share is tried first.
_ON_TIES, _ROUNDED_TWICE = (0.00002, 0.0005), (0.0005, 0.05)
_INTEGER_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger")

Faults = dict[Node, str | None]  # of each layer that could be compared


def check_against_peers(
    path: Path, graph: Graph, feeds: Arrays, actual: Arrays, given: UserTolerance | None = None
) -> Iterator[Finding]:
    engines, reasons = (_litert_peers if _is_tflite(path) else _onnx_peers)(path, graph, feeds)
    if not engines:
        yield Finding("skip", "peer", reasons[0])
        return
    whole = check_outputs(path, graph, feeds, actual, engines, given)
    if (_has_integer_layers(graph) or whole.verdict != "ok") and (faults := _faults_by_peer(graph, feeds, engines)):
        yield (layers := _check_layers(graph, faults))
        reached = {node.output for found in faults.values() for node in found}
        covered = reached >= graph.producers().keys() & graph.outputs.values()
        if whole.verdict == "WEAK" and layers.verdict == "ok" and covered and not given:
            whole = Finding("skip", whole.check, f"{whole.detail}; the layers decide")
    yield whole


def _is_tflite(path: Path) -> bool:
    return path.suffix.lower() == ".tflite"


def _has_integer_layers(graph: Graph) -> bool:
    """Dynamic quantization leaves no scale on any tensor."""
    return drift.is_quantized(graph) or any(
        isinstance(node.op, Product) and node.output.dtype.is_integer for node in nested_nodes(graph)
    )


def _litert_peers(path: Path, graph: Graph, feeds: Arrays) -> tuple[list[Peer], list[str]]:
    def started(model: bytes) -> tuple[list[Peer], list[str]]:
        start = partial(peers.litert, model, without_variables(graph, feeds), 1)
        return peers.available(*(partial(start, kernels, kernels != "XNNPACK") for kernels in peers.LITERT_KERNELS))

    engines, reasons = started(tflite_forms.for_litert(path, graph.calling.function))
    return (engines or started(tflite_forms.rewritten(path, graph.calling.function))[0]), reasons


def with_our_random_numbers(path: Path, graph: Graph, feeds: Arrays) -> tuple["ModelProto", Arrays]:
    """An ONNX model whose random nodes are constants of what the reference draws, and its feeds without the seed."""
    import onnx

    from opkiln.codegen.importers.onnx.randomness import TRANSLATORS

    model = onnx.load(path, "protobuf")
    if graph.calling.seed is None:
        return model, feeds
    values, results = graph.evaluate(feeds), _named_results(graph)
    for node in (node for node in model.graph.node if node.op_type in TRANSLATORS and node.output[0] in results):
        drawn = onnx.numpy_helper.from_array(values[results[node.output[0]]])
        node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=drawn))
    return model, {name: array for name, array in feeds.items() if name != graph.calling.seed}


def _draws_out_of_sight(graph: Graph, model: "ModelProto") -> bool:
    """In a body or a function, where its numbers cannot be given to a peer."""
    replaced = {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    layers = {node.name for node in graph.nodes if node.output.name in replaced}
    return any(isinstance(node.op, RandomBits) and node.name not in layers for node in nested_nodes(graph))


def _onnx_peers(path: Path, graph: Graph, feeds: Arrays) -> tuple[list[Peer], list[str]]:
    import onnx

    model, feeds = with_our_random_numbers(path, graph, feeds)
    if _draws_out_of_sight(graph, model):
        return [], ["a peer would draw other random numbers within a loop, a branch or a function"]
    plain = model.SerializeToString()
    inner = {name for node in model.graph.node for name in node.output} - {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in _named_results(graph) if name in inner)
    opened = model.SerializeToString()
    start = partial(peers.onnx_runtime, feeds=feeds, exact=_has_integer_layers(graph))
    # Only its optimizations keep integer products from saturating on AVX2. Without them, QDQ runs as it is written.
    has_integer_products = any(node.op_type in _INTEGER_PRODUCTS for node in model.graph.node)
    unoptimized = partial(start, opened, exact=False, optimized=False)
    engines, reasons = peers.available(
        partial(start, plain), partial(start, opened) if has_integer_products else unoptimized
    )
    if not engines:
        engines, _ = peers.available(unoptimized)
    return engines or peers.available(partial(peers.onnx_reference, opened, feeds))[0], reasons


def _named_results(graph: Graph) -> dict[str, Tensor]:
    """Of the tensors that one layer's nodes give one name, the last is the model's own."""
    return {node.output.name: node.output for node in graph.nodes}


def _faults_by_peer(graph: Graph, feeds: Arrays, engines: Sequence[Peer]) -> dict[str, Faults]:
    """Of the engines that show inner tensors."""
    showing = [engine for engine in engines if engine.tensors.keys() - graph.outputs.keys()]
    return {engine.name: faults for engine in showing if (faults := _layer_faults(graph, feeds, engine))}


def _check_layers(graph: Graph, verdicts: dict[str, Faults]) -> Finding:
    """A layer is right if it agrees with one of the engines."""
    compared = [node for node in graph.nodes if any(node in faults for faults in verdicts.values())]
    check = f"layers against {' and '.join(verdicts)}"
    for node in compared:
        found = [faults[node] for faults in verdicts.values() if node in faults]
        if all(found):
            return Finding("FAIL", check, f"the first to diverge is {node.name!r}, whose output {found[0]}")
    allowed = f"quantized ones within a step and floats within {_PEER_ROUNDING:g} of their size"
    return Finding("ok", check, f"all {len(compared)} agree on the peer's own input, {allowed}")


def _layer_faults(graph: Graph, feeds: Arrays, engine: Peer) -> Faults:
    results, faults = _named_results(graph), {}

    def take_the_peers(node: Node, values: np.ndarray) -> np.ndarray:
        theirs = engine.tensors.get(node.output.name) if results.get(node.output.name) is node.output else None
        if theirs is not None and theirs.dtype == np.float32 and node.output.quant:  # QDQ names the real value
            theirs = np.asarray(Quantize(node.output.dtype, node.output.quant).reference(node, theirs), values.dtype)
        if theirs is None or (theirs.shape, theirs.dtype) != (values.shape, values.dtype):
            return values
        faults[node] = mismatch(values, theirs, _plain_allowance(node.output, theirs))
        return theirs

    graph.evaluate(feeds, take_the_peers)
    return faults


def _plain_allowance(tensor: Tensor, values: np.ndarray) -> Allowance:
    return 1.0 if tensor.quant and tensor.dtype.is_byte else drift.plain_allowance(values, _PEER_ROUNDING)


def _as_a_peer_rounds(share: float, node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    if drift.rounds_freely(node):
        return drift.with_rounding_errors(node, values, noise)
    if node.output.quant is None or not node.output.dtype.is_byte or node.op.moves or isinstance(node.op, Cast | Clamp):
        return values
    lowest, highest = node.output.dtype.limits
    moves = (np.abs(noise) < share) & (lowest < values) & (values < highest)
    return np.asarray(values + np.sign(noise) * moves, values.dtype)


def check_outputs(
    path: Path, graph: Graph, feeds: Arrays, actual: Arrays, engines: Sequence[Peer], given: UserTolerance | None = None
) -> Finding:
    """Each output must be near one engine's: within their spread, or else within the drift of a disturbed reference."""
    check = f"model against {', '.join(dict.fromkeys(engine.name for engine in engines))}"
    shares = _ROUNDED_TWICE if _is_tflite(path) and drift.is_quantized(graph) else _ON_TIES
    probes = cache(lambda share: drift.disturbed_references(graph, feeds, partial(_as_a_peer_rounds, share)))
    reference = cache(partial(graph.reference, feeds))

    def tolerances(name: str, nearest: np.ndarray, theirs: Sequence[np.ndarray]) -> Iterator[Tolerance]:
        tensor = graph.outputs[name]
        yield Tolerance(plain := _plain_allowance(tensor, nearest))
        yield (among := drift.scatter(tensor, nearest, theirs, plain))
        for share in shares:
            moved = drift.scatter(tensor, reference()[name], [probe[name] for probe in probes(share)], plain)
            yield Tolerance(
                np.maximum(among.each, moved.each), max(among.worst, moved.worst), max(among.rms, moved.rms)
            )

    comparisons, notes = [], []
    for name, tensor in graph.outputs.items():
        ours, theirs = actual[name], [engine.tensors[name] for engine in engines if name in engine.tensors]
        if not theirs:
            continue
        for other in theirs:
            if fault := mismatch(ours, other, np.inf):  # of type or shape
                return Finding("FAIL", check, f"output {name!r} {fault}")
        nearest = min(theirs, key=partial(largest_distance, ours))
        ladder = [given.around(nearest)] if given else tolerances(name, nearest, theirs)
        comparison = compare(name, ours, nearest, drift.zero_of(tensor), ladder)
        if _is_scores(tensor) and not (given or comparison.fault):
            comparison = replace(comparison, fault=_top_class_fault(ours, theirs, tolerances(name, nearest, theirs)))
        comparisons.append(comparison)
        notes.append(f"{name!r} {comparison}" + (_top_classes(ours, theirs) if _is_scores(tensor) else ""))
    return conclusion(check, comparisons, "; ".join(notes))


def _is_scores(tensor: Tensor) -> bool:
    is_vector = not is_open(tensor.size) and tensor.size > 1 and tensor.size in tensor.shape
    return is_vector and (tensor.dtype.is_float or tensor.quant is not None)


def _top_classes(ours: np.ndarray, theirs: Sequence[np.ndarray]) -> str:
    tops = sorted({int(other.argmax()) for other in theirs})
    return f", top-1 {ours.argmax()} " + ("for all" if tops == [ours.argmax()] else f"and the peers' {tops}")


def _top_class_fault(ours: np.ndarray, theirs: Sequence[np.ndarray], tolerances: Iterator[Tolerance]) -> str | None:
    """Another class may win only where the peers' own scatter could make it win."""
    lead = min(float(other.max()) - float(other.flat[ours.argmax()]) for other in theirs)
    if all(lead > np.max(2 * tolerance.each + tolerance.worst) for tolerance in tolerances):
        return f"has the top-1 {ours.argmax()}, which the peers put {lead:.3g} behind their {theirs[0].argmax()}"
    return None
