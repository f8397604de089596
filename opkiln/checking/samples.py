"""The inputs that models and operators are checked and timed on: the user's files, or seeded random ones."""

import json
from collections.abc import Callable, Sequence
from operator import index
from pathlib import Path

import numpy as np

from opkiln.arguments import Sizes, bind, by_own_names, match_shape
from opkiln.checking.differences import Arrays
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.graph import Graph, Shape, Tensor
from opkiln.codegen.operators import Operator
from opkiln.codegen.program import Port, input_ports
from opkiln.errors import InvalidArgument
from opkiln.tensor_files import read_tensors


def case_shapes(model: Path) -> dict[str, Shape]:
    """The `shapes` of a case.json that lies beside the model."""
    path = model.with_name("case.json")
    try:
        shapes = json.loads(path.read_text(encoding="utf-8-sig")).get("shapes", {}) if path.exists() else {}
        return {name: tuple(map(index, shape)) for name, shape in shapes.items()}
    except (ValueError, TypeError, AttributeError) as error:
        example = '{"shapes": {"image": [1, 3, 224, 224]}}'
        raise InvalidArgument(f"cannot read the shapes in {path} ({error}); write them as {example}") from None


def read_inputs(files: Sequence[str], ports: Sequence[Port], role: str = "input") -> dict[str, np.ndarray]:
    """Dense and in the ports' order, and checked as a module would, but before one is built."""
    dense = tuple(Port(port.name, port.dtype, port.shape, None, port.scale, port.zero_point) for port in ports)
    tensors = by_own_names(role, read_tensors(files, ports, role), ports, all_needed=True)
    arrays = bind(Signature("", "", 0, 0, (), dense, ()), tensors).inputs
    return {port.name: array for port, array in zip(ports, arrays, strict=True)}


def model_inputs(graph: Graph, files: Sequence[str], seed: int = 0) -> Arrays:
    if files:
        return read_inputs(files, input_ports(graph))
    rng = np.random.default_rng(seed)
    return {tensor.name: _random_values(rng, tensor) for tensor in graph.inputs}


def _random_values(rng: np.random.Generator, tensor: Tensor) -> np.ndarray:
    if tensor.dtype.startswith("float"):
        return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)
    # Wider integers are token numbers, masks or indices, for all of which 0 and 1 are valid.
    count = 256 if tensor.dtype in ("int8", "uint8") else 2
    return np.asarray(rng.integers(0, count, tensor.shape)).astype(tensor.dtype)


def operator_sample(operator: Operator, files: Sequence[str], rng: np.random.Generator) -> tuple[Operator, Arrays]:
    """The operator with its run-time dimensions pinned, and inputs for it."""
    if not files:
        pinned = operator.pinned(operator.sample_dims(rng))
        return pinned, pinned.sample_inputs(rng)
    feeds, sizes = read_inputs(files, operator.inputs), Sizes()
    for port in operator.inputs:
        match_shape(f"input {port.name!r}", port, feeds[port.name].shape, sizes)
    return operator.pinned(sizes), feeds


def chosen_signature(model: Graph, function: str | None, notice: Callable[[str], None]) -> Graph:
    graphs = {graph.naming.function: graph for graph in model.functions}
    names = ", ".join(graphs)
    if function in graphs:
        return graphs[function]
    if function is not None:
        if not names:
            raise InvalidArgument(
                "--function is for operator lists and signatures, and the model has none; leave it out"
            )
        raise InvalidArgument(f"the model has no function {function!r}; name one of: {names}")
    if model.siblings:
        if not model.naming.is_main:
            raise InvalidArgument(f"the model has several functions; name one with --function: {names}")
        notice(f"this is for {model.naming.function!r} alone; --function chooses among: {names}")
    return graphs[model.naming.function]


def chosen_operators(operators: Sequence[Operator], function: str | None, has_files: bool) -> Sequence[Operator]:
    names = ", ".join(operator.name for operator in operators)
    if function is None:
        if has_files and len(operators) > 1:
            raise InvalidArgument(f"tensor files are for one function; name it with --function, one of: {names}")
        return operators
    if chosen := [operator for operator in operators if operator.name == function]:
        return chosen
    raise InvalidArgument(f"the list has no function {function!r}; name one of: {names}")
