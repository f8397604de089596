"""Loops and branches, which the driver runs around ordinary kernels.

A node has one output, so theirs stands for the bytes of all results, and a `Result` picks each. It is never stored.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from textwrap import indent

import numpy as np

from opkiln.codegen.graph import Adjustment, Graph, Node, Quant, Tensor
from opkiln.codegen.ops.base import Op, Order, ScalarSetup, Strided, Type, View, permuted, require, same_elements
from opkiln.codegen.status import Status
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, maximum, most, pinned

# Runs the body of this index on these inputs, with a value for the loop's counter.
BodyRunner = Callable[[int, Sequence[np.ndarray], Mapping[str, int]], list[np.ndarray]]


def _nbytes(types: Sequence[Type]) -> Size:
    return sum(Tensor("result", shape, DType(dtype)).nbytes for shape, dtype, _ in types)


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor], what: str) -> None:
    require(len(first) == len(second), f"{what} differ in number")
    for a, b in zip(first, second, strict=True):
        require((a.shape, a.dtype) == (b.shape, b.dtype), f"{what} differ: {a} and {b}")


def results_of(body: Graph) -> list[Tensor]:
    """Its outputs, less those that only keep its set-ups, which come last."""
    setups = {node.output for node in body.nodes if isinstance(node.op, ScalarSetup)}
    return [y for y in body.outputs.values() if y not in setups]


def nested_graphs(graph: Graph) -> Iterator[Graph]:
    """It, and the bodies in it at any depth."""
    yield graph
    for body in (body for node in graph.nodes if isinstance(node.op, Control) for body in node.op.bodies):
        yield from nested_graphs(body)


def nested_nodes(graph: Graph) -> list[Node]:
    return [node for each in nested_graphs(graph) for node in each.nodes]


class Control(Op):
    """Its bodies read nothing but their own inputs and constants."""

    bodies: tuple[Graph, ...]

    is_kernel = False

    @property
    def may_refuse(self) -> bool:
        return any(node.op.may_refuse for body in self.bodies for node in body.nodes)

    @property
    @abstractmethod
    def results(self) -> list[Type]: ...

    @abstractmethod
    def run(self, values: Sequence[np.ndarray], run_body: BodyRunner) -> list[np.ndarray]: ...

    def infer(self, *inputs: Tensor) -> Type:
        return Type((_nbytes(self.results) + 1,), DType.uint8)  # an empty tensor would be folded away

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        return self.adjusted_reference(node, values, None)

    def adjusted_reference(self, node: Node, values: Sequence[np.ndarray], adjust: Adjustment | None) -> np.ndarray:
        results = self.run(values, lambda index, inputs, sizes: self.bodies[index].call(inputs, sizes, adjust))
        return np.frombuffer(b"".join([*(result.tobytes() for result in results), b"\0"]), np.uint8)

    def multiply_adds(self, node: Node) -> Size:
        """Of its longest body, once. Sizes that vary within it count at their bounds."""
        nodes = [body.nodes for body in self.bodies]
        inner = {n.op.defines.name: n.op.defines.most for each in nodes for n in each if n.op.defines}
        return maximum(*(pinned(sum(n.op.multiply_adds(n) for n in each), inner) for each in nodes))

    def __str__(self) -> str:
        settings = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in fields(self)[1:])
        return f"{self.label}({settings})" + "".join(f" {{\n{indent(str(body), '  ')}}}" for body in self.bodies)

    def with_bodies(self, node: Node, change: Callable[[Graph], Graph]) -> Node:
        return replace(node, op=replace(self, bodies=tuple(map(change, self.bodies))))

    def add_to(self, graph: Graph, *inputs: Tensor) -> list[Tensor]:
        """Add it, and a node for each result."""
        whole, results = graph.add(self, *inputs), self.results
        return [graph.add(Result(i, _nbytes(results[:i]), *result), whole) for i, result in enumerate(results)]


class Loop(Control):
    """Runs its one body `count` times, with the dimension named `counter` at 0, 1 and so on.

    The first `carried` inputs are replaced by the first outputs after each pass, and their last values are results.
    Each further output is stacked along a new first axis. With `is_conditional`, the first carried value is a bool
    that ends the loop when it is false, and the rest of each stack is then undefined.
    """

    counter: str
    count: Size
    carried: int
    is_conditional: bool = False

    @property
    def results(self) -> list[Type]:
        outputs = enumerate(results_of(self.bodies[0]))
        return [Type((*[self.count] * (i >= self.carried), *y.shape), y.dtype, y.quant) for i, y in outputs]

    def infer(self, *inputs: Tensor) -> Type:
        (body,) = self.bodies
        _require_alike(inputs, body.inputs, "a loop's inputs and its body's")
        _require_alike(inputs[: self.carried], results_of(body)[: self.carried], "values that a loop carries")
        return super().infer()

    def multiply_adds(self, node: Node) -> Size:
        """A condition's passes cannot be told, so one is counted."""
        once = pinned(super().multiply_adds(node), {self.counter: max(most(self.count) - 1, 0)})
        return once if self.is_conditional else once * self.count

    def run(self, values: Sequence[np.ndarray], run_body: BodyRunner) -> list[np.ndarray]:
        carried, others = [*values[: self.carried]], values[self.carried :]
        stacks = [np.zeros(shape, dtype) for shape, dtype, _ in self.results[self.carried :]]
        for step in range(self.count):
            if self.is_conditional and not carried[0].item():
                break
            outputs = run_body(0, [*carried, *others], {self.counter: step})
            carried = outputs[: self.carried]
            for stack, piece in zip(stacks, outputs[self.carried :], strict=False):
                stack[step] = piece
        return [*carried, *stacks]


class Branch(Control):
    """(condition, *inputs): its first body's results if the one bool is true, and else its second's."""

    @property
    def results(self) -> list[Type]:
        return [Type(y.shape, y.dtype, y.quant) for y in results_of(self.bodies[0])]

    def infer(self, condition: Tensor, *inputs: Tensor) -> Type:
        require(condition.dtype.kind == "bool" and condition.size == 1, f"the condition {condition} is not one bool")
        for body in self.bodies:
            _require_alike(inputs, body.inputs, "a branch's inputs and its body's")
        first, second = map(results_of, self.bodies)
        _require_alike(first, second, "the results of the two branches")
        return super().infer()

    def run(self, values: Sequence[np.ndarray], run_body: BodyRunner) -> list[np.ndarray]:
        return run_body(int(not values[0].item()), values[1:], {})[: len(self.results)]


class Result(Op):
    index: int
    start: Size  # in bytes
    shape: tuple[Size, ...]
    dtype: str
    quant: Quant | None = None

    is_kernel, is_exact = False, True

    def infer(self, whole: Tensor) -> Type:
        return Type(self.shape, self.dtype, self.quant)

    def reference(self, node: Node, whole: np.ndarray) -> np.ndarray:
        return whole[self.start :][: node.output.nbytes].copy().view(self.dtype).reshape(self.shape)


class Restated(View):
    """Under another expression for its shape, which has the same value wherever this runs."""

    shape: Shape

    def infer(self, x: Tensor) -> Type:
        return same_elements(x, self.shape)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x

    def view(self, source: Strided, shape: Shape) -> Strided:
        return source

    def in_order(self, node: Node, order: Order) -> Op:
        return Restated(permuted(self.shape, order))


class Within(ScalarSetup):
    """Ends the call unless a size meets a limit. Its input is not read."""

    limit: Limit

    @property
    def sizes(self) -> Shape:
        return (self.limit.size,)

    def infer(self, unread: Tensor) -> Type:
        return Type((), DType.uint8)

    def reference(self, node: Node, unread: np.ndarray) -> np.ndarray:
        self.limit.check()
        return np.zeros(())

    def c_function(self) -> tuple[str, str]:
        test = f"size >= {self.limit.least} && size <= {self.limit.most} && size % {self.limit.multiple} == 0"
        body = f"*verdict = *unread;\nreturn {test} ? 0 : {Status.BAD_DIMENSION.c_name};"
        return "const uint8_t *unread, uint8_t *verdict, int64_t size", body
