"""Groups primitives into kernels: at most one that combines or picks elements, and the elementwise ones after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm import tirx

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.base import Elementwise, Steps
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names, dtype_of
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import is_open

_MOST_FUSED = 32  # bounds a kernel's arguments and its time to compile


@dataclass(frozen=True)
class Fused(Keyed, key="Fused(steps, booleans)"):
    """The formula of a kernel's elementwise operators."""

    steps: Steps = ()
    booleans: tuple[int, ...] = ()  # operands that are stored as bytes

    def __call__(self, values: Sequence[Expr]) -> Expr:
        # Each value gets a name, since TVM's passes would walk a shared expression again at each of its uses.
        # Names also hide one operator from the next, which TVM would simplify together as on real numbers.
        names, known = Names(), list[Expr]()

        def bind(value: Expr) -> Expr:
            is_comparison = DType.of(value).kind == "bool"  # TVM fails on a name for a vector of those
            return value if is_comparison else names.add(value)

        latest = [tirx.NE(x, tirx.const(0, dtype_of(x))) if i in self.booleans else x for i, x in enumerate(values)]
        for op, arguments in self.steps:
            known += map(bind, latest)
            # A repeated operand gets another name, or x - x would be 0 for NaN too.
            operands = [bind(known[i]) if i in arguments[:place] else known[i] for place, i in enumerate(arguments)]
            latest = [op.expression(*operands)]
        return names.around(latest[-1].astype(DType.of(latest[-1]).stored))


@dataclass(eq=False)
class Group:
    nodes: list[Node] = field(default_factory=list)

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def anchor(self) -> Node | None:
        return next((node for node in self.nodes if not isinstance(node.op, Elementwise)), None)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes))

    @property
    def sides(self) -> list[Tensor]:
        """What the elementwise operators read from outside the group."""
        inside = {node.output for node in self.nodes}
        read = (t for node in self.nodes if isinstance(node.op, Elementwise) for t in node.inputs)
        return list(dict.fromkeys(t for t in read if t not in inside))

    @property
    def formula(self) -> Fused:
        operands = [*([self.anchor.output] if self.anchor else []), *self.sides]
        numbers, steps = {tensor: i for i, tensor in enumerate(operands)}, []
        for node in self.nodes:
            if isinstance(node.op, Elementwise):
                steps.append((node.op, tuple(numbers[t] for t in node.inputs)))
                numbers[node.output] = len(numbers)
        return Fused(tuple(steps), tuple(i for i, tensor in enumerate(operands) if tensor.dtype.kind == "bool"))


def _roots(graph: Graph, readers: dict[Tensor, list[Node]]) -> dict[Tensor, Node]:
    """For each tensor, the latest anchor whose epilogue could end in it."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    outputs, roots = set(graph.outputs.values()), dict[Tensor, Node]()
    for node in (node for node in graph.nodes if node.op.is_kernel):
        if not isinstance(node.op, Elementwise):
            roots[node.output] = node
            continue
        private = (t for t in node.inputs if len(readers[t]) == 1 and t not in outputs)
        if found := [roots[t] for t in private if t in roots and t.shape == node.output.shape]:
            roots[node.output] = max(found, key=order.__getitem__)
    return roots


def up_to_setups(graph: Graph) -> set[Tensor]:
    """The results of set-ups, and all that those read, directly or not."""
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.op.may_refuse or node.output in needed:
            needed.update((*node.inputs, node.output))
    return needed


def fuse(graph: Graph) -> list[Group]:
    """Groups in an order in which they can run, with set-ups early. A node that is no kernel stands alone."""
    readers, outputs = graph.consumers(), set(graph.outputs.values())
    roots = _roots(graph, readers)
    groups: list[Group] = []
    group_of: dict[Node, Group] = {}
    root_of: dict[Group, Node] = {}

    def joinable(node: Node) -> Group | None:
        y = node.output
        if not node.op.is_kernel or y in outputs or not all(isinstance(r.op, Elementwise) for r in readers[y]):
            return None
        group, *others = {group_of[reader] for reader in readers[y]}
        shape = group.nodes[0].output.shape
        # Computing a broadcast operand again is cheaper than a workspace that fits its bounds.
        is_repeated = is_open(*shape) and y not in roots
        if others or (shape != y.shape and not is_repeated) or len(group.nodes) >= _MOST_FUSED:
            return None
        return group if y not in roots or root_of.get(group, roots[y]) is roots[y] else None

    for node in reversed(graph.nodes):
        if (group := joinable(node)) is None:
            groups.append(group := Group())
        group.nodes.append(node)
        group_of[node] = group
        if node.output in roots:
            root_of[group] = roots[node.output]
    early = up_to_setups(graph)
    return sorted((Group(group.nodes[::-1]) for group in reversed(groups)), key=lambda group: group.output not in early)
