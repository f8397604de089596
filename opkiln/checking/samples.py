"""The inputs that models are checked and timed on: the user's files, or seeded random ones."""

import json
from collections.abc import Sequence
from itertools import islice, product
from operator import index
from pathlib import Path

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.checking.drift import blank_outputs
from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.checks import Check
from opkiln.codegen.ops.control import Control
from opkiln.codegen.program import Port, input_ports
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import bind, by_own_names
from opkiln.runtime.tensor_files import read_tensors
from opkiln.schedules.sizes import Shape

Span = tuple[int, int]  # from, and up to but without

_FLOAT_SPANS = ((-1, 1), (-8, 8), (0, 256))  # the later ones are for models that give only zeros on the first
_SAFER_SPANS = ((1, 8), (0, 2), (1, 2), (0, 1), (8, 64))  # for the inputs that an index or a divisor comes from
_MOST_REDRAWS = 125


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


def variables_of(graph: Graph) -> Arrays:
    """The states that the model's file hides, at their first values. No other engine can be given them."""
    return {state.input: state.initial for state in graph.calling.states if state.initial is not None}


def without_variables(graph: Graph, feeds: Arrays) -> Arrays:
    return {name: array for name, array in feeds.items() if name not in variables_of(graph)}


def model_inputs(graph: Graph, files: Sequence[str], seed: int = 0) -> Arrays:
    if files:
        variables = variables_of(graph)
        return {**read_inputs(files, [port for port in input_ports(graph) if port.name not in variables]), **variables}
    return _random_inputs(graph, np.random.default_rng(seed), _FLOAT_SPANS[0])


def telling_inputs(graph: Graph, seed: int) -> Arrays:
    """Random inputs, drawn again from wider spans while they leave an output blank."""
    rng, draws = np.random.default_rng(seed), []
    for span in _FLOAT_SPANS:
        feeds = _random_inputs(graph, rng, span)
        if not (blank := blank_outputs(graph, graph.reference(feeds))):
            return feeds
        draws.append((len(blank), feeds))
    return min(draws, key=lambda draw: draw[0])[1]


def _random_inputs(graph: Graph, rng: np.random.Generator, float_span: Span) -> Arrays:
    """Every index that follows from them is in range, and no integer divisor is 0."""

    def usual_span(x: Tensor) -> Span:
        # Wider integers are mostly token numbers, masks or indices, which 0 and 1 suit.
        return float_span if x.dtype.is_float else (0, 256 if x.dtype.is_byte else 2)

    feeds = {x.name: _random_values(rng, x, usual_span(x)) for x in graph.inputs}
    feeds |= (variables := variables_of(graph))
    checks = [node for node in graph.nodes if _is_check(node)]
    while node := _first_refusing(graph, checks, feeds):  # each turn satisfies one more
        read = {x for each in _leading_to(graph, [node]).nodes for x in each.inputs}
        sources, so_far = (
            [x for x in graph.inputs if x in read and x.name not in variables],
            checks[: checks.index(node) + 1],
        )
        for spans in islice(product(_SAFER_SPANS, repeat=len(sources)), _MOST_REDRAWS):
            feeds |= {x.name: _random_values(rng, x, span) for x, span in zip(sources, spans, strict=True)}
            if _first_refusing(graph, so_far, feeds) is None:
                break
        else:
            raise InvalidArgument(f"random inputs give layer {node.name!r} an invalid index or divisor; pass --inputs")
    return feeds


def _is_check(node: Node) -> bool:
    if isinstance(node.op, Control):
        return any(_is_check(each) for body in node.op.bodies for each in body.nodes)
    return isinstance(node.op, Check)


def _random_values(rng: np.random.Generator, tensor: Tensor, span: Span) -> np.ndarray:
    draw = rng.uniform if tensor.dtype.is_float else rng.integers
    return np.asarray(draw(*span, tensor.shape)).astype(tensor.dtype)


def _leading_to(graph: Graph, checks: Sequence[Node]) -> Graph:
    return Graph(graph.inputs, {str(i): node.output for i, node in enumerate(checks)}, graph.nodes).pruned()


def _first_refusing(graph: Graph, checks: Sequence[Node], feeds: Arrays) -> Node | None:
    part, done = _leading_to(graph, checks), set()

    def note(node: Node, values: np.ndarray) -> np.ndarray:
        done.add(node)
        return values

    try:
        part.evaluate(feeds, note)
    except InvalidArgument:
        if not _is_check(node := next(node for node in part.nodes if node not in done)):
            raise
        return node
    return None
