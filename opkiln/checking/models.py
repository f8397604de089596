"""Verifying a model: each kernel alone, then the whole module against the graph as imported, then against a peer."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opkiln.checking.against_peers import check_against_peers, check_outputs
from opkiln.checking.differences import Arrays, Finding
from opkiln.checking.drift import against_reference, blank_outputs, reference_mismatch
from opkiln.checking.peers import Peer
from opkiln.checking.rig import Rig
from opkiln.checking.samples import model_inputs, read_inputs, telling_inputs
from opkiln.checking.stretches import check_stretches
from opkiln.checking.tolerances import Given, closeness, compare, conclusion, first_fault
from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering.lower import lower_each_kernel
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Call, Function, output_ports
from opkiln.targets.machines import Machine
from opkiln.targets.runners import CallFailed

Stage = Callable[[Graph], Arrays]  # what some part of the compiler makes of a graph, run on the feeds

_WHOLE = "model against the reference"


def verify_model(
    path: Path,
    graph: Graph,
    rig: Rig,
    inputs: Sequence[str],
    expected: Sequence[str],
    seed: int,
    repeat: int,
    given: Given | None = None,
) -> Iterator[Finding]:
    """`graph` is the file at `path` as imported, and `inputs` and `expected` are tensor files."""
    feeds = model_inputs(graph, inputs) if inputs else telling_inputs(graph, seed)
    wanted = read_inputs(expected, output_ports(graph), "output") if expected else None
    variants, optimized = rig.runnable_variants(), optimize(graph)
    kernels_are_right = True
    for machine in rig.toolchain.target.variants:
        if machine not in variants:
            yield Finding("skip", f"kernels for {machine.name}", "the processor lacks their instructions")
            continue
        finding = _check_kernels(primitive_graph(optimized, machine), feeds, rig, machine)
        kernels_are_right &= finding.verdict == "ok"
        yield finding

    reference = graph.reference(feeds)
    try:
        (actual,) = rig.run(rig.build_graph(graph), [(None, feeds)], repeat)
        findings = list(_check_whole(graph, feeds, actual, reference, rig, given))
    except CallFailed as failure:
        yield Finding("FAIL", _WHOLE, str(failure))
        return
    for finding in findings:
        is_unexplained = (finding.verdict, finding.check) == ("FAIL", _WHOLE) and kernels_are_right
        origin = _origin(graph, feeds, rig, variants[0]) if is_unexplained else ""
        yield replace(finding, detail=finding.detail + origin)
    if blank := blank_outputs(graph, reference):
        detail = f"they leave only zeros, NaN or infinities in {', '.join(map(repr, blank))}; pass other --inputs"
        is_all = len(blank) == sum(y.size > 0 for y in graph.outputs.values())
        yield Finding("WEAK" if is_all else "skip", "inputs", detail)
    if wanted:
        yield check_outputs(path, graph, feeds, actual, [Peer("the expected outputs", wanted, lambda: wanted)], given)
    rig.settings.progress("Running the peer", 0, 1)
    yield from check_against_peers(path, graph, feeds, actual, given)


def _check_whole(
    graph: Graph, feeds: Arrays, actual: Arrays, reference: Arrays, rig: Rig, given: Given | None
) -> Iterator[Finding]:
    """A given tolerance can only tighten this check, which is what holds integer arithmetic to its bits."""
    if given:
        within = (compare(name, actual[name], y, 0, [given.around(y)]) for name, y in reference.items())
        if fault := first_fault(within):
            yield Finding("FAIL", _WHOLE, fault)
            return
    plain = conclusion(_WHOLE, against_reference(graph, feeds, actual, reference, may_drift=False))
    if plain.verdict == "FAIL" and (result := check_stretches(graph, feeds, rig)):
        stretches, opened = result
        yield stretches
        same = against_reference(graph, feeds, actual, opened, may_drift=False)
        if stretches.verdict == "ok" and not first_fault(same):
            yield conclusion("model against the build that shows its jumps", same)
            return
    yield conclusion(_WHOLE, against_reference(graph, feeds, actual, reference))


def _check_kernels(primitives: Graph, feeds: Arrays, rig: Rig, machine: Machine) -> Finding:
    """Each kernel reads the reference's own values, so a fault shows where it arises and nowhere after."""
    check, values = f"kernels for {machine.name}", primitives.evaluate(feeds)
    parts = lower_each_kernel(primitives, machine, rig.settings.knobs_for)
    if not parts:
        return Finding("ok", check, "the model computes nothing")
    functions = [_numbered(function, number) for number, (_, function) in enumerate(parts)]
    jobs = [
        (function.name, {port.name: values[x] for port, x in zip(function.inputs, part.inputs, strict=True)})
        for function, (part, _) in zip(functions, parts, strict=True)
    ]
    try:
        results = rig.run(rig.build(lambda _: functions, machine), jobs)
    except CallFailed as failure:
        culprit = "" if failure.call is None else f"{_described(*parts[failure.call])} fails: "
        return Finding("FAIL", check, f"{culprit}{failure}")
    faults, comparisons = [], []
    for (part, function), (_, inputs), actual in zip(parts, jobs, results, strict=True):
        expected = {name: values[tensor] for name, tensor in part.outputs.items()}
        found = against_reference(_with_input_names(part, list(inputs)), inputs, actual, expected, in_one_kernel=True)
        comparisons += found
        if fault := first_fault(found):
            faults.append(f"{_described(part, function)}: {fault}")
    if faults:
        return Finding("FAIL", check, f"{len(faults)} of {len(parts)} are wrong, and the first is {faults[0]}")
    return Finding("ok", check, f"all {len(parts)} match the reference on its own input; {closeness(comparisons)}")


def _numbered(function: Function, number: int) -> Function:
    """Tensors inside a graph need not have distinct names, but a function's inputs must."""
    inputs = [replace(port, name=f"input{index}") for index, port in enumerate(function.inputs)]
    return replace(function, name=f"check{number}", inputs=inputs)


def _with_input_names(graph: Graph, names: Sequence[str]) -> Graph:
    return graph.with_inputs({x: replace(x, name=name) for x, name in zip(graph.inputs, names, strict=True)})


def _described(part: Graph, function: Function) -> str:
    layers = ", ".join(map(repr, dict.fromkeys(node.name for node in part.nodes)))
    families = dict.fromkeys(step.kernel.family.name for step in function.steps if isinstance(step, Call))
    return f"the {' and '.join(families) or 'set-up'} kernel of layer {layers}"


def _origin(graph: Graph, feeds: Arrays, rig: Rig, machine: Machine) -> str:
    """With every kernel right, the first stage whose result is wrong, and the layer at which it goes wrong."""
    stages: dict[str, Stage] = {
        "the graph passes": lambda part: optimize(part).reference(feeds),
        "lowering": lambda part: primitive_graph(optimize(part), machine).reference(feeds),
        "the module's memory plan or driver": lambda part: rig.run(rig.build_graph(part), [(None, feeds)])[0],
    }
    for name, stage in stages.items():
        if _is_wrong(stage, graph, feeds):
            layer = _first_wrong_layer(stage, graph, feeds)
            return f"\n      the fault lies in {name}" + (f", and first shows at layer {layer!r}" if layer else "")
    return ""


def _is_wrong(stage: Stage, graph: Graph, feeds: Arrays) -> bool:
    try:
        return reference_mismatch(graph, feeds, stage(graph), graph.reference(feeds)) is not None
    except CallFailed:
        return True


def _first_wrong_layer(stage: Stage, graph: Graph, feeds: Arrays) -> str | None:
    """By bisection over models cut short, since passes leave no tensor that could be matched with the model's own."""
    counts = range(1, len(graph.nodes) + 1)
    index = bisect_left(counts, True, key=lambda count: _is_wrong(stage, _first_nodes(graph, count), feeds))
    return graph.nodes[index].name if index < len(graph.nodes) else None


def _first_nodes(graph: Graph, count: int) -> Graph:
    """Its outputs are all that the rest of the graph would read."""
    needed = {*(x for node in graph.nodes[count:] for x in node.inputs), *graph.outputs.values()}
    nodes = graph.nodes[:count]
    return Graph(graph.inputs, {f"cut{i}": n.output for i, n in enumerate(nodes) if n.output in needed}, nodes)
