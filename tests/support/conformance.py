"""ONNX's own node test cases, as imported graphs with their expected outputs."""

import warnings
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support.onnx_models import in_onnx_runtime

from opkiln.codegen.graph import Graph
from opkiln.codegen.importers.onnx import randomness, read_onnx
from opkiln.codegen.importers.onnx.table import TRANSLATORS
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.program import measured_dimensions
from opkiln.errors import UnsupportedModel

# The positions of inputs that shape the computation. Models hold them as constants, and the cases feed them.
PARAMETERS = {
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop"], (0,)),
    **dict.fromkeys(["CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot", "Reshape"], (1,)),
    **dict.fromkeys(["Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"], (1,)),
    **{name: (1,) for name in TRANSLATORS if name.startswith("Reduce")},
    **dict.fromkeys(["DequantizeLinear", "Dropout", "QuantizeLinear"], (1, 2)),
    **dict.fromkeys(["Pad", "Resize", "Slice"], (1, 2, 3, 4)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], (1, 2, 4, 5, 6, 7)),
    **dict.fromkeys(["Col2Im", "DFT"], (1, 2)),
    "AffineGrid": (1,),
    "Loop": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "STFT": (1, 3),
    "Unpack": (1,),
}


def _exact_inverse(_model, feeds):
    y = np.fft.ifft(feeds["x"].astype(np.float64) @ [1, 1j], axis=1)
    return {"y": np.stack([y.real, y.imag], -1).astype(np.float32)}


def _as_onnx_runtime(model, feeds):
    model.ir_version = 10
    return in_onnx_runtime(model, feeds)


# Cases whose stored results we do not give, with the reason and with what judges them instead.
DISPUTED = {
    **dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        ("It stores 1.9e-7 for an exact 0, and allows 1e-7. opkiln agrees with numpy in float64.", _exact_inverse),
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts taps beyond the padding. opkiln agrees with ONNX Runtime, which does not.",
        _as_onnx_runtime,
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    graph: Graph | None
    refusal: UnsupportedModel | None
    feeds: dict
    expected: dict
    rtol: float
    atol: float

    def fault(self, outputs):
        """What is wrong with these outputs, or None."""
        for name, want in self.expected.items():
            got = outputs[name]
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                return f"{self.name}: {name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            rtol = self.rtol
            if want.dtype.name == "bfloat16":  # as ONNX's own runner compares it
                got, want, rtol = got.astype(np.float32), want.astype(np.float32), max(rtol, 2**-6)
            is_float = want.dtype.kind == "f"
            if (wrong := ~np.isclose(got, want, rtol, self.atol, equal_nan=True) if is_float else got != want).any():
                return f"{self.name}: {name} is {got[wrong][:8]}..., not {want[wrong][:8]}..."
        return None


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _imported(case, frozen, request):
    model = deepcopy(case.model)
    (node,), ((inputs, outputs), *_) = model.graph.node, case.data_sets
    feeds = {value.name: _array(data) for value, data in zip(model.graph.input, inputs, strict=True)}
    expected = {value.name: _array(data) for value, data in zip(model.graph.output, outputs, strict=True)}
    if case.name in DISPUTED:
        expected = DISPUTED[case.name][1](model, feeds)
    node.name = case.name  # measured sizes are called after it, and cases are compiled together
    for position, name in enumerate(node.input):
        if name and position in frozen.get(node.op_type, ()):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    try:
        graph, refusal = read_onnx(model, request, print), None
    except UnsupportedModel as error:
        graph, refusal = None, error
    operator = f"{node.domain}.{node.op_type}".removeprefix(".")
    return Case(case.name, operator, model, graph, refusal, feeds, expected, case.rtol, case.atol)


@cache
def _node_cases():
    """Less those that repeat another with its operator's definition written out."""
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return [case for case in collect_testcases(None) if "_expanded" not in case.name]


def is_random(case):
    """Such a case fixes numpy's own numbers."""
    return case.model.graph.node[0].op_type in randomness.TRANSLATORS


def random_case_count():
    return sum(map(is_random, _node_cases()))


@cache
def conformance_cases():
    return [_imported(case, PARAMETERS, SizeRequest()) for case in _node_cases() if not is_random(case)]


def cases_with_computed_sizes():
    """Only their axes are frozen."""
    frozen = dict.fromkeys(["ConstantOfShape", "Expand", "OneHot", "Range", "Reshape", "Split", "Tile", "TopK"], ())
    frozen |= {"Pad": (3,), "Slice": (3,)}
    chosen = (case for case in _node_cases() if case.model.graph.node[0].op_type in frozen)
    return [_imported(case, frozen, SizeRequest(data_limit=16)) for case in chosen]


def side_by_side(parts):
    """One graph and its feeds from a (graph, feeds) pair for each label. Tensors are named 'LABEL/NAME'."""
    merged, all_feeds = Graph(), {}
    for label, (graph, feeds) in parts.items():
        part = graph.with_inputs({x: replace(x, name=f"{label}/{x.name}") for x in graph.inputs})
        merged.inputs += part.inputs
        merged.nodes += part.nodes
        sizes = {each.name for each in measured_dimensions(part)}
        merged.outputs |= {name if name in sizes else f"{label}/{name}": y for name, y in part.outputs.items()}
        all_feeds |= {f"{label}/{name}": np.asarray(value) for name, value in feeds.items()}
    return merged, all_feeds
