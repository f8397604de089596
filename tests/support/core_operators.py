"""Running the core operators' records: directly, as a library between guard pages, and as a one-node graph."""

from dataclasses import fields

import numpy as np
from support.compiled import run_all_fenced
from support.functions import build_functions

import opkiln
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.passes import optimize

BYTE_TYPES = ("int8", "uint8")
TYPES = ("float32", *BYTE_TYPES)
SPECIALS = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-42, -3e38], np.float32)


def random_array(rng, shape, dtype, low=-8, high=8):
    """Floats in [low, high), or any bytes."""
    if dtype == "float32":
        return np.asarray(rng.uniform(low, high, shape), np.float32)
    return np.asarray(rng.integers(0, 256, shape, np.uint8)).view(dtype)


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype) if dtype == "float32" else np.full(shape, 0xA5, np.uint8).view(dtype)


def random_quantization(rng, dtype, *tensors):
    if dtype == "float32":
        return {}
    limits, keywords = np.iinfo(dtype), {}
    for tensor in tensors:
        keywords[f"{tensor}_scale"] = float(np.float32(rng.uniform(0.1, 5)))
        keywords[f"{tensor}_zero_point"] = int(rng.integers(limits.min, limits.max + 1))
    return keywords


def keywords_of(operator):
    given = {field.name: getattr(operator, field.name) for field in fields(operator)}
    names = [name for name in given if name not in ("name", "dtype") and not name.endswith("shape")]
    return {name: given[name] for name in names if given[name] is not None}


def _named(operator, results):
    results = results if isinstance(results, list | tuple) else [results]
    return {port.name: result for port, result in zip(operator.outputs, results, strict=True)}


def _dense_keywords(operator):
    return {name: value for name, value in keywords_of(operator).items() if not name.endswith("stride")}


def call_directly(operator, feeds):
    inputs = [feeds[port.name] for port in operator.inputs]
    return _named(operator, getattr(opkiln.ops, operator.op)(*inputs, **_dense_keywords(operator)))


def add_to_graph(graph, operator, prefix=""):
    """One node, with inputs and outputs of its own."""
    inputs = [graph.input(prefix + port.name, port.shape, port.dtype) for port in operator.inputs]
    for name, value in _named(operator, getattr(graph, operator.op)(*inputs, **_dense_keywords(operator))).items():
        graph.output(prefix + name, value)


def function_of(operator, machine):
    return lower(optimize(operator.graph()), machine)


def build_operators(operators, target="host"):
    return build_functions(lambda machine: [function_of(operator, machine) for operator in operators], target)


def assert_same_bits(found, expected, context):
    assert found.keys() == expected.keys(), context
    for name in expected:
        a, b = np.asarray(found[name]), np.asarray(expected[name])
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{name} of {context}"
        bits = f"u{a.itemsize}"
        np.testing.assert_array_equal(a.view(bits), b.view(bits), f"{name} of {context}")


def assert_near_reference(operator, feeds, found):
    for name, expected in operator.reference(feeds).items():
        value = np.asarray(found[name])
        assert (value.shape, value.dtype) == (expected.shape, expected.dtype), f"{name} of {operator}"
        with np.errstate(invalid="ignore"):
            near = np.abs(value.astype(np.float64) - expected) <= operator.tolerance(feeds)
        wrong = ~(near | (value == expected) | (np.isnan(value) & np.isnan(expected)))
        assert not wrong.any(), (
            f"{name}{np.argwhere(wrong)[0]} is {value[wrong][0]}, not {expected[wrong][0]}: {operator}"
        )


def check_fenced(module, operators, rng, direct=True, **options):
    """Run pinned forms of the module's operators between guard pages, aligned and not, on poisoned outputs."""
    assert operators
    samples = [operator.sample_inputs(rng) for operator in operators]
    calls = [(operator.name, feeds) for operator, feeds in zip(operators, samples, strict=True)]
    for operator, feeds, found in zip(operators, samples, run_all_fenced(module, calls, **options), strict=True):
        assert_near_reference(operator, feeds, found)
        if direct:
            assert_same_bits(found, call_directly(operator, feeds), operator)
