"""Running a call in every placement, to show that it keeps to its buffers and needs nothing that they held."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.targets.runners.base import DEFAULT_TIME_LIMIT, CallFailed, Crashed, Runner
from opkiln.targets.runners.harness import Harness
from opkiln.targets.runners.jobs import Invocation, Placement, Result

# As floats these are NaN, a huge number and a tiny negative one, so that no maximum or minimum hides them all.
_TRIALS = ((Placement.AT_END, 0xFF), (Placement.AT_START, 0x7E), (Placement.ONE_ELEMENT_IN, 0x81))


def run_guarded(
    runner: Runner, harness: Harness, calls: Sequence[Invocation], time_limit: float = DEFAULT_TIME_LIMIT
) -> list[Result]:
    """One result for each call. Raises Crashed on a stray access, or if an output depends on the poison."""
    trials = [replace(call, placement=placement, poison=poison) for call in calls for placement, poison in _TRIALS]
    try:
        results = runner.run(harness, trials, time_limit=time_limit)
    except CallFailed as failure:
        failure.call = None if failure.call is None else failure.call // len(_TRIALS)
        raise
    for index, call in enumerate(calls):
        if fault := _fault(call, results[index * len(_TRIALS) : (index + 1) * len(_TRIALS)]):
            raise Crashed(f"{call.symbol} {fault} {runner.place}", index)
    return results[:: len(_TRIALS)]


def _fault(call: Invocation, results: Sequence[Result]) -> str | None:
    first = results[0]
    if not all(result.gaps_untouched for result in results):
        return "wrote between the rows of an output"
    if any(result.status != first.status for result in results):
        return "returned a status that depends on where its buffers lie"
    for (_, poison), result in zip(_TRIALS, results, strict=True):
        if first.status:
            for index, output in enumerate(result.outputs[: -1 if call.state_header_bytes else None]):
                if output.tobytes().strip(bytes([poison])):
                    return f"wrote to output {index} although it returned the status {first.status}"
            continue
        pairs = zip(call.results(result.outputs).values(), call.results(first.outputs).values(), strict=True)
        for index, (output, firsts) in enumerate(pairs):
            if output.tobytes() != firsts.tobytes():
                return f"left part of output {index} unwritten, or computed it from memory that it had not set,"
    return None
