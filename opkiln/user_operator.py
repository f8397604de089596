"""`opkiln.operator`: a function that returns `te.compute` tensors, as an operator."""

import functools
import inspect
import math
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from opkiln.building import build
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers import plugins
from opkiln.codegen.importers.core.lists import OPERATORS
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.custom.definition import Definition, ScheduleRequest, blamed_on_function
from opkiln.runtime.module import Module
from opkiln.schedules.dtypes import DType
from opkiln.targets.machines import PRECISIONS
from opkiln.targets.table import resolve_target

_MOST_IN_TILE = 1024  # it is unrolled, and lies on the stack
_MOST_KEPT = 64  # compiled forms of one operator

_Function = TypeVar("_Function", bound=Callable[..., Any])


class UserOperator:
    """Call it on numpy arrays, or on `te` tensors within another operator. `Graph.apply` takes it too."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self.definition = definition
        self._modules: dict[bytes, Module] = {}

    def __call__(self, /, *inputs: Any, **attributes: Any) -> Any:
        """It is compiled once for each set of shapes, types and attributes."""
        if any(type(x).__module__.startswith("tvm.") for x in inputs):
            return self.definition.function(*inputs, **attributes)
        with blamed_on_function(self.definition.function):
            attributes = self.definition.with_defaults(len(inputs), attributes)
            feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
            for name, x in zip(self.definition.inputs, feeds.values(), strict=True):
                require(x.dtype.name in list(DType), f"{name} is no array of real numbers; in a Graph, use apply()")
        outputs = tuple(self._module(feeds, attributes).run(feeds).values())
        return outputs if len(outputs) > 1 else outputs[0]

    def _module(self, feeds: dict[str, np.ndarray], attributes: dict[str, Any]) -> Module:
        key = b""
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # a lambda, say, is compiled at each call
            key = pickle.dumps(([(x.shape, x.dtype.name) for x in feeds.values()], attributes))
        if module := self._modules.get(key):
            return module
        with BUILD_LOCK:
            graph = Graph([Tensor(name, x.shape, DType.of_array(x)) for name, x in feeds.items()], layer="operator")
            results = self.definition.add_to(graph, graph.inputs, attributes)
            graph.outputs = {f"y{i}": y for i, y in enumerate(results)}
            module = build(graph)
            if key:
                self._modules = dict([*self._modules.items(), (key, module)][-_MOST_KEPT:])
        return module

    def reference(self, function: _Function) -> _Function:
        """Decorates the same operator in numpy, by which `opkiln verify` then judges it."""
        require(callable(function), f"a reference must be a function, not {function!r}")
        self.definition.reference = function
        return function

    def schedule(
        self, target: str, *, tile: Sequence[int], stage: str | None = None
    ) -> Callable[[_Function], _Function]:
        """Decorates `function(sch, block)`, which orders the loops of one tile over a stage's last axes."""
        require(isinstance(target, str), "schedule() takes a target's name first, such as 'arm64'")
        sizes = tuple(tile) if isinstance(tile, Sequence) else ()
        fits = sizes and all(isinstance(n, Integral) and n >= 1 for n in sizes) and math.prod(sizes) <= _MOST_IN_TILE
        require(fits, f"tile must be sizes such as (4, 16), of at most {_MOST_IN_TILE} elements in all, not {tile!r}")
        rows = (cpu.name for each in PRECISIONS for cpu in resolve_target(target, precision=each).cpus)
        machines = tuple(dict.fromkeys(rows))
        require(machines, f"schedules are for CPUs; on {target}, `opkiln tune` chooses among opkiln's own")

        def decorate(function: _Function) -> _Function:
            self.definition.schedules.append(ScheduleRequest(machines, tuple(map(int, sizes)), stage, function))
            self._modules = {}
            return function

        return decorate


def operator(
    function: Any = None, /, *, name: str | None = None, onnx: str | None = None, tflite: str | None = None
) -> Any:
    """Decorates a function from `te` tensors to `te.compute` tensors. Its keyword parameters are its attributes.

    `name` is for operator lists, and is the function's by default. `onnx` is a "domain::Name" that it then stands for
    in models, and `tflite` a custom operator's name. A later definition of a name replaces an earlier one.
    """
    if function is None:
        return functools.partial(operator, name=name, onnx=onnx, tflite=tflite)
    require(inspect.isfunction(function), f"{function!r} is no function; names are keywords, as in onnx='my::Op'")
    definition = Definition(function.__name__ if name is None else name, function)
    with blamed_on_function(function):
        require(all(each is None or isinstance(each, str) for each in (name, onnx, tflite)), "names must be strings")
        require(definition.name not in OPERATORS, f"{definition.name!r} is one of opkiln's operators; give name=")
        is_custom = onnx is None or re.fullmatch(r"(?!ai\.onnx::).+::.+", onnx)
        require(is_custom, f"onnx={onnx!r} must be 'domain::Name', in a domain other than the standard's")
        require(definition.inputs, "it takes no tensor; inputs are its first parameters, without defaults")
        for each in definition.attributes.values():
            is_named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            require(is_named, f"its parameter {each} cannot be given by name; list each input and attribute")
    plugins.BY_NAME[definition.name] = definition
    for table, key in ((plugins.BY_ONNX_NAME, onnx), (plugins.BY_TFLITE_NAME, tflite)):
        if key is not None:
            table[key] = definition
    return UserOperator(definition)
