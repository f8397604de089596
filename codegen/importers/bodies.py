"""The bodies of loops and branches. They are translated with the model's builder, and read what lies around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.importers.common import AfterBlocker, GraphBuilder
from opkiln.codegen.ops.control import Within
from opkiln.codegen.ops.movement import Broadcast, Pad
from opkiln.codegen.ops.quantized import Dequantize
from opkiln.codegen.ops.run_time_sizes import Sizes, SizeValue, inner_size
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, dimensions_in

Translation = Callable[[], Sequence[Tensor]]


@dataclass(eq=False)
class Body(Graph):
    """While it is open, its outputs are only the set-ups that it must keep."""

    results: list[Tensor] = field(default_factory=list)

    @property
    def own_dims(self) -> set[str]:
        return {node.op.defines.name for node in self.nodes if node.op.defines}

    def reading(self, others: Mapping[Tensor, Tensor]) -> "Body":
        """With these tensors in place of some that it reads."""
        results = [others.get(y, y) for y in self.results]
        return Body([], self.outputs, self.with_inputs(others).nodes, results=results)


def translated(graph: GraphBuilder, translate: Translation) -> Body:
    """Raises `AfterBlocker` if a node in it is blocked."""
    body, blockers = Body(), len(graph.blockers)
    with graph.inside(body), graph.dimensions.conditionally() as limits:
        body.results = list(translate())
    for limit in limits:
        check_on_entry(body, limit, graph.layer)
    if len(graph.blockers) > blockers:
        raise AfterBlocker
    return body


def check_on_entry(body: Body, limit: Limit, layer: str) -> None:
    """What a body needs of the sizes must hold only in the calls that run it."""
    check, names = Graph(layer=layer), {each.name for each in dimensions_in(limit.size)}
    body.outputs[f"limit {len(body.outputs)}"] = check.add(Within(limit), constant(0, "uint8"))
    after = [i + 1 for i, node in enumerate(body.nodes) if node.op.defines and node.op.defines.name in names]
    body.nodes.insert(max(after, default=0), *check.nodes)


def closed(
    graph: GraphBuilder, bodies: Sequence[Body], own: Sequence[Tensor] = ()
) -> tuple[tuple[Graph, ...], list[Tensor]]:
    """Graphs whose inputs are `own`, and then the tensors that any of them reads from outside, which come second."""
    # A body repeats these, so that it sees the integers behind a dequantized tensor and can fuse sizes.
    around = (node for nodes in (*graph.enclosing, graph.nodes) for node in nodes)
    cheap = {node.output: node for node in around if isinstance(node.op, Dequantize | Sizes | SizeValue)}
    graphs = [_with_cheap_nodes(body, cheap) for body in bodies]
    outside = [x for x in dict.fromkeys(x for each in graphs for x in _read_by(each)) if x not in own]
    outside = outside if own or outside else [constant(0, "uint8")]  # every node has an input
    # The reference finds inputs by their names.
    inputs = {
        x: replace(x, name=f"{x.name} ({number})", data=None, sizes=None) for number, x in enumerate([*own, *outside])
    }
    return tuple(replace(each, inputs=list(inputs)).with_inputs(inputs) for each in graphs), outside


def _with_cheap_nodes(body: Body, cheap: dict[Tensor, Node]) -> Graph:
    outputs = {f"result {number}": y for number, y in enumerate(body.results)} | body.outputs
    graph = Graph([], outputs, body.nodes).pruned()
    return replace(graph, nodes=[*(cheap[x] for x in _read_by(graph) if x in cheap), *graph.nodes])


def _read_by(graph: Graph) -> list[Tensor]:
    """What it does not make itself, less constants."""
    made, read = graph.producers(), [*(x for node in graph.nodes for x in node.inputs), *graph.outputs.values()]
    return [x for x in dict.fromkeys(read) if x.data is None and x not in made]


def new_size(graph: GraphBuilder, value: Tensor, name: str, most: int) -> Size:
    """A dimension for an int64, named after the layer."""
    return inner_size(graph, value, graph.new_name(f"{graph.layer}_{name}"), most)


def restated(graph: GraphBuilder, x: Tensor, shape: Shape) -> Tensor:
    """With another expression for the same shape. An empty tensor has no place to be viewed in."""
    if x.size or x.shape == shape:
        return graph.restated(x, shape)
    return graph.add(Broadcast(shape), constant(0, x.dtype, quant=x.quant))


def padded(graph: GraphBuilder, x: Tensor, shape: Shape) -> Tensor:
    """In the corner of a shape that is never smaller."""
    if x.shape == shape or not x.size:
        return restated(graph, x, shape)
    return graph.add(Pad(tuple((0, room - extent) for room, extent in zip(shape, x.shape, strict=True))), x)
