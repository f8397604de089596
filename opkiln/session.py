"""`opkiln.InferenceSession`: the calls of ONNX Runtime's class, on modules that are built as shapes appear."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.building import build, onnx_model_of
from opkiln.codegen.program import Port
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.install import require_compiler
from opkiln.runtime.module import Module, load, manifest_of
from opkiln.targets.processes import usable_cores

Shapes = dict[str, tuple[int, ...]]
_ONNX_NAMES = {"float32": "float", "float64": "double"}
# Those of `build` that change no input or output.
_PLAIN_KEYWORDS = {"target", "name", "data_limit", "cpu", "arch", "cc", "tuning", "weights", "library"}
_MOST_FIXED = 16  # modules for one shape each that a session holds; the others come back from the cache
_HEADROOM = 4  # an open dimension's bound, over the largest size so far


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


class InferenceSession:
    """For a model as `opkiln.build` takes it, or the folder of a built module. Other keywords go to `build`.

    Of ONNX Runtime's options, only `intra_op_num_threads` counts, and providers are ignored.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        self._model: Module | _OpenModel
        is_built = isinstance(path_or_bytes, str | os.PathLike) and Path(path_or_bytes).is_dir()
        # Threads need a C compiler, which a machine that only serves may lack.
        cores = 1 if is_built else usable_cores()
        self._threads = getattr(sess_options, "intra_op_num_threads", 0) or cores
        if is_built:
            self._model = load(path_or_bytes, **keywords)
        else:
            require_compiler()
            self._model = _OpenModel.of(path_or_bytes, keywords) or build(path_or_bytes, **keywords)
        if isinstance(self._model, Module):
            signature = manifest_of(self._model).function(None)
            self._inputs, self._outputs = (list(map(_node_arg, x)) for x in (signature.inputs, signature.results))
        else:
            self._inputs, self._outputs = self._model.inputs, self._model.outputs

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> list:
        """The named outputs in that order, or all of them."""
        known = [output.name for output in self._outputs]
        if unknown := [name for name in output_names or () if name not in known]:
            raise InvalidArgument(f"the model has no output {unknown[0]!r}; give None or a list from {known}")
        results = self._model.run(input_feed, threads=self._threads)
        return [results[name] for name in output_names or known]


class _OpenModel:
    """An ONNX model whose inputs have open shapes, and no stated bounds.

    The first call's shapes get a module of their own, which is the fastest kind. Axes that then vary are opened, with
    room to grow. Where the model does not allow that, each shape gets its own module.
    """

    def __init__(self, model: Any, inputs: list[NodeArg], outputs: list[NodeArg], keywords: dict[str, Any]) -> None:
        self.inputs, self.outputs, self._model, self._keywords = inputs, outputs, model, keywords
        self._fixed: dict[tuple[tuple[int, ...], ...], Module] = {}
        self._seen: dict[str, tuple[int, int]] = {}  # each dimension's least and most
        self._bounds: dict[str, tuple[int, int]] = {}  # those of the last attempt at an open module
        self._open: Module | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, source: Any, keywords: dict[str, Any]) -> "_OpenModel | None":
        """None if one module serves the source: its shapes are fixed, or the keywords say more about them."""
        if keywords.keys() - _PLAIN_KEYWORDS or (model := onnx_model_of(source)) is None:
            return None
        from onnx import TensorProto

        from opkiln.codegen.importers.onnx.files import declared_shape, model_inputs, with_external_data

        def described(value: Any) -> NodeArg:
            kind = TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
            return NodeArg(value.name, f"tensor({kind})", declared_shape(value.type) or [])

        shapes = [declared_shape(value.type) for value in model_inputs(model)]
        if all(shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes):
            return None
        if isinstance(source, str | os.PathLike):  # the files may be gone by the first call
            model = with_external_data(model, Path(source).parent)
        return cls(model, [*map(described, model_inputs(model))], [*map(described, model.graph.output)], keywords)

    def run(self, feeds: Mapping[str, Any], threads: int) -> dict[str, Any]:
        names = [each.name for each in self.inputs]
        if not isinstance(feeds, Mapping) or set(feeds) != set(names):
            raise InvalidArgument(f"input_feed must be a dict with exactly the inputs {names}")
        shapes = {name: np.shape(feeds[name]) for name in names}
        with self._lock:
            fixed = self._fixed.get(tuple(shapes.values()))
            opened = None if fixed else self._opened_for(shapes)
        if opened:
            with suppress(InvalidArgument):  # it may ask more of sizes than their bounds; a real fault comes up again
                return opened.run(feeds, threads=threads)
        return (fixed or self._fixed_for(shapes)).run(feeds, threads=threads)

    def _fixed_for(self, shapes: Shapes) -> Module:
        module = build(self._model, shapes=shapes, **self._keywords)
        with self._lock:
            self._fixed = dict([*self._fixed.items(), (tuple(shapes.values()), module)][-_MOST_FIXED:])
        return module

    def _opened_for(self, shapes: Shapes) -> Module | None:
        if (named := self._named(shapes)) is None:
            return None
        axes, sizes = named
        for name, size in sizes.items():
            least, most = self._seen.get(name, (size, size))
            self._seen[name] = min(least, size), max(most, size)
        if self._bounds and all(self._bounds[name][0] <= size <= self._bounds[name][1] for name, size in sizes.items()):
            return self._open
        # Powers of two make it likely that the next process finds the module in the cache.
        dims = {
            name: (min(least, 1), 1 << (_HEADROOM * most - 1).bit_length())
            for name, (least, most) in self._seen.items()
            if least < most
        }
        if dims:
            fixed = {name: size for name, size in sizes.items() if name not in dims}
            stated = {name: [fixed.get(str(axis), axis) for axis in shape] for name, shape in axes.items()}
            self._bounds, self._open = dims | {name: (size, size) for name, size in fixed.items()}, None
            with suppress(Error):
                self._open = build(self._model, shapes=stated, dims=dims, **self._keywords)
        return self._open

    def _named(self, shapes: Shapes) -> tuple[dict[str, list[int | str]], dict[str, int]] | None:
        """The shapes with a name for each open axis, and the names' sizes. None if they are not as declared."""
        axes, sizes = dict[str, list[int | str]](), dict[str, int]()
        for number, each in enumerate(self.inputs):
            axes[each.name] = [f"input{number}_axis{i}" if n is None else n for i, n in enumerate(each.shape)]
            if len(each.shape) != len(shapes[each.name]):
                return None
            for axis, size in zip(axes[each.name], shapes[each.name], strict=True):
                if (sizes.setdefault(axis, size) if isinstance(axis, str) else axis) != size:
                    return None
        return axes, sizes


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, f"tensor({_ONNX_NAMES.get(port.dtype, port.dtype)})", list(port.shape))
