"""What a core operator is: a checked record of keywords that can become graph nodes or a function of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from opkiln.codegen import sizes
from opkiln.codegen.graph import Graph, Node, Quant, Tensor
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.launches import GeneralCall, Launch, bare_function, c_checks
from opkiln.codegen.ops.base import require
from opkiln.codegen.program import Function, Port
from opkiln.codegen.settings import KnobsFor
from opkiln.codegen.sizes import Limit, Size, Sizes
from opkiln.errors import InvalidArgument
from opkiln.schedules.sized_problems import SizedWorkload
from opkiln.targets.machines import Machine

Arrays = dict[str, np.ndarray]


def port(name: str, dtype: str, shape: Sizes, quant: Quant | None = None, stride: Size | None = None) -> Port:
    strides = None if stride is None else sizes.row_strides(shape, stride)
    if quant is None:
        return Port(name, dtype, shape, strides)
    return Port(name, dtype, shape, strides, float(quant.scale), quant.zero_point)


def tensor_of(port: Port) -> Tensor:
    """The dense tensor of a port whose dimensions are pinned."""
    require(all(isinstance(size, int) for size in port.shape), f"{port.name} has the open shape {list(port.shape)}")
    scale, zero_point = port.scale, port.zero_point
    quant = Quant.of(scale, zero_point) if isinstance(scale, float) and isinstance(zero_point, int) else None
    return Tensor(port.name, tuple(map(int, port.shape)), port.dtype, quant)


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """The fields are the user's keywords, and making the record checks them.

    Arrays have the ports' shapes, whatever their strides. Samples, graphs and references need pinned dimensions.
    """

    op: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "int8", "uint8")
    workspace_bytes: ClassVar[int] = 0

    name: str = ""  # its table's, in a list
    dtype: str = "float32"
    shape: Sizes

    def __post_init__(self) -> None:
        keywords.element_type(self.dtype, self.dtypes)
        for keyword, shape in self._shapes().items():
            object.__setattr__(self, keyword, keywords.shape(keyword, shape))
        self.check()
        for limit in self.limits():
            limit.check()

    def _shapes(self) -> dict[str, Sizes]:
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.name.endswith("shape")}
        return {keyword: shape for keyword, shape in given.items() if shape is not None or keyword == "shape"}

    @abstractmethod
    def check(self) -> None:
        """Raise `InvalidArgument` for a keyword that is invalid whatever the run-time dimensions are."""

    @property
    @abstractmethod
    def inputs(self) -> list[Port]: ...

    @property
    @abstractmethod
    def outputs(self) -> list[Port]: ...

    @abstractmethod
    def add_nodes(self, graph: Graph, *inputs: Any) -> list[Tensor]:
        """Compute the outputs in a graph, from tensors that have the input ports' shapes and quantization."""

    @abstractmethod
    def launches(self) -> list[Launch]: ...

    def constants(self) -> list[np.ndarray]:
        """The keywords in the form in which the kernels read them."""
        return []

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The least and the greatest output, for an operator that has such keywords."""
        return None

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        """How far each output element may lie from the reference."""
        return 0.0

    def limits(self) -> Iterator[Limit]:
        for name in self.dims:
            yield Limit(name, name)
        for port in [*self.inputs, *self.outputs]:
            span = (port.shape[0], port.strides[0]) if port.strides else port.shape
            yield Limit(f"the number of elements of {port.name}", sizes.product(span))
            yield Limit(f"the number of rows of {port.name}", sizes.product(port.shape[:-1]))

    @property
    def dims(self) -> list[str]:
        """The run-time dimensions, in the order of the function's arguments."""
        return list(dict.fromkeys(size for shape in self._shapes().values() for size in shape if isinstance(size, str)))

    def pinned(self, values: Mapping[str, int]) -> Self:
        """With numbers in place of these run-time dimensions."""
        shapes: dict[str, Any] = {keyword: sizes.pinned(shape, values) for keyword, shape in self._shapes().items()}
        return replace(self, **shapes)

    def sample_dims(self, rng: np.random.Generator) -> dict[str, int]:
        """Valid values for the run-time dimensions, large enough to reach vector code."""
        multiples = {limit.size: limit.multiple for limit in self.limits() if limit.multiple > 1}
        most = max(2, round(2 ** (10 / max(len(self.dims), 1))) // 2)
        while most:
            values = {name: int(rng.integers(most // 2, most) + 1) * multiples.get(name, 1) for name in self.dims}
            try:
                self.pinned(values)
            except InvalidArgument:
                most //= 2
            else:
                return values
        raise InvalidArgument(f"found no valid values for {', '.join(self.dims)}; pin them with --shape")

    def sample_inputs(self, rng: np.random.Generator) -> Arrays:
        feeds = {}
        for x in map(tensor_of, self.inputs):
            if x.dtype == "float32":
                feeds[x.name] = rng.uniform(-8, 8, x.shape).astype(np.float32)
            else:
                feeds[x.name] = rng.integers(0, 256, x.shape, np.uint8).view(x.dtype)
        return feeds

    def graph(self) -> Graph:
        graph = Graph([tensor_of(port) for port in self.inputs], layer=self.name or self.op)
        results = self.add_nodes(graph, *graph.inputs)
        graph.outputs = {port.name: result for port, result in zip(self.outputs, results, strict=True)}
        return graph

    def example_node(self) -> Node:
        """The graph's first node at any valid size, for what the node works out from scales and zero points."""
        return self.pinned(dict.fromkeys(self.dims, 1)).graph().nodes[0]

    def reference(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        return self.graph().reference(feeds)

    def to_onnx(self) -> Any:
        from opkiln.codegen.export_onnx import to_onnx  # imports onnx

        return to_onnx(self.graph())

    def specialised(self, machine: Machine) -> tuple[list[Launch], list[np.ndarray]]:
        """The launches and constants of a function that need serve only these keywords."""
        return self.launches(), self.constants()

    def function(self, machine: Machine, knobs_for: KnobsFor | None = None) -> Function:
        """One function for every value of the run-time dimensions, which it checks before it writes anything."""
        dims, (launches, constants) = self.dims, self.specialised(machine)
        calls = [launch.call(self.name or self.op, dims, machine, knobs_for) for launch in launches]
        checks = c_checks(self.limits(), dims)
        return Function(
            self.name, self.inputs, self.outputs, [*calls], constants, self.workspace_bytes, dims=dims, setup=checks
        )

    def workloads(self) -> list[SizedWorkload]:
        """Every kernel that this operator launches for its type, at any shape and with any keywords."""
        return [self.launches()[0].workload]

    def general_functions(self, machine: Machine) -> list[Function]:
        """The functions that `opkiln.ops` caches. They depend on nothing but `op` and `dtype`."""
        return [bare_function(f"form{i}", workload, machine) for i, workload in enumerate(self.workloads())]

    def general_calls(self) -> list[GeneralCall]:
        """How the general functions compute this record."""
        workloads = self.workloads()
        return [GeneralCall(workloads.index(each.workload), each.pointers, each.sizes) for each in self.launches()]
