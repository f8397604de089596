"""Building several graphs into one CUDA module, and running its functions with poisoned outputs and workspace."""

from dataclasses import replace

from support.compiled import settings_for

from opkiln.building import build_program
from opkiln.codegen.compiler import graph_program
from opkiln.gpu.checking import staged


def build_graphs(graphs, target="cuda", **options):
    """A function for each graph, named by its key. One compiler run for all of them saves most of the time."""
    settings = settings_for(target, **options)

    def program(machine):
        return [replace(graph_program([graph], settings)(machine)[0], name=name) for name, graph in graphs.items()]

    return build_program(program, settings)


def run_poisoned(module, feeds, function=None, shift=0):
    """The outputs by name. Every tensor lies `shift` elements past an aligned address."""
    with staged(module, function, feeds, shift) as (_, call, results):
        call.run()
    return results()
