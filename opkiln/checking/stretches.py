"""Checking a compiled model between the places where a rounding error can become a jump.

After one value falls on the other side of a quantizer's step, later quantizers make more of it, until two right
results differ by as much as a wrong layer would make them. So the model is built again with the input of every jump as
an output, and the reference goes on from the library's own value there.
"""

from dataclasses import replace

import numpy as np

from opkiln.checking import drift
from opkiln.checking.differences import Arrays, Finding
from opkiln.checking.testbed import Testbed
from opkiln.checking.tolerances import closeness, conclusion
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.control import Control
from opkiln.schedules.dtypes import DType


def check_stretches(graph: Graph, feeds: Arrays, testbed: Testbed) -> tuple[Finding, Arrays] | None:
    """The finding, and the outputs of the library that it is about. None if the model has no jumps."""
    if not (cuts := _cuts(graph, feeds)):
        return None
    check, opened = "model between its jumps", Graph(graph.inputs, cuts | graph.outputs, graph.nodes)
    actual = testbed.run_graph(opened, feeds)
    starts = {tensor: replace(tensor, name=name) for name, tensor in cuts.items()}
    stretches = Graph([*graph.inputs, *starts.values()], opened.outputs, graph.with_inputs(starts).nodes)
    own = {**feeds, **{name: actual[name] for name in cuts}}
    comparisons = drift.against_reference(stretches, own, actual, stretches.reference(own))
    if wrong := next((each for each in comparisons if each.fault), None):
        layer = graph.producers().get(opened.outputs[wrong.name])
        place = f"layer {layer.name!r}" if layer else repr(wrong.name)
        return Finding("FAIL", check, f"the first wrong stretch ends at {place}, whose output {wrong.fault}"), actual
    ends = comparisons[len(cuts) :]
    detail = f"all {len(comparisons)} stretches match the reference on the library's own input"
    return conclusion(check, ends, f"{detail}; {closeness(comparisons)}"), actual


def _jumps(node: Node) -> bool:
    if isinstance(node.op, Control):
        return any(_jumps(each) for body in node.op.bodies for each in body.nodes)
    return node.op.jumps or node.output.dtype not in (DType.float32, DType.float64)


def _cuts(graph: Graph, feeds: Arrays) -> dict[str, Tensor]:
    """Under names that the model's inputs and outputs lack. Whole numbers have had their jump already."""
    values, inexact = graph.evaluate(feeds), drift.inexact_tensors(graph)
    read = dict.fromkeys(x for node in graph.nodes if _jumps(node) for x in node.inputs if x in inexact)
    tensors = [x for x in read if x.dtype.is_float and np.any(values[x] != np.rint(values[x]))]
    prefix = "cut"
    while any(name.startswith(prefix) for name in (*feeds, *graph.outputs)):
        prefix += "x"
    return {f"{prefix}{number}": tensor for number, tensor in enumerate(tensors)}
