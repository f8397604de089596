"""Timing a function beside the engines that are installed. Nothing is timed before it is checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opkiln.checking import peers
from opkiln.checking.differences import Arrays
from opkiln.checking.functions import Sample
from opkiln.checking.testbed import Testbed
from opkiln.checking.timing import ROUND_SECONDS, ROUNDS, Times, take_turns, time_replay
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
    sample: Sample
    times: Mapping[str, Times]  # by engine, ours first
    outputs: Mapping[str, Arrays] = field(repr=False)  # by engine
    absent: Sequence[str] = ()  # why each other engine did not take part


def _from_same_state(call: Callable[[], int], header: np.ndarray, start: np.ndarray) -> None:
    """A cache would otherwise grow until calls are refused."""
    header[:] = start
    call()


def race(sample: Sample, module: Module, testbed: Testbed, repeat: int | None = None) -> Race:
    """`module` holds the sample's function."""
    (actual,), feeds = testbed.run(module, [sample.request]), sample.feeds
    if fault := sample.fault(actual):
        raise WrongResult(f"the source is compiled wrongly: {fault}; `opkiln verify` finds the layer")
    signature = manifest_of(module).function(sample.function.name)
    arguments = bind(signature, feeds)
    if testbed.runner and not testbed.is_here:
        timing = Timing(ROUNDS, ROUND_SECONDS) if repeat is None else Timing(repeat, round_seconds=0)
        calls = [harness_call(signature, arguments, testbed.threads)]
        (result,) = testbed.runner.run(testbed.harness(module), calls, timing)
        return Race(
            sample, {OURS: Times(result.seconds)}, {OURS: actual}, ["the peers run only natively, on this machine"]
        )
    if testbed.runner is None:
        library = library_of(module)
        with library.stream() as stream:
            replays = time_replay(stream, StagedCall(library, stream, signature, arguments), repeat)
        return Race(sample, {OURS: replays}, {OURS: actual}, ["the peers run on the CPU"])
    for index, port in enumerate(signature.inputs):  # on cache lines, as the peers' own buffers are
        arguments.inputs[index] = new_array(port, arguments.sizes)
        arguments.inputs[index][...] = feeds[port.name]
    others, absent = peers.available(*sample.function.rivals(sample, testbed.threads))
    executor = executor_of(module)
    assert isinstance(executor, NativeLibrary)
    header = arguments.outputs[-1][: signature.state_header_bytes] if signature.states else None
    with executor.prepared(signature, arguments, testbed.threads) as bare:
        call = bare if header is None else partial(_from_same_state, bare, header, header.copy())
        times = take_turns({OURS: call} | {peer.name: peer.call for peer in others}, repeat, testbed.settings.progress)
    return Race(sample, times, {OURS: actual} | {peer.name: peer.tensors for peer in others}, absent)
