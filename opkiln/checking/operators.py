"""Verifying an operator list: each function against numpy, its ONNX graph and LiteRT."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.checking import peers
from opkiln.checking.differences import Allowance, Arrays, Finding
from opkiln.checking.rig import Rig
from opkiln.checking.samples import operator_sample, read_inputs
from opkiln.checking.tflite_forms import operator_file
from opkiln.checking.tolerances import Given, Tolerance, closeness, compare, conclusion, first_fault, is_blank
from opkiln.codegen.compiler import graph_program
from opkiln.codegen.importers.core import Operator
from opkiln.codegen.program import Port
from opkiln.runtime.module import Module
from opkiln.targets.runners import CallFailed

_ROUNDS = 3  # of fresh sizes and data


@dataclass(frozen=True)
class _Trial:
    operator: Operator  # with its dimensions pinned
    feeds: Arrays
    actual: Arrays


def build_list(operators: Sequence[Operator], rig: Rig) -> Module:
    return rig.build(graph_program([operator.graph() for operator in operators], rig.settings))


def allowances(operator: Operator, feeds: Arrays, for_peer: bool = False) -> Mapping[str, Allowance]:
    """A peer has float errors of its own, and may round a quantized result to the other side."""
    own = operator.tolerance(feeds)
    return {port.name: (1.0 if port.scale else 2 * own) if for_peer else own for port in operator.outputs}


def verify_operators(
    operators: Sequence[Operator],
    rig: Rig,
    inputs: Sequence[str],
    expected: Sequence[str],
    seed: int,
    repeat: int,
    given: Given | None = None,
) -> Iterator[Finding]:
    """`inputs` and `expected` are tensor files. Each sample is run `repeat` times, and the last result is judged."""
    rng, rounds = np.random.default_rng(seed), 1 if inputs else _ROUNDS
    samples = {each.name: [operator_sample(each, inputs, rng) for _ in range(rounds)] for each in operators}
    wanted = read_inputs(expected, samples[operators[0].name][0][0].outputs, "output") if expected else None
    rig.runnable_variants()
    module = build_list(operators, rig)
    for name, drawn in samples.items():
        try:
            results = rig.run(module, [(name, feeds) for _, feeds in drawn], repeat)
        except CallFailed as failure:
            yield Finding("FAIL", name, str(failure))
            continue
        trials = [_Trial(*sample, actual) for sample, actual in zip(drawn, results, strict=True)]
        references = [trial.operator.reference(trial.feeds) for trial in trials]
        own = _compared(trials, "numpy", references)
        # A given tolerance can only tighten this check, which is what holds integer arithmetic to its bits.
        tightened = _compared(trials, "numpy", references, given)
        yield tightened if tightened.verdict == "FAIL" else own
        ports = trials[0].operator.outputs
        if all(is_blank(each[port.name], _zero(port)) for each in references for port in ports):
            yield Finding("WEAK", name, "its inputs give only zeros, NaN or infinities; pass other --inputs")
        if wanted:
            yield _compared(trials, "the expected outputs", [wanted], given)
        for start in (_onnx_peer, _litert_peer):
            try:
                others = [start(trial) for trial in trials]
            except peers.Unavailable as reason:
                yield Finding("skip", name, str(reason))
            else:
                finding = _compared(trials, others[0].name, [other.tensors for other in others], given, for_peer=True)
                yield replace(finding, verdict="skip") if finding.verdict == "WEAK" and not given else finding


def _compared(
    trials: Sequence[_Trial], judge: str, answers: Sequence[Arrays], given: Given | None = None, for_peer: bool = False
) -> Finding:
    check, comparisons = f"{trials[0].operator.name} against {judge}", []
    for trial, answer in zip(trials, answers, strict=True):
        allowed = allowances(trial.operator, trial.feeds, for_peer)
        for port in trial.operator.outputs:
            expected = answer[port.name]
            tolerance = given.around(expected) if given else Tolerance(allowed[port.name])
            comparisons.append(compare(port.name, trial.actual[port.name], expected, _zero(port), [tolerance]))
        if fault := first_fault(comparisons):
            return Finding("FAIL", check, f"at the shape {list(trial.operator.shape)}, {fault}")
    return conclusion(check, comparisons, closeness(comparisons))


def _zero(port: Port) -> Allowance:
    return np.asarray(port.zero_point or 0)


def _onnx_peer(trial: _Trial) -> peers.Peer:
    model = trial.operator.to_onnx().SerializeToString()
    return (peers.onnx_runtime if peers.is_installed("ONNX Runtime") else peers.onnx_reference)(model, trial.feeds)


def _litert_peer(trial: _Trial) -> peers.Peer:
    if (model := operator_file(trial.operator)) is None:
        raise peers.Unavailable(f"TFLite has no such {trial.operator.op}")
    return peers.litert(model, trial.feeds)
