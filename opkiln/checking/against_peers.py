"""Comparing a model with the engine that its format belongs to. This is what shows a misread file.

Right kernels differ by a step in a quantized layer, and such steps grow on their way through a network. So each
layer is compared on the peer's own input to it, and the outputs are judged by how far right results scatter.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from opkiln import peers
from opkiln.checking import drift, tflite_forms
from opkiln.checking.differences import Allowance, Arrays, Finding, largest_distance, magnitudes, mismatch
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.quantized import BYTE_TYPES, Quantize
from opkiln.peers import Peer

_PEER_ROUNDING = 1e-4  # peers approximate exp, tanh and erf more loosely than the reference does
_SHARE_OFF_BY_A_STEP = 0.05  # of a quantized layer's values, when the reference is disturbed
_INTEGER_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger")


def check_against_peers(path: Path, graph: Graph, feeds: Arrays, actual: Arrays) -> Iterator[Finding]:
    engines, reasons = (_litert_peers if path.suffix.lower() == ".tflite" else _onnx_peers)(path, graph, feeds)
    if not engines:
        yield Finding("skip", "peer", reasons[0])
        return
    whole = check_outputs(graph, feeds, actual, engines)
    if (drift.is_quantized(graph) or whole.verdict == "FAIL") and (layers := _check_layers(graph, feeds, engines)):
        yield layers
    yield whole


def _litert_peers(path: Path, graph: Graph, feeds: Arrays) -> tuple[list[Peer], list[str]]:
    def started(model: bytes) -> tuple[list[Peer], list[str]]:
        start = partial(peers.litert, model, feeds, 1)
        return peers.available(*(partial(start, kernels, kernels != "XNNPACK") for kernels in peers.LITERT_KERNELS))

    engines, reasons = started(tflite_forms.for_litert(path, graph.naming.function))
    return (engines or started(tflite_forms.rewritten(path, graph.naming.function))[0]), reasons


def _onnx_peers(path: Path, graph: Graph, feeds: Arrays) -> tuple[list[Peer], list[str]]:
    import onnx

    model = onnx.load(path, "protobuf")
    plain = model.SerializeToString()
    inner = {name for node in model.graph.node for name in node.output} - {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in _named_results(graph) if name in inner)
    opened = model.SerializeToString()
    start = partial(peers.onnx_runtime, feeds=feeds, exact=drift.is_quantized(graph))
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


def _check_layers(graph: Graph, feeds: Arrays, engines: Sequence[Peer]) -> Finding | None:
    """A layer is right if it agrees with one of the engines that show inner tensors. None if there are none."""
    showing = [engine for engine in engines if engine.tensors.keys() - graph.outputs.keys()]
    verdicts = {engine.name: _layer_faults(graph, feeds, engine) for engine in showing}
    compared = [node for node in graph.nodes if any(node in faults for faults in verdicts.values())]
    if not compared:
        return None
    check = f"layers against {' and '.join(verdicts)}"
    for node in compared:
        found = [faults[node] for faults in verdicts.values() if node in faults]
        if all(found):
            return Finding("FAIL", check, f"the first to diverge is {node.name!r}, whose output {found[0]}")
    return Finding("ok", check, f"all {len(compared)} agree on the peer's own input, quantized ones within a step")


def _layer_faults(graph: Graph, feeds: Arrays, engine: Peer) -> dict[Node, str | None]:
    results, faults = _named_results(graph), {}

    def take_the_peers(node: Node, values: np.ndarray) -> np.ndarray:
        theirs = engine.tensors.get(node.output.name) if results[node.output.name] is node.output else None
        if theirs is not None and theirs.dtype == np.float32 and node.output.quant:  # QDQ names the real value
            theirs = np.asarray(Quantize(values.dtype.name, node.output.quant).reference(node, theirs), values.dtype)
        if theirs is None or (theirs.shape, theirs.dtype) != (values.shape, values.dtype):
            return values
        faults[node] = mismatch(values, theirs, _plain_allowance(node.output, theirs))
        return theirs

    graph.evaluate(feeds, take_the_peers)
    return faults


def _plain_allowance(tensor: Tensor, values: np.ndarray) -> Allowance:
    if values.dtype.kind == "f":
        return _PEER_ROUNDING * magnitudes(values)
    return float(tensor.quant is not None and tensor.dtype in BYTE_TYPES)


def _as_a_peer_rounds(node: Node, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    if drift.rounds_freely(node):
        return drift.with_rounding_errors(node, values, noise)
    if (
        node.output.quant is None
        or node.output.dtype not in BYTE_TYPES
        or isinstance(node.op, (*drift.MOVEMENTS, Clamp))
    ):
        return values
    limits = np.iinfo(values.dtype)
    moves = (np.abs(noise) < _SHARE_OFF_BY_A_STEP) & (limits.min < values) & (values < limits.max)
    return np.asarray(values + np.sign(noise) * moves, values.dtype)


def check_outputs(graph: Graph, feeds: Arrays, actual: Arrays, engines: Sequence[Peer]) -> Finding:
    """Each output must be near one engine's: within their spread, or else within the drift of a disturbed reference."""
    check = f"model against {', '.join(dict.fromkeys(engine.name for engine in engines))}"
    probes: list[Arrays] = []
    notes = []
    for name, tensor in graph.outputs.items():
        ours, theirs = actual[name], [engine.tensors[name] for engine in engines if name in engine.tensors]
        if not theirs:
            continue
        for other in theirs:
            if fault := mismatch(ours, other, np.inf):  # of type or shape
                return Finding("FAIL", check, f"output {name!r} {fault}")
        nearest = min(theirs, key=partial(largest_distance, ours))
        among = max((largest_distance(*pair) for pair in combinations(theirs, 2)), default=0)
        scatter = drift.spread(tensor, nearest, theirs)
        if _output_fault(tensor, ours, nearest, theirs, scatter):
            probes = probes or drift.disturbed_references(graph, feeds, _as_a_peer_rounds)
            scatter = np.maximum(scatter, drift.spread(tensor, probes[0][name], [probe[name] for probe in probes]))
            if fault := _output_fault(tensor, ours, nearest, theirs, scatter):
                return Finding("FAIL", check, f"output {name!r} {fault}")
        note = f"{name!r} differs by {largest_distance(ours, nearest):.3g}"
        note += f" from the nearest, and they by {among:.3g} among themselves" if among else ""
        notes.append(note + (_top_classes(ours, theirs) if _is_scores(tensor) else ""))
    return Finding("ok", check, "; ".join(notes))


def _is_scores(tensor: Tensor) -> bool:
    return tensor.size > 1 and tensor.size in tensor.shape and (tensor.dtype == "float32" or tensor.quant is not None)


def _top_classes(ours: np.ndarray, theirs: Sequence[np.ndarray]) -> str:
    tops = sorted({int(other.argmax()) for other in theirs})
    return f", top-1 {ours.argmax()} " + ("for all" if tops == [ours.argmax()] else f"and the peers' {tops}")


def _output_fault(
    tensor: Tensor, ours: np.ndarray, nearest: np.ndarray, theirs: Sequence[np.ndarray], scatter: Allowance
) -> str | None:
    plain = _plain_allowance(tensor, nearest)
    if fault := mismatch(ours, nearest, plain + 2 * scatter):
        return fault
    if _is_scores(tensor):
        # Another class may win only where the peers' own scatter could make it win.
        lead = min(float(other.max()) - float(other.flat[ours.argmax()]) for other in theirs)
        if lead > 2 * np.max(plain + scatter):
            return f"has the top-1 {ours.argmax()}, which the peers put {lead:.3g} behind their {nearest.argmax()}"
    return None
