"""Timing a model or a core operator beside the engines that are installed. Nothing is timed before it is checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opkiln.checking import peers, tflite_forms
from opkiln.checking.differences import Arrays, first_mismatch
from opkiln.checking.drift import is_quantized, reference_mismatch
from opkiln.checking.operators import allowances
from opkiln.checking.peers import Peer
from opkiln.checking.rig import Rig
from opkiln.checking.timing import ROUND_SECONDS, ROUNDS, Times, take_turns, time_replay
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.core import Operator
from opkiln.errors import WrongResult
from opkiln.runtime.arguments import bind, new_array
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.executors import harness_call
from opkiln.runtime.module import Module, executor_of, library_of, manifest_of
from opkiln.runtime.native import NativeLibrary
from opkiln.targets.runners import Timing

OURS = "opkiln"


@dataclass(frozen=True)
class Race:
    times: Mapping[str, Times]  # by engine, ours first
    outputs: Mapping[str, Arrays] = field(repr=False)  # by engine
    absent: Sequence[str] = ()  # why each other engine did not take part


def race_model(path: Path, graph: Graph, module: Module, feeds: Arrays, rig: Rig, repeat: int | None = None) -> Race:
    """`graph` is the file at `path` as imported, and `module` was built from it."""
    (actual,) = rig.run(module, [(None, feeds)])
    if fault := reference_mismatch(graph, feeds, actual, graph.reference(feeds)):
        raise WrongResult(f"{path.name} is compiled wrongly: {fault}; `opkiln verify` finds the layer")
    return _race(module, None, feeds, actual, model_starters(path, graph, feeds, rig), rig, repeat)


def model_starters(path: Path, graph: Graph, feeds: Arrays, rig: Rig) -> list[Callable[[], Peer]]:
    starters: list[Callable[[], Peer]] = []
    if path.suffix.lower() == ".tflite":
        starters.append(partial(_litert, path, graph.calling.function, feeds, rig.threads))
    else:
        starters.append(partial(peers.onnx_runtime, path, feeds, rig.threads))
        if is_quantized(graph):
            starters.append(partial(peers.onnx_runtime, path, feeds, rig.threads, exact=True))
    starters.append(partial(peers.openvino, path, feeds, list(graph.outputs), rig.threads))
    return starters


def _litert(path: Path, function: str, feeds: Arrays, threads: int) -> Peer:
    try:
        return peers.litert(tflite_forms.runnable(path, function), feeds, threads)
    except peers.Unavailable:
        return peers.litert(tflite_forms.rewritten(path, function), feeds, threads)


def race_operator(operator: Operator, module: Module, feeds: Arrays, rig: Rig, repeat: int | None = None) -> Race:
    """`operator` has the dimensions of the feeds, and `module` holds its function."""
    graph = operator.graph()
    (actual,), expected = rig.run(module, [(operator.name, feeds)]), graph.reference(feeds)
    if fault := first_mismatch(actual, expected, allowances(operator, feeds)):
        raise WrongResult(f"{operator.name} is compiled wrongly: {fault}")
    onnx_model = operator.to_onnx().SerializeToString()
    starters: list[Callable[[], Peer]] = [
        lambda: Peer("numpy (the reference)", expected, partial(graph.reference, feeds)),
        partial(peers.onnx_runtime, onnx_model, feeds, rig.threads),
        partial(peers.openvino, onnx_model, feeds, list(expected), rig.threads),
    ]
    if not peers.is_installed("ONNX Runtime"):
        starters.append(partial(peers.onnx_reference, onnx_model, feeds))
    if tflite_model := tflite_forms.operator_file(operator):
        starters.append(partial(peers.litert, tflite_model, feeds, rig.threads))
    return _race(module, operator.name, feeds, actual, starters, rig, repeat)


def _race(
    module: Module,
    function: str | None,
    feeds: Arrays,
    actual: Arrays,
    starters: Sequence[Callable[[], Peer]],
    rig: Rig,
    repeat: int | None,
) -> Race:
    signature = manifest_of(module).function(function)
    arguments = bind(signature, feeds)
    if rig.runner and not rig.is_here:
        timing = Timing(ROUNDS, ROUND_SECONDS) if repeat is None else Timing(repeat, round_seconds=0)
        (result,) = rig.runner.run(rig.harness(module), [harness_call(signature, arguments, rig.threads)], timing)
        return Race({OURS: Times(result.seconds)}, {OURS: actual}, ["the peers run only on this machine"])
    if rig.runner is None:
        library = library_of(module)
        with library.stream() as stream:
            replays = time_replay(stream, StagedCall(library, stream, signature, arguments), repeat)
        return Race({OURS: replays}, {OURS: actual}, ["the peers run on the CPU"])
    sizes = dict(zip(signature.dims, arguments.dims, strict=True))
    for index, port in enumerate(signature.inputs):  # on cache lines, as the peers' own buffers are
        arguments.inputs[index] = new_array(port, sizes)
        arguments.inputs[index][...] = feeds[port.name]
    others, absent = peers.available(*starters)
    executor = executor_of(module)
    assert isinstance(executor, NativeLibrary)
    with executor.prepared(signature, arguments, rig.threads) as call:
        times = take_turns({OURS: call} | {peer.name: peer.call for peer in others}, repeat, rig.settings.progress)
    return Race(times, {OURS: actual} | {peer.name: peer.tensors for peer in others}, absent)
