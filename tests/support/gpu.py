"""Building several graphs into one CUDA module, and running its functions with poisoned outputs and workspace."""

from dataclasses import replace

from support.compiled import settings_for

from opkiln.building import build_program
from opkiln.codegen.compiler import graph_program
from opkiln.runtime.arguments import bind
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.module import library_of, manifest_of


def build_graphs(graphs, target="cuda", **options):
    """A function for each graph, named by its key. One compiler run for all of them saves most of the time."""
    settings = settings_for(target, **options)

    def program(machine):
        return [replace(graph_program([graph], settings)(machine)[0], name=name) for name, graph in graphs.items()]

    return build_program(program, settings)


def run_poisoned(module, feeds, function=None, shift=0):
    """The outputs by name. Every tensor lies `shift` elements past an aligned address."""
    signature, library = manifest_of(module).function(function), library_of(module)
    arguments = bind(signature, feeds)
    with library.stream() as stream:
        call = StagedCall(library, stream, signature, arguments, shift=shift)
        call.poison()
        call.run()
    return {port.name: array for port, array in zip(signature.outputs, arguments.outputs, strict=True)}
