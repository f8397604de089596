"""What a TFLite model keeps between calls: resource variables, and the variable tensors of fused recurrent layers."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, State, Tensor, constant
from opkiln.codegen.importers.common import GraphBuilder, Unsupported, constant_value
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor
from opkiln.errors import Blocker, UnsupportedModel

INITIALIZER = "InitSubgraphIndex"


@dataclass(frozen=True)
class Use:
    key: Hashable  # the same in every subgraph and signature
    name: str
    declared: FileTensor
    writes: bool


def handle_key(operator_options: Mapping[str, bytes | None]) -> tuple[bytes, bytes]:
    return operator_options.get("Container") or b"", operator_options.get("SharedName") or b""


def uses(model: FileModel, handles: Mapping[int, tuple[bytes, bytes]] | None = None) -> Iterator[Use]:
    """Of every call, so not those of its initializers. `handles` has the variables behind the subgraph's inputs."""
    handles = dict(handles or {})
    for operator in model.operators:
        read = [model.tensors[index] for index in operator.inputs if index != OMITTED]
        yield from (Use(tensor, tensor.name, tensor, True) for tensor in read if tensor.is_variable)
        values = (*operator.inputs[1:], *operator.outputs)
        if operator.kind == "VAR_HANDLE":
            handles |= dict.fromkeys(operator.outputs, handle_key(operator.options))
        elif operator.kind.endswith("_VARIABLE") and read and values and (key := handles.get(operator.inputs[0])):
            yield Use(key, key[1].decode(errors="replace"), model.tensors[values[0]], operator.kind != "READ_VARIABLE")
        for body in (body for name, body in operator.bodies.items() if name != INITIALIZER):
            yield from uses(body, _passed(operator, body.inputs, handles))
        if operator.kind == "WHILE":
            handles |= _passed(operator, operator.outputs, handles)


def _passed(
    operator: FileOperator, receivers: tuple[int, ...], handles: Mapping[int, tuple[bytes, bytes]]
) -> dict[int, tuple[bytes, bytes]]:
    arguments = operator.inputs[operator.kind == "IF" :]
    return {new: handles[old] for old, new in zip(arguments, receivers, strict=False) if old in handles}


def check_unshared(model: FileModel, others: Sequence[FileModel]) -> None:
    """Each function has a state of its own, so none may change what another uses."""
    own = list(uses(model))
    keys, written = {use.key for use in own}, {use.key for use in own if use.writes}
    for other in others:
        for use in (use for use in uses(other) if use.key in (keys if use.writes else written)):
            reason, remedy = f"the signature {other.key!r} uses it too", "convert each into a file of its own"
            raise UnsupportedModel(f"the signature {model.key!r}", [Blocker("variable", use.name, reason, remedy)])


class Variables:
    """Their values at the operator that is being translated. A handle is a constant: its key's place in a list."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Tensor] = {}
        self.changing: dict[Hashable, Tensor] = {}  # with the input that holds each at the start of a call
        self.is_initialized = False
        self._keys: list[Hashable] = []
        self._initial: dict[Hashable, np.ndarray] = {}

    @property
    def current(self) -> list[Tensor]:
        return [self.values[key] for key in self.changing]

    def restore(self, current: Sequence[Tensor]) -> None:
        self.values.update(zip(self.changing, current, strict=True))

    def assign(self, key: Hashable, value: Tensor) -> None:
        if self.is_initialized and key not in self.changing:
            raise Unsupported("its variable cannot be traced", "pass handles only as arguments of subgraphs")
        self.values[key] = value

    def handle(self, key: Hashable) -> Tensor:
        self._keys.append(key)
        return constant(len(self._keys) - 1, "int32")

    def key_of(self, handle: Tensor) -> Hashable:
        if handle.data is None or handle.size != 1 or handle.data.item() not in range(len(self._keys)):
            raise Unsupported("its variable is chosen at run time", "use each variable by itself")
        return self._keys[int(handle.data.item())]

    def declare(self, graph: Graph, key: Hashable, like: Tensor) -> None:
        """As an input. It starts with what an initializer has assigned, or else with zeros."""
        first = self.values.get(key) or replace(like, data=np.full(like.shape, zero_of(like), like.dtype))
        self._initial[key] = constant_value(first, "initial value")
        name = _unused(like.name or "variable", [x.name for x in graph.inputs])
        self.values[key] = self.changing[key] = replace(first, name=name, data=None)
        graph.inputs.append(self.values[key])

    def tied(self, graph: GraphBuilder) -> tuple[State, ...]:
        """Makes an output of each one's last value."""
        states = []
        for key, x in self.changing.items():
            with graph.translating("variable", x.name):
                y, name = self.values[key], _unused(f"{x.name}/next", graph.outputs)
                if (x.shape, x.dtype) != (y.shape, y.dtype):
                    raise Unsupported(f"it starts as {x}, and is assigned {y}", "keep it at one shape and type")
                graph.outputs[name] = graph.labelled(y, x.quant)
                states.append(State(x.name, name, self._initial[key]))
        return tuple(states)


def zero_of(x: Tensor) -> int:
    return x.quant.zero_point if x.quant else 0


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name
