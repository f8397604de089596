"""Every supported operator, in each type that it takes, on extreme and special values beside ONNX Runtime.

The standard's own reference stands in where ONNX Runtime has no kernel for a type, and where a case says why.
"""

import re
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.compiled import run_compiled
from support.conformance import side_by_side
from support.onnx_edge_cases import FLOATS, GROUPS, OPERANDS, TYPES
from support.onnx_models import in_onnx_runtime, model_of

from opkiln.codegen.importers.onnx import control, randomness, read_onnx
from opkiln.codegen.importers.onnx.table import BY_DEFINITION, RUNTIME_OPERATORS, TRANSLATORS
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.program import measured_dimensions
from opkiln.errors import UnsupportedModel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # values overflow on purpose

CASES = [case for cases in GROUPS.values() for case in cases]
WITHOUT_FLOAT64 = {
    *("Elu", "Erf", "Gelu", "LeakyRelu", "Mish", "Selu", "Sigmoid", "Softplus", "Swish", "Tanh", "GRU", "LSTM", "RNN"),
    *(
        "AveragePool",
        "Conv",
        "ConvTranspose",
        "DeformConv",
        "SwiGLU",
        "Resize",
        "GroupNormalization",
        "InstanceNormalization",
        "LayerNormalization",
    ),
}
# Other engines draw other numbers, and a loop or branch computes nothing itself. ONNX Runtime's fused operators are
# written out in those that are tested here.
TESTED_APART = {*randomness.TRANSLATORS, *control.TRANSLATORS, *RUNTIME_OPERATORS}
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-6}  # attributes are float32


def operator_of(case):
    return re.findall(r" = ([\w.]+)", case.body)[-1]


def operand(name, dtype):
    return np.asarray(OPERANDS[name](dtype) if callable(OPERANDS[name]) else OPERANDS[name])


def model_and_feeds(case, dtype, scalars=False):
    """None if the standard does not allow the type."""
    stored = re.search(r"value=(\w+)", case.body)
    outputs = re.findall(r"\bz\d?\b", case.body)
    model = model_of(f"() => ({', '.join(outputs)}) {{ {re.sub(r'<value=.*>', '', case.body)} }}", case.opset)
    (node,), feeds = model.graph.node, {}
    if stored:
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(operand(stored[1], dtype)[None])))
    for name in dict.fromkeys(filter(None, node.input)):
        values = operand(name, dtype)
        if name.isupper():
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        else:
            feeds[name] = values = np.asarray(values.flat[min(5, values.size - 1)]) if scalars else values
            code = helper.np_dtype_to_tensor_dtype(values.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, values.shape))
    with suppress(onnx.shape_inference.InferenceError):
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True), feeds
    return None


def operands_of(model, feeds):
    values = feeds | {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [values.get(name) for name in model.graph.node[0].input]


def by_standard(case, model, feeds):
    results = case.formula(*operands_of(model, feeds)) if case.formula else ReferenceEvaluator(model).run(None, feeds)
    results = results if isinstance(results, tuple | list) else [results]
    return dict(zip(model.graph.node[0].output, map(np.asarray, results), strict=True))


def judgements(case, model, feeds):
    """The results that count as right."""
    if not case.standard:
        try:
            return [in_onnx_runtime(model, feeds), *([by_standard(case, model, feeds)] if case.either else [])]
        except Exception as error:
            # Without a kernel it inlines the standard's body, which may not take the type either.
            if not re.search("NOT_IMPLEMENTED|official support|No Op registered|Type Error.*_inlfunc_", str(error)):
                raise
    return [by_standard(case, model, feeds)]


def matches(case, found, wanted):
    if found.dtype.name not in FLOATS:
        return (found == wanted) | (abs(found.astype(float) - wanted) <= case.steps if case.steps else False)
    wanted = wanted.astype(found.dtype)
    if case.exact:
        return (found == wanted) & (np.signbit(found) == np.signbit(wanted)) | np.isnan(found) & np.isnan(wanted)
    tolerance = TOLERANCES[found.dtype.name]
    return np.isclose(found, wanted, tolerance, tolerance, equal_nan=True)


def fault(case, operands, outputs, judged):
    for name, found in outputs.items():
        wanted = judged[0][name]
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
        right = np.any([matches(case, found, each[name]) for each in judged], 0)
        if not np.all(right := right | (case.undefined(*operands) if case.undefined else False)):
            places = [tuple(place) for place in np.argwhere(~right)[:4].tolist()]
            return f"{name} has " + ", ".join(f"{found[at]} for {wanted[at]} at {at}" for at in places)
    return None


def takes_scalars(model, feeds):
    try:
        return bool(in_onnx_runtime(model, feeds))
    except Exception as error:
        assert "ONNXRuntimeError" in str(error)
        return False


def faults_of(cases, scalars=False):
    """Of the compiled code, and of the numpy reference, which also folds constants. All share one build."""
    parts, checks = {}, {}
    for case in cases:
        typed = ((dtype, made) for dtype in case.types if (made := model_and_feeds(case, dtype, scalars)))
        for dtype, (model, feeds) in islice(typed, 1 if scalars else None):
            label, judged = f"{len(parts)}: {case.body} in {dtype}", not scalars or takes_scalars(model, feeds)
            model.graph.node[0].name = f"case {len(parts)}"  # measured sizes are called after it
            try:
                parts[label] = read_onnx(model, SizeRequest(), pytest.fail), feeds
            except UnsupportedModel:
                assert not judged or (dtype == "float64" and operator_of(case) in WITHOUT_FLOAT64), label
                continue
            if judged:
                checks[label] = partial(fault, case, operands_of(model, feeds), judged=judgements(case, model, feeds))
    compiled = run_compiled(*side_by_side(parts))
    for label, check in checks.items():
        graph, feeds = parts[label]
        names = graph.outputs.keys() - {each.name for each in measured_dimensions(graph)}
        results = {
            "code": {name: compiled[f"{label}/{name}"] for name in names},
            "reference": {name: y for name, y in graph.reference(feeds).items() if name in names},
        }
        yield from (f"{label}, by the {kind}: {text}" for kind, y in results.items() if (text := check(y)))


def test_every_operator_has_a_case_in_every_type_that_it_takes():
    covered = {(operator_of(case), dtype) for case in CASES for dtype in case.types if model_and_feeds(case, dtype)}
    assert {operator for operator, _ in covered} == {*TRANSLATORS, *BY_DEFINITION} - TESTED_APART
    allowed = {(operator_of(c), t) for c in CASES if "." not in operator_of(c) for t in TYPES if model_and_feeds(c, t)}
    assert allowed - covered == set()


@pytest.mark.parametrize("group", GROUPS)
def test_extreme_and_special_values(group):
    assert list(faults_of(GROUPS[group])) == []


def test_rank_0():
    """What ONNX Runtime does not take must still build, or be refused by name."""
    assert list(faults_of(CASES, scalars=True)) == []
