"""TFLite models as graphs. `flatbuffer` decodes the file, whose operators are then handed to their translators."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opkiln.codegen.graph import Calling, Graph, Tensor
from opkiln.codegen.importers.common import AfterBlocker, GraphBuilder, Unsupported
from opkiln.codegen.importers.cuts import Cut, Wiring, advice
from opkiln.codegen.importers.dimensions import Dimensions
from opkiln.codegen.importers.input_shapes import Notice, check_dimension_names, check_shape_names, stated_shapes
from opkiln.codegen.importers.plugins import undefined
from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.codegen.importers.tflite import (
    arithmetic,
    control,
    custom,
    detection,
    movement,
    recurrent,
    signals,
    windows,
)
from opkiln.codegen.importers.tflite.cuts import cut_model, wiring
from opkiln.codegen.importers.tflite.flatbuffer import read_file
from opkiln.codegen.importers.tflite.layer import Subgraph, TfliteLayer
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel, FileOperator, FileTensor
from opkiln.codegen.importers.tflite.sixteen_bits import WideLayer, is_wide
from opkiln.codegen.importers.tflite.variables import INITIALIZER, Variables, check_unshared, uses
from opkiln.codegen.ops.base import require
from opkiln.errors import Error, InvalidArgument, UnsupportedModel
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import encoded_floats

TRANSLATORS = arithmetic.TRANSLATORS | movement.TRANSLATORS | windows.TRANSLATORS
TRANSLATORS |= control.TRANSLATORS | recurrent.TRANSLATORS | detection.TRANSLATORS | signals.TRANSLATORS

_DEFAULT_SIGNATURE = "serving_default"
_TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
_DATA_DEPENDENT = ("SEGMENT_SUM",)
_TAKE_COMPLEX = {*signals.TRANSLATORS, *movement.TRANSLATORS} - {"SCATTER_ND", "UNIQUE", "WHERE"}


def read_tflite(path: Path, request: SizeRequest, notice: Notice) -> Graph:
    """The main signature, or else the first, with the others as its siblings."""
    models = _signatures(path)
    if request.cut:
        whole, models = models, [cut_model(models, request.cut)]
        request = request.after_cut(_input_names(whole) - _input_names(models))
    namings = [_naming(model, len(models) == 1 or model.key == _DEFAULT_SIGNATURE) for model in models]
    pins = _shapes_of_each(request.shapes, namings)
    check_dimension_names(request, {})  # only --shape gives names
    graphs, refusals = list[Graph](), []
    for model, calling, pinned in zip(models, namings, pins, strict=True):
        label = Path(path).name + (f"'s signature {model.key!r}" if len(models) > 1 else "")
        try:
            check_unshared(model, [other for other in models if other.key in (g.calling.function for g in graphs)])
            graphs.append(_signature(label, model, calling, replace(request, shapes=pinned), notice))
        except (UnsupportedModel, InvalidArgument) as refusal:
            # One that trains, say, must not keep the others from compiling.
            if calling.is_main or (pinned and isinstance(refusal, InvalidArgument)):
                raise
            refusals.append((model.key, refusal))
    if not graphs:
        raise refusals[0][1]
    for key, reason in refusals:
        notice(f"the signature {key!r} gets no function: {reason}")
    return replace(graphs[0], siblings=tuple(graphs[1:]))


def read_cut(path: Path, cut: Cut) -> FileModel:
    """The part that `read_tflite` reads."""
    return cut_model(_signatures(path), cut)


def _signatures(path: Path) -> list[FileModel]:
    return sorted(read_file(Path(path)), key=lambda model: model.key != _DEFAULT_SIGNATURE)


def _input_names(models: Sequence[FileModel]) -> set[str]:
    return {name for model in models for name in (*_by_name(model, model.inputs), *model.input_names)}


def _signature(label: str, model: FileModel, calling: Calling, request: SizeRequest, notice: Notice) -> Graph:
    declared = {name: _dimensions(model.tensors[index]) for name, index in _by_name(model, model.inputs).items()}
    dimensions = Dimensions(request, stated_shapes(declared, request, notice))

    def read() -> Graph:
        return _Reader(GraphBuilder(label, dimensions), model, Variables()).read(calling)

    return dimensions.imported(read, notice)


def _by_name(model: FileModel, indices: Sequence[int]) -> dict[str, int]:
    """TFLite lets tensors share a name, but inputs and outputs are found by theirs."""
    named: dict[str, int] = {}
    for index in dict.fromkeys(indices):
        name = model.tensors[index].name
        while name in named:
            name += f"_{index}"
        named[name] = index
    return named


def _naming(model: FileModel, is_main: bool) -> Calling:
    def aliases(indices: Sequence[int], signed: Mapping[str, int]) -> dict[str, tuple[str, ...]]:
        own = _by_name(model, indices)  # a name that is some tensor's own always means that tensor
        return {name: tuple(a for a in signed if signed[a] == index and a not in own) for name, index in own.items()}

    inputs, outputs = aliases(model.inputs, model.input_names), aliases(model.outputs, model.output_names)
    return Calling(model.key, is_main, inputs, outputs)


def _shapes_of_each(shapes: Mapping[str, StatedShape], namings: Sequence[Calling]) -> list[dict[str, StatedShape]]:
    """By the inputs' own names, whose shapes win over those given for a name that signatures may share."""
    known = [name for calling in namings for own, aliases in calling.inputs.items() for name in (own, *aliases)]
    check_shape_names(shapes, dict.fromkeys(known))
    return [
        {own: shapes[name] for own, aliases in calling.inputs.items() for name in (*aliases, own) if name in shapes}
        for calling in namings
    ]


class _Reader:
    def __init__(self, graph: GraphBuilder, model: FileModel, variables: Variables, path: str = "") -> None:
        self.model, self.graph, self.variables = model, graph, variables
        self.path = path  # the operators whose body this is
        self.values: dict[int, Tensor] = {}
        self.blocked: set[int] = set()  # tensors that a blocked node makes, or that are computed from those

    def read(self, calling: Calling) -> Graph:
        for name, index in _by_name(self.model, self.model.inputs).items():
            shape = self.graph.dimensions.shape_of(name)
            with self.graph.translating("input", name):
                self.values[index] = _tensor(replace(self.model.tensors[index], name=name, shape=shape, data=None))
                self.graph.inputs.append(_real(self.values[index]))
            if index not in self.values:
                self.blocked.add(index)
        self._declare_variables()
        for operator in self.model.operators:
            blockers = len(self.graph.blockers)
            self._read_operator(operator)
            if len(self.graph.blockers) > blockers:
                self.graph.refused.update(operator.outputs)
        for name, index in _by_name(self.model, self.model.outputs).items():
            with self.graph.translating("output", name):
                self.graph.outputs[name] = _real(self._value(index))
        states = self.variables.tied(self.graph)
        return replace(self.graph.finished(self._advice), calling=replace(calling, states=states))

    def _advice(self) -> str:
        model = self.model
        whole = Wiring(model.inputs, model.outputs)
        return advice(wiring(model), whole, self.graph.refused, lambda index: model.tensors[index].name)

    def _declare_variables(self) -> None:
        """Those that no call changes are constants."""
        for operator in (operator for operator in self.model.operators if INITIALIZER in operator.bodies):
            with self.graph.translating(operator.kind, operator.kind):
                self._run_body(operator.bodies[INITIALIZER], operator.kind)
        for use in {use.key: use for use in uses(self.model) if use.writes}.values():
            with self.graph.translating("variable", use.name):
                stored = _without_int16_scale(use.declared) if use.declared.is_variable else use.declared
                self.variables.declare(self.graph, use.key, replace(_tensor(stored), name=use.name))
        self.variables.is_initialized = True

    def _run_body(self, body: FileModel, caller: str, *inputs: Tensor) -> list[Tensor]:
        require(len(inputs) == len(body.inputs), f"its subgraph has {len(body.inputs)} inputs, not {len(inputs)}")
        inner, layer = _Reader(self.graph, body, self.variables, f"{caller}/"), self.graph.layer
        for index, x in zip(body.inputs, inputs, strict=True):
            declared = _tensor(replace(body.tensors[index], shape=(), data=None))
            require(x.dtype == declared.dtype, f"its subgraph takes {declared.dtype} for {x}")
            inner.values[index] = self.graph.labelled(x, declared.quant)
        for operator in body.operators:
            inner._read_operator(operator)
        self.graph.layer = layer
        if inner.blocked:
            raise AfterBlocker
        return list(map(inner._value, body.outputs))

    def _read_operator(self, operator: FileOperator) -> None:
        name = self.path + (self.model.tensors[operator.outputs[0]].name if operator.outputs else operator.kind)
        follows_blocker = not self.blocked.isdisjoint(operator.inputs)
        results: Sequence[Tensor] = ()
        with self.graph.translating(operator.kind, name):
            try:
                results = self._translated(operator, follows_blocker)
            except InvalidArgument:
                if not follows_blocker:  # or else its inputs are only what the file declares, which may be stale
                    raise
        self.values.update(zip(operator.outputs, results, strict=False))
        if follows_blocker or not results:
            self.blocked.update(operator.outputs)

    def _translated(self, operator: FileOperator, follows_blocker: bool) -> Sequence[Tensor]:
        translator = custom.translator_of(operator) or TRANSLATORS.get(operator.kind)
        if translator is None:
            raise self._refusal(operator)
        is_recurrent = operator.kind in recurrent.TRANSLATORS
        stored = [None if index == OMITTED else self.model.tensors[index] for index in operator.inputs]
        inputs = [None if index == OMITTED else self._value(index, is_recurrent) for index in operator.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        declared = [replace(self.model.tensors[index], shape=(), data=None) for index in operator.outputs]
        if all(x is None or x.data is not None for x in inputs):  # still weights, as after DENSIFY
            declared = [replace(y, dtype="float32") if y.dtype == "float16" else y for y in declared]
        outputs = list(map(_tensor, declared))
        options = operator.custom_options or b""
        layer = _kind_of_layer(operator.kind, [*inputs, *outputs])(
            *(self.graph, operator.options, operator.kind, outputs, options, follows_blocker, stored),
            [self.model.tensors[index] for index in operator.intermediates],
            {
                key: Subgraph(body, partial(self._run_body, body, self.graph.layer))
                for key, body in operator.bodies.items()
            },
            self.variables,
        )
        has_outputs = outputs or operator.kind in control.WITHOUT_OUTPUTS
        require(has_outputs and (is_recurrent or None not in inputs), "it lacks an input or an output")
        if follows_blocker and operator.bodies:
            raise AfterBlocker
        try:
            inspect.signature(translator).bind(layer, *inputs)
        except TypeError:
            raise InvalidArgument(f"it cannot have {len(inputs)} inputs") from None
        if operator.kind in arithmetic.ARITHMETIC:
            require(all(x and x.dtype != "bool" for x in inputs), "it takes numbers, not bool")
        first_node = len(self.graph.nodes)
        results = layer.translated(translator, *inputs)
        layer.check_options()
        if is_recurrent:
            kept = [tensor for tensor in stored if tensor and tensor.is_variable]
            require(len(results) == len(outputs) + len(kept), "its states are not variable tensors")
            for tensor, value in zip(kept, results[len(outputs) :], strict=True):
                self.variables.assign(tensor, layer.reshape(value, tensor.shape))
            results = results[: len(outputs)]
        require(len(results) == len(outputs), f"it makes {len(results)} outputs, but the file lists {len(outputs)}")
        results = list(map(layer.declared, results, outputs))
        named = self.graph.named(first_node, {x: y.name for x, y in zip(results, outputs, strict=True)})
        self.variables.restore([named.get(x, x) for x in self.variables.current])
        return [named[x] for x in results]

    def _value(self, index: int, for_recurrence: bool = False) -> Tensor:
        if index in self.values:
            return self.values[index]
        stored = self.model.tensors[index]
        if stored in self.variables.values and (for_recurrence or _tensor(stored)):
            return self.variables.values[stored]
        if stored.is_variable and self.graph.blockers:
            raise AfterBlocker
        if for_recurrence and stored.data is not None and stored.dtype == "int16":
            return _tensor(_without_int16_scale(stored))
        if index in self.blocked:
            try:
                return _tensor(stored)
            except (Unsupported, InvalidArgument):
                raise AfterBlocker from None
        if stored.data is None and min(stored.shape, default=1) == 0:
            stored = replace(stored, data=np.empty(stored.shape, stored.dtype if stored.dtype in _TYPES else None))
        tensor = _tensor(stored)
        if tensor.data is None:
            written = any(index in operator.outputs for operator in self.model.operators)
            fault = "has a cycle, or operators out of order" if written else "is corrupt, or its weights were stripped"
            raise Error(
                f"{self.graph.model} {fault}: {stored.name!r} is read before anything writes it; export it again"
            )
        return self.values.setdefault(index, tensor)

    def _refusal(self, operator: FileOperator) -> Unsupported:
        remedy = "express it with supported operators"
        if operator.kind in _DATA_DEPENDENT:
            return Unsupported("its output's shape depends on the data", remedy)
        if operator.custom_options is not None:
            return undefined("tflite", operator.kind, Unsupported("this custom operator is not supported", remedy))
        return Unsupported("this operator is not supported", remedy)


def _kind_of_layer(kind: str, tensors: Sequence[Tensor | None]) -> type[TfliteLayer]:
    if kind not in _TAKE_COMPLEX:
        for x in filter(None, tensors):
            _real(x)
    if (wide := next(filter(is_wide, tensors), None)) is None:
        return TfliteLayer
    if kind in recurrent.TRANSLATORS or kind in control.TRANSLATORS:
        raise Unsupported(
            f"{wide.name!r} is quantized to 16 bits", "convert this layer with float32 or int8 activations"
        )
    return WideLayer


def _real(x: Tensor) -> Tensor:
    if x.dtype == signals.COMPLEX:
        raise Unsupported(f"{x.name!r} is of type complex64", "take its parts with REAL, IMAG or COMPLEX_ABS first")
    return x


def _dimensions(tensor: FileTensor) -> list[int | None]:
    return [None if extent < 0 else extent for extent in tensor.signature or tensor.shape]


def _without_int16_scale(stored: FileTensor) -> FileTensor:
    """Only the recurrent layers take such tensors, and they look the scale up themselves."""
    return replace(stored, quant=None) if stored.dtype == "int16" else stored


def _tensor(stored: FileTensor) -> Tensor:
    name, dtype, quant, data = stored.name, stored.dtype, stored.quant, stored.data
    if dtype == "resource":
        return Tensor(name, (), DType.int32)
    if stored.has_other_quantization:
        raise Unsupported(f"{name!r} is quantized in blocks or in a custom way", "quantize by tensor or by channel")
    if data is not None and dtype == "float16":
        dtype, data = "float32", encoded_floats(data)
    if dtype == "complex64" and data is None:
        return Tensor(name, stored.shape, signals.COMPLEX)
    if dtype not in _TYPES:
        raise Unsupported(f"{name!r} is of type {dtype}", "convert the model with float32, int8 or uint8 activations")
    if dtype == "int16" and quant and any(quant.zero_points):
        raise Unsupported(f"{name!r} is quantized to 16 bits with a zero point", "quantize it symmetrically")
    tensor = Tensor(name, stored.shape, DType(dtype), data=data)
    if not (quant and tensor.dtype.is_integer and tensor.dtype.bits <= 16):  # a bias's scale follows from its layer's
        return tensor
    if data is None and quant.axis is not None:
        raise Unsupported(f"{name!r} has a scale for each channel", "quantize activations with one scale a tensor")
    # A channel whose weights are all 0 may have the scale 0.
    require(all(0 <= scale < np.inf for scale in quant.scales), f"{name!r} has a scale that is not positive")
    least, most = tensor.dtype.limits
    require(all(least <= z <= most for z in quant.zero_points), f"{name!r} has a zero point outside {dtype}")
    return replace(tensor, quant=quant)
