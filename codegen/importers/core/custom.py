"""A user's own operator as a table of an operator list."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import Arrays, GeneralCall, Operator
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.definition import Custom, Definition
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape


@dataclass(frozen=True, kw_only=True)
class ListedCustom(Operator):
    """`shape` and `dtype` are the first input's, and those of any other that has no NAME_shape or NAME_dtype."""

    definition: ClassVar[Definition]
    dtypes = tuple(DType)

    def _shapes(self) -> dict[str, Shape]:
        given = {key: getattr(self, key) for key in (f"{name}_shape" for name in self.definition.inputs[1:])}
        return {"shape": self.shape, **{key: shape for key, shape in given.items() if shape is not None}}

    @property
    def operands(self) -> list[Tensor]:
        (first, *others), shapes = self.definition.inputs, self._shapes()
        dtypes = (keywords.element_type(getattr(self, f"{name}_dtype") or self.dtype, self.dtypes) for name in others)
        rest = map(Tensor, others, (shapes.get(f"{name}_shape", self.shape) for name in others), dtypes)
        return [Tensor(first, self.shape, self.dtype), *rest]

    @cached_property
    def _uses(self) -> list[Custom]:
        attributes: Mapping[str, Any] = {name: getattr(self, name) for name in self.definition.attributes}
        return self.definition.uses(self.operands, attributes)

    @property
    def results(self) -> list[Tensor]:
        stem = "y" if not any(name.rstrip("0123456789") == "y" for name in self.definition.inputs) else "result"
        names = [f"{stem}{i}" for i in range(len(self._uses))] if len(self._uses) > 1 else [stem]
        types = (op.infer(*self.operands) for op in self._uses)
        return [Tensor(name, shape, DType(dtype)) for name, (shape, dtype, _) in zip(names, types, strict=True)]

    def limits(self) -> Iterator[Limit]:
        yield from super().limits()
        yield from (limit for limit in self._uses[0].limits_for(self.operands) if not limit.always_holds)

    def add_nodes(self, graph: Graph, *inputs: Tensor) -> list[Tensor]:
        return [graph.add(op, *inputs) for op in self._uses]

    def sample_inputs(self, rng: np.random.Generator) -> Arrays:
        """Wide integers are small, since they are often indices."""

        def drawn(x: Tensor) -> np.ndarray:
            if x.dtype.is_float:
                return rng.uniform(-8, 8, x.shape)
            return rng.integers(0, 2 if x.dtype.kind == "bool" else 256 if x.dtype.is_byte else 8, x.shape)

        return {x.name: np.asarray(drawn(x)).astype(x.dtype) for x in self.operands}

    def general_graphs(self) -> list[Graph]:
        """It has none: its function may depend on any size or attribute, so it is compiled for each."""
        return []

    def general_calls(self) -> list[GeneralCall]:
        return []


def listed(definition: Definition) -> type[ListedCustom]:
    """A record whose fields are the table's keys."""
    keys: list[Any] = [(f"{name}_{part}", Any, None) for name in definition.inputs[1:] for part in ("shape", "dtype")]
    taken = {*dir(ListedCustom), "op", "shape", "definition", *(key for key, *_ in keys)}
    for name, parameter in definition.attributes.items():
        require(name not in taken, f"an operator list reserves {name!r}; rename that parameter of {definition.name}")
        if parameter.default is parameter.empty:
            keys.append((name, Any, field()))
        else:
            keys.append((name, Any, field(default_factory=partial(lambda value: value, parameter.default))))
    namespace = {"op": definition.name, "definition": definition}
    return make_dataclass("Listed", keys, bases=(ListedCustom,), namespace=namespace, frozen=True, kw_only=True)
