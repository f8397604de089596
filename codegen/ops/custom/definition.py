"""A user's function as an operator of a graph. Whatever goes wrong in it is told with the user's file and line."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.base import Op, Type, require
from opkiln.codegen.ops.custom.evaluation import evaluated
from opkiln.codegen.ops.custom.indices import read_limits
from opkiln.codegen.ops.custom.stages import Stage
from opkiln.codegen.ops.custom.translation import add_stages
from opkiln.codegen.ops.quantized import Dequantize
from opkiln.errors import Error, InvalidArgument, PluginError
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import is_open, least

_LONGEST_REASON = 300  # TVM's messages may spell out a whole expression


@contextmanager
def blamed_on(file: str, line: int, name: str, advice: str = "") -> Iterator[None]:
    """The place is the innermost line of that file in the traceback, or else the given one."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        lines = [at for frame, at in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        reason = str(error).strip().partition("\n")[0][:_LONGEST_REASON]
        if isinstance(error, SyntaxError) and error.filename == file:
            lines, reason = [error.lineno or line], error.msg
        if not isinstance(error, Error):
            reason = f"{type(error).__name__}: {reason}".removesuffix(": ") + advice
        raise PluginError(f"{file}:{(lines or [line])[-1]}: in {name}, {reason}") from None


def blamed_on_function(function: Callable[..., Any], advice: str = "") -> Any:
    code = getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 1)
    return blamed_on(file, line, getattr(function, "__name__", "a function"), advice)


@dataclass(frozen=True)
class ScheduleRequest:
    machines: tuple[str, ...]
    tile: tuple[int, ...]
    stage: str | None  # the first output's, if none is named
    function: Callable[..., Any]


@dataclass(eq=False)
class Definition:
    """The function's parameters are the inputs, up to the first that has a default or is only a keyword."""

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    schedules: list[ScheduleRequest] = field(default_factory=list)

    def with_sizes(self, replacement: object) -> "Definition":
        return self

    @property
    def inputs(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each.name for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]

    @property
    def attributes(self) -> dict[str, inspect.Parameter]:
        parameters, inputs = inspect.signature(self.function).parameters, self.inputs
        return {name: parameter for name, parameter in parameters.items() if name not in inputs}

    def with_defaults(self, count: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute of a use with so many inputs."""
        inputs, known = self.inputs, self.attributes
        require(count == len(inputs), f"it takes the inputs ({', '.join(inputs)}), and is given {count}")
        for name in given:
            require(name in known, f"it is given the attribute {name!r}; add that to its keyword parameters")
        for name, parameter in known.items():
            require(name in given or parameter.default is not parameter.empty, f"its attribute {name!r} is not given")
        return {name: given.get(name, parameter.default) for name, parameter in known.items()}

    def uses(self, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list["Custom"]:
        """An operator for each output."""
        from opkiln.codegen.ops.custom.tracing import Tracer

        is_fixed = not any(is_open(*x.shape) for x in inputs)
        advice = "" if is_fixed else "; if it needs a size as a number, pin that with --shape"
        with blamed_on_function(self.function, advice):
            call, tracer = _Call(self, self.with_defaults(len(inputs), attributes)), Tracer(self.inputs, inputs)
            results = self.function(*tracer.placeholders, **call.attributes)
            outputs = [*map(tracer.number_of, results if isinstance(results, list | tuple) else [results])]
            require(outputs, "it returns nothing; return te.compute tensors")
            stages = tuple(self._scheduled(tracer.stages, outputs[0] - len(inputs)))
            uses = [Custom(stages, tuple(outputs), index, call) for index in range(len(outputs))]
            for limit in uses[0].limits_for(inputs):
                try:
                    limit.check()
                except InvalidArgument as error:
                    raise InvalidArgument(
                        f"{error}; check the shapes, or guard the read with te.if_then_else"
                    ) from None
            add_stages(Graph(), stages, inputs)  # now, while a refusal can still name the user's function
        return uses

    def _scheduled(self, stages: Sequence[Stage], first_output: int) -> list[Stage]:
        from opkiln.schedules.cpu.user_tiles import recorded

        stages, names = list(stages), [stage.name for stage in stages]
        for request in self.schedules:
            with blamed_on_function(request.function):
                found = [i for i, name in enumerate(names) if request.stage == name]
                found += [first_output] * (request.stage is None and first_output >= 0)
                require(len(found) == 1, f"stage= must name exactly one of the stages {names}; see te.compute's name=")
                stage = stages[found[0]]
                fits = len(request.tile) <= len(stage.shape)
                require(fits, f"the tile {request.tile} has more axes than the stage {stage.name!r}, {stage.shape}")
                wanted = (*[1] * (len(stage.shape) - len(request.tile)), *request.tile)
                tile = tuple(max(1, min(size, least(n))) for size, n in zip(wanted, stage.shape, strict=True))
                last = tile[len(tile) - len(request.tile) :]
                schedule = recorded(request.machines, last, stage.extents, request.function)
                stages[found[0]] = replace(stage, schedules=(*stage.schedules, schedule))
        return stages

    def add_to(self, graph: Graph, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
        """Quantized inputs reach the function as the real numbers that they stand for."""
        real = [graph.add(Dequantize(), x) if x.quant else x for x in inputs]
        return [graph.add(op, *real) for op in self.uses(real, attributes)]


class _Call:
    """What only the user's reference needs. Uses that are otherwise equal compute the same."""

    def __init__(self, definition: Definition, attributes: Mapping[str, Any]) -> None:
        self.name, self.inputs, self.reference = definition.name, definition.inputs, definition.reference
        self.attributes = attributes


class Custom(Op):
    """One of the outputs, which are numbers of tensors. Later passes merge the stages that several have in common."""

    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]
    index: int
    call: _Call = field(compare=False)

    @property
    def label(self) -> str:
        return self.call.name

    def __str__(self) -> str:
        return f"{self.label}[{self.index}]"

    def infer(self, *inputs: Tensor) -> Type:
        types = [*(Type(x.shape, x.dtype) for x in inputs), *(Type(s.shape, s.dtype) for s in self.stages)]
        return types[self.outputs[self.index]]

    def limits_for(self, inputs: Sequence[Tensor]) -> Iterator[Limit]:
        names = [*self.call.inputs, *(stage.name for stage in self.stages)]
        shapes = [*(x.shape for x in inputs), *(stage.shape for stage in self.stages)]
        for stage in self.stages:
            yield from (Limit(f"the length of an axis of {stage.name!r}", extent) for extent in stage.space)
            yield Limit(f"the number of elements of {stage.name!r}", Tensor(stage.name, stage.shape, stage.dtype).size)
            yield from read_limits(stage, names, shapes)

    def limits(self, node: Node) -> Iterator[Limit]:
        return (limit for limit in self.limits_for(node.inputs) if not limit.always_holds)

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        """Constants are folded by the expression, so that the user's reference never changes a library."""
        if self.call.reference is None or all(x.data is not None or not x.size for x in node.inputs):
            return evaluated(self.stages, values)[self.outputs[self.index]]
        with blamed_on_function(self.call.reference):
            results = self.call.reference(*(np.array(value) for value in values), **self.call.attributes)
            results = results if isinstance(results, list | tuple) else [results]
            require(len(results) == len(self.outputs), f"it returns {len(results)} arrays, not {len(self.outputs)}")
            result, y = np.asarray(results[self.index]), node.output
            require(result.dtype.kind in "biuf", f"its output {self.index} is no array of numbers")
            require(result.shape == y.shape, f"its output {self.index} has the shape {result.shape}, not {y.shape}")
            return result

    def expand(self, graph: Graph, node: Node) -> Tensor:
        return add_stages(graph, self.stages, node.inputs)[self.outputs[self.index]]
