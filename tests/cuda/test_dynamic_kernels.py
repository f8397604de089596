"""Dynamic quantization: the range search, and bytes whose zero point only a call knows."""

import numpy as np
from support.gpu import build_graphs, run_poisoned
from support.onnx_models import model_of, random_feeds

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest


def test_a_padded_convolution_gives_the_references_sums(device):
    body = "q, s, z = DynamicQuantizeLinear(x)  y = ConvInteger<pads=[1,0,2,1]>(q, taps, z, level)"
    taps = np.random.default_rng(0).integers(0, 256, (33, 8, 3, 2), np.uint8)
    model = model_of(f"(float[2,8,7,9] x) => (y, s) {{ {body} }}", 19, taps=taps, level=np.uint8(91))
    graph, feeds = read_onnx(model, SizeRequest(), print), random_feeds(model)
    np.testing.assert_equal(run_poisoned(build_graphs({"f": graph}), feeds, "f"), graph.reference(feeds))
