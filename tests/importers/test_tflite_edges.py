"""Every TFLite operator, in each type that it takes, on extreme and special values and at rank 0, beside LiteRT.

Both the compiled code and the reference, which folds constants, are judged.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import run_compiled
from support.tflite_edges import EDGE_CASES, TYPES, edge_files
from support.tflite_files import run_litert

from opkiln.checking.peers import LITERT_KERNELS
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite import TRANSLATORS, control, read_tflite, recurrent
from opkiln.errors import UnsupportedModel

LARGEST = np.finfo(np.float32).max
COMPARISONS = {"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}
# LiteRT takes these to be quantized in any type narrower than int32, and divides by the scale that they lack.
NEED_SCALES = {
    "ADD",
    "SUB",
    "SQUARED_DIFFERENCE",
    "PRELU",
    "RELU",
    "RELU6",
    "RELU_0_TO_1",
    "RELU_N1_TO_1",
    *COMPARISONS,
}
IGNORE_SCALES = {"NEG", "FLOOR_DIV", "FLOOR_MOD"}  # LiteRT computes with the stored bytes
KEEP_NAN = {"MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D"}  # in LiteRT that depends on its place
# Near float32's limit, whether a partial result overflows, and then to infinity or NaN, depends on the order of steps.
SUMS = {"MEAN", "FULLY_CONNECTED", "RESIZE_BILINEAR", "LOG_SOFTMAX"}


def litert_has_a_say(file):
    """Where it has none, its answer is meaningless or its process dies."""
    if file.scalar and file.kind in ("TRANSPOSE", "REVERSE_V2"):
        return False
    if file.is_quantized:
        return file.kind not in IGNORE_SCALES
    return file.dtype not in ("int8", "uint8", "int16") or file.kind not in NEED_SCALES


def litert_answers(file):
    answers = []
    for kernels in LITERT_KERNELS if litert_has_a_say(file) else ():
        with suppress(RuntimeError, ValueError):
            answers.append(run_litert(file.bytes(), file.feeds, kernels))
    return answers


def imported(file, folder):
    with suppress(UnsupportedModel):
        return read_tflite(file.save(folder / "model.tflite"), SizeRequest(), pytest.fail)
    return None


def compiled_together(cases):
    """The outputs of each (graph, feeds) pair, from one build."""
    whole, all_feeds = Graph(), {}
    for number, (graph, feeds) in enumerate(cases):
        graph = graph.with_inputs({x: replace(x, name=f"{number} {x.name}") for x in graph.inputs})
        whole.inputs += graph.inputs
        whole.nodes += graph.nodes
        whole.outputs |= {f"{number} {name}": y for name, y in graph.outputs.items()}
        all_feeds |= {f"{number} {name}": values for name, values in feeds.items()}
    outputs = run_compiled(whole, all_feeds)
    return [{name: outputs[f"{number} {name}"] for name in graph.outputs} for number, (graph, _) in enumerate(cases)]


def close(ours, theirs, steps=0):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind == "f":
        clamped = np.clip(ours, -LARGEST, LARGEST)  # as LiteRT's kernels with a fused activation do, even if it is none
        return np.isclose(ours, theirs, 2e-5, 1e-6, equal_nan=True) | (clamped == theirs)
    return np.abs(ours.astype(int) - theirs) <= steps if steps else ours == theirs


def power_fits(base, exponent):
    """LiteRT casts a double to the integer type, which C leaves undefined for any other."""
    with np.errstate(all="ignore"):
        power, limits = np.float_power(base, exponent), np.iinfo(base.dtype)
    return (limits.min <= power) & (power < float(limits.max + 1))


def faults(file, graph, compiled):
    """Each element must agree with one of LiteRT's sets of kernels, or with the reference where LiteRT has no say."""
    reference, answers = graph.reference(file.feeds), litert_answers(file)
    for name, y in graph.outputs.items():
        exact = reference[name]
        theirs = [answer[name] for answer in answers] or [exact]
        if file.kind in KEEP_NAN and y.dtype == "float32":
            theirs = [np.where(np.isnan(exact), exact, other) for other in theirs]
        if file.kind == "QUANTIZE" and file.dtype == "float32":  # LiteRT gives either end for NaN
            theirs = [np.where(np.isnan(file.feeds["x0"]), exact, other) for other in theirs]
        if file.kind == "POW" and y.dtype.is_integer:
            theirs = [np.where(power_fits(*file.feeds.values()), other, exact) for other in theirs]
        for source, ours in (("compiled", compiled[name]), ("reference", exact)):
            right = np.any([close(ours, other, bool(y.quant and answers)) for other in theirs], axis=0)
            if file.kind in SUMS and y.dtype == "float32":
                right |= ~np.isfinite(theirs).all(axis=0) & ~(np.abs(ours) < LARGEST / 2)
            if not right.all():
                at = np.flatnonzero(~right)[:4]
                given = [x.ravel()[at] for x in file.feeds.values() if x.size == ours.size]
                yield f"{file.kind} {name} {source} at {at} of {given}: {ours.ravel()[at]}, not {theirs[0].ravel()[at]}"


def test_every_operator_has_a_case():
    """But for those with bodies, state or sizes that depend on data, which have tests of their own."""
    assert sorted([*EDGE_CASES, *control.TRANSLATORS, *recurrent.TRANSLATORS, "UNIQUE", "WHERE"]) == sorted(TRANSLATORS)


@pytest.mark.parametrize(
    ("type_name", "scalar"),
    [(name, False) for name in TYPES] + [(name, True) for name in ("float32", "quantized int8", "int32", "bool")],
)
def test_every_operator_agrees_with_litert(type_name, scalar, tmp_path):
    graphs = {file: imported(file, tmp_path) for file in edge_files(type_name, scalar)}
    taken = {file: graph for file, graph in graphs.items() if graph}
    results = compiled_together([(graph, file.feeds) for file, graph in taken.items()])
    found = [fault for case, outputs in zip(taken.items(), results, strict=True) for fault in faults(*case, outputs)]
    if type_name not in ("int8", "uint8", "int16", "bool"):  # in which LiteRT lets much pass that has no meaning
        found += [f"{file.kind} is refused" for file in graphs if file not in taken and litert_answers(file)]
    assert not found, "\n".join(found)
    assert len(taken) >= 25


def test_litert_judges_every_operator_that_it_has():
    files = (
        file for type_name in ("float32", "quantized int8", "int32", "bool") for file in edge_files(type_name, False)
    )
    judged = set()
    for file in files:
        if file.kind not in judged and litert_answers(file):
            judged.add(file.kind)
    assert {*EDGE_CASES} - judged == {"DENSIFY", "FlexErf"}  # which test_tflite_files.py has


def test_any_operand_may_have_rank_0_or_is_refused(tmp_path):
    """Also those that must not, such as a convolution's weights or a permutation."""
    cases = []
    for file in edge_files("float32", scalar=False):
        for index in dict.fromkeys(index for index in file.operators[0].inputs if index >= 0):
            tensor = file.tensors[index]
            first = np.array(0 if tensor.data is None else tensor.data.flat[0], tensor.dtype)
            file.tensors[index] = replace(tensor, shape=(), data=None if tensor.data is None else first)
            if len(file.operators[0].inputs) > 1 or not EDGE_CASES[file.kind][1]:
                with suppress(UnsupportedModel):
                    graph = read_tflite(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail)
                    cases.append((graph, {x.name: np.ones(x.shape, x.dtype) for x in graph.inputs}))
            file.tensors[index] = tensor
    assert len(cases) >= 50
    for (graph, feeds), outputs in zip(cases, compiled_together(cases), strict=True):
        for name, expected in graph.reference(feeds).items():
            assert close(outputs[name], expected).all(), graph
