"""An index outside its axis and an integer divisor of 0 are errors that the device reports."""

import pytest
from support.gpu import build_graphs, run_poisoned
from support.random_graphs import assert_same_outputs
from support.refusals import onnx_case, with_value

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import bind
from opkiln.runtime.cuda import StagedCall
from opkiln.runtime.module import library_of, manifest_of


def test_faults_give_a_status_and_no_output(device):
    model, feeds, faults = onnx_case()
    graph = read_model(model, SizeRequest(), print)
    module = build_graphs({"checked": graph})
    signature, library = manifest_of(module).function("checked"), library_of(module)
    for *fault, status in faults:
        with library.stream() as stream:
            call = StagedCall(library, stream, signature, bind(signature, with_value(feeds, *fault)))
            call.poison()
            with pytest.raises(InvalidArgument, match=status.c_name):
                call.run()
            for number, y in enumerate(graph.outputs.values(), len(feeds)):
                assert (stream.download(stream.buffer(number, y.nbytes), y.nbytes) == 0xFF).all(), (fault, y)
    assert_same_outputs(run_poisoned(module, feeds, "checked"), graph.reference(feeds))
