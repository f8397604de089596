"""Looking at what a graph is lowered to, and running it on this processor with other facts."""

from dataclasses import replace

from support.compiled import compile_graph, run_fenced
from support.random_graphs import assert_same_outputs

from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.passes import optimize
from opkiln.targets.machines import X86_AVX2
from opkiln.targets.table import resolve_target


def lowered(graph, machine=X86_AVX2, knobs_for=None):
    return lower(optimize(graph), machine, knobs_for)


def families_of(function):
    return [call.kernel.family.name for call in function.calls]


def host_with(**facts):
    host = resolve_target("host")
    return replace(host, variants=(replace(host.variants[0], **facts),))


def assert_right_on_any_threads(graph, feeds, target, knobs_for=None):
    module = compile_graph(graph, target, knobs_for=knobs_for)
    alone = run_fenced(module, feeds)
    assert_same_outputs(alone, graph.reference(feeds), graph)
    for threads in (2, 3, 7):
        shared = run_fenced(module, feeds, threads=threads)
        assert all(shared[name].tobytes() == alone[name].tobytes() for name in alone), f"{threads} threads"
