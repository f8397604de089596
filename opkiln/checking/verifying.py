"""Verifying functions: each kernel alone, then the whole module against the graph as imported, then against peers."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.checking.differences import Arrays, Finding
from opkiln.checking.dimensions import at_sizes
from opkiln.checking.drift import against_reference, blank_outputs, reference_mismatch
from opkiln.checking.functions import Sample, SourceFunction
from opkiln.checking.peers import Peer
from opkiln.checking.precision import cost_of
from opkiln.checking.samples import read_inputs
from opkiln.checking.straight_parts import Visit, straight, visits
from opkiln.checking.stretches import check_stretches
from opkiln.checking.testbed import Request, Testbed
from opkiln.checking.tolerances import UserTolerance, closeness, compare, conclusion, first_fault
from opkiln.codegen.graph import Graph
from opkiln.codegen.lowering.lower import lower, lower_each_kernel
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.lowering.shared_packings import SharedPackings
from opkiln.codegen.ops.control import Control, Result, nested_nodes
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Call, Function, output_ports
from opkiln.runtime.module import Module
from opkiln.targets.machines import Machine
from opkiln.targets.runners import CallFailed

Stage = Callable[[Graph], Arrays]  # what some part of the compiler makes of a graph, run on the feeds

_VERDICTS = ("ok", "skip", "WEAK", "FAIL")  # from the best to the worst


@dataclass(frozen=True)
class Verification:
    testbed: Testbed
    inputs: Sequence[str]  # tensor files, which may be none
    expected: Sequence[str]
    seed: int
    repeat: int  # each sample is run so often, and the last result is judged
    given: UserTolerance | None

    def findings(self, functions: Sequence[SourceFunction]) -> Iterator[Finding]:
        groups = [[f.sample(self.inputs)] if self.inputs else f.thorough_samples(self.seed) for f in functions]
        wanted = read_inputs(self.expected, output_ports(groups[0][0].graph), "output") if self.expected else None
        variants, optimized = self.testbed.runnable_variants(), [optimize(function.graph) for function in functions]
        kernels_are_right, machines = True, self.testbed.toolchain.target.variants
        packings = SharedPackings() if len(machines) > 1 else None
        for machine in machines:
            if machine not in variants:
                for graph in optimized:  # poorer variants read its weights all the same
                    lower(graph, machine, self.testbed.settings.knobs_for, packings=packings)
                yield Finding("skip", f"kernels for {machine.name}", "the processor lacks their instructions")
                continue
            yield (finding := _check_kernels(optimized, groups, self.testbed, machine, packings))
            kernels_are_right &= finding.verdict == "ok"
        module = self.testbed.build_graphs([function.graph for function in functions])
        for samples in groups:
            yield from self._check_function(module, samples, wanted, kernels_are_right)

    def _check_function(
        self, module: Module, samples: Sequence[Sample], wanted: Arrays | None, kernels_are_right: bool
    ) -> Iterator[Finding]:
        function = samples[0].function
        whole = f"{function.name or 'model'} against the reference"

        def explained(sample: Sample, finding: Finding) -> Finding:
            is_unexplained = (finding.verdict, finding.check) == ("FAIL", whole) and kernels_are_right
            return (
                replace(finding, detail=finding.detail + _origin(sample, self.testbed)) if is_unexplained else finding
            )

        try:
            results = self.testbed.run(module, [sample.request for sample in samples], self.repeat)
            runs = list(zip(samples, results, strict=True))
            yield from _worst((s, explained(s, f)) for s, actual in runs for f in self._check_whole(whole, s, actual))
        except CallFailed as failure:
            yield Finding("FAIL", whole, samples[failure.call or 0].place + str(failure))
            return
        if function.precision != "f32":
            yield from _worst((s, cost_of(function.precision, actual, s.reference)) for s, actual in runs)
        yield from _check_telling(samples)
        yield from _check_bodies_ran(samples)
        if wanted:
            expected = Peer("the expected outputs", wanted, lambda: wanted)
            yield function.check_expected(*runs[0], expected, self.given)
        self.testbed.settings.progress("Running the peer", 0, 1)
        yield from _worst((s, finding) for s, actual in runs for finding in function.check_peers(s, actual, self.given))

    def _check_whole(self, check: str, sample: Sample, actual: Arrays) -> Iterator[Finding]:
        """A given tolerance can only tighten this check, which is what holds integer arithmetic to its bits."""
        if self.given:
            within = (compare(name, actual[name], y, 0, [self.given.around(y)]) for name, y in sample.reference.items())
            if fault := first_fault(within):
                yield Finding("FAIL", check, fault)
                return
        compared = sample.function.compare
        plain = compared(sample, actual, None, may_drift=False)
        if first_fault(plain) and (result := check_stretches(sample.graph, sample.feeds, self.testbed)):
            stretches, opened = result
            yield stretches
            same = compared(sample, actual, opened, may_drift=False)
            if stretches.verdict == "ok" and not first_fault(same):
                yield conclusion("model against the build that shows its jumps", same)
                return
        yield conclusion(check, compared(sample, actual, None, may_drift=True))


def _worst(findings: Iterable[tuple[Sample, Finding]]) -> Iterator[Finding]:
    """One for each check, from the sample that did worst in it."""
    by_check = defaultdict(list)
    for sample, finding in findings:
        is_of_sizes = finding.verdict in ("WEAK", "FAIL") or finding.difference
        detail = sample.place + finding.detail if is_of_sizes else finding.detail
        by_check[finding.check].append(replace(finding, detail=detail))
    for alike in by_check.values():
        yield max(alike, key=lambda finding: (_VERDICTS.index(finding.verdict), finding.difference))


def _check_telling(samples: Sequence[Sample]) -> Iterator[Finding]:
    first = samples[0]
    blanks = [blank_outputs(sample.graph, sample.reference) for sample in samples]
    filled = [name for name, y in first.function.graph.outputs.items() if y.size]  # unless a sample's sizes are 0
    pairs = list(zip(samples, blanks, strict=True))
    if blank := [name for name in filled if all(name in b or not s.reference[name].size for s, b in pairs)]:
        check = f"inputs of {first.function.name}" if first.function.name else "inputs"
        detail = f"they leave only zeros, NaN or infinities in {', '.join(map(repr, blank))}; pass other --inputs"
        yield Finding("WEAK" if blank == filled else "skip", check, detail)


def _check_bodies_ran(samples: Sequence[Sample]) -> Iterator[Finding]:
    graph = samples[0].function.graph
    if bodies := {b: node.name for node in nested_nodes(graph) if isinstance(node.op, Control) for b in node.op.bodies}:
        ran = {visit.graph for sample in samples for visit in visits(graph, sample.feeds, sample.dims)}
        if idle := dict.fromkeys(repr(name) for body, name in bodies.items() if body not in ran):
            yield Finding("skip", "bodies", f"the inputs leave a body of {', '.join(idle)} unused; pass other --inputs")


def _check_kernels(
    graphs: Sequence[Graph],
    groups: Sequence[Sequence[Sample]],
    testbed: Testbed,
    machine: Machine,
    packings: SharedPackings | None,
) -> Finding:
    """Each kernel reads the reference's own values, so a fault shows where it arises and nowhere after."""
    check, functions, requests, cases = f"kernels for {machine.name}", list[Function](), [], []
    for graph, samples in zip(graphs, groups, strict=True):
        primitives, seen = primitive_graph(graph, machine), defaultdict[Graph, list[tuple[Sample, Visit]]](list)
        for sample in samples:
            for visit in visits(primitives, sample.feeds, sample.dims):
                seen[visit.graph].append((sample, visit))
        for scope, runs in seen.items():
            for part, function in lower_each_kernel(straight(scope), machine, testbed.settings.knobs_for, packings):
                # Tensors inside a graph need not have distinct names, but a function's inputs must.
                renamed = {x: replace(x, name=f"input{index}") for index, x in enumerate(part.inputs)}
                ports = [replace(port, name=x.name) for port, x in zip(function.inputs, renamed.values(), strict=True)]
                dims = [name for name in runs[0][1].sizes if name not in function.inner_dims]
                functions.append(replace(function, name=f"check{len(functions)}", inputs=ports, dims=dims))
                for sample, visit in runs:
                    feeds = {renamed[x].name: visit.values[x] for x in part.inputs}
                    expected = {name: visit.values[y] for name, y in part.outputs.items()}
                    requests.append(Request(functions[-1].name, feeds, {name: visit.sizes[name] for name in dims}))
                    fixed = at_sizes(part.with_inputs(renamed), visit.sizes)
                    cases.append((sample.place + _described(part, function), fixed, expected))
    if not functions:
        return Finding("ok", check, "the source computes nothing")
    try:
        results = testbed.run(testbed.build(lambda _: functions, machine), requests)
    except CallFailed as failure:
        culprit = "" if failure.call is None else f"{cases[failure.call][0]} fails: "
        return Finding("FAIL", check, f"{culprit}{failure}")
    faults, comparisons = dict[str | None, str](), []
    for (kernel, part, expected), request, actual in zip(cases, requests, results, strict=True):
        comparisons += (found := against_reference(part, request.inputs, actual, expected, in_one_kernel=True))
        if fault := first_fault(found):
            faults.setdefault(request.function, f"{kernel}: {fault}")
    if faults:
        first = next(iter(faults.values()))
        return Finding("FAIL", check, f"{len(faults)} of {len(functions)} are wrong, and the first is {first}")
    return Finding("ok", check, f"all {len(functions)} match the reference on its own input; {closeness(comparisons)}")


def _described(part: Graph, function: Function) -> str:
    layers = ", ".join(map(repr, dict.fromkeys(node.name for node in part.nodes)))
    families = dict.fromkeys(step.kernel.family.name for step in function.steps if isinstance(step, Call))
    return f"the {' and '.join(families) or 'set-up'} kernel of layer {layers}"


def _origin(sample: Sample, testbed: Testbed) -> str:
    """With every kernel right, the first stage whose result is wrong, and the layer at which it goes wrong."""
    graph, feeds, machine = sample.graph, sample.feeds, testbed.runnable_variants()[0]
    stages: dict[str, Stage] = {
        "the graph passes": lambda part: optimize(part).reference(feeds),
        "lowering": lambda part: primitive_graph(optimize(part), machine).reference(feeds),
        "the module's memory plan or driver": lambda part: testbed.run_graph(part, feeds),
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
    while count < len(graph.nodes) and isinstance(graph.nodes[count].op, Result):  # they cannot leave their loop
        count += 1
    needed = {*(x for node in graph.nodes[count:] for x in node.inputs), *graph.outputs.values()}
    nodes = graph.nodes[:count]
    return Graph(graph.inputs, {f"cut{i}": n.output for i, n in enumerate(nodes) if n.output in needed}, nodes)
