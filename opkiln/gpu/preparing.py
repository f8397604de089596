"""Building what `opkiln gpu-check` runs, on a machine that has TVM and nvcc and need not have a GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.building import build_program, build_source
from opkiln.checking import drift
from opkiln.checking.differences import Arrays
from opkiln.checking.precision import allowing
from opkiln.checking.samples import case_shapes, model_inputs
from opkiln.codegen.compiler import graph_program
from opkiln.codegen.emit.text import Identifiers
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.core import Clamp, GlobalAveragePool, HardSwish, Operator, QuantizedAdd, Split
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.settings import Settings
from opkiln.errors import InvalidArgument
from opkiln.gpu.layers import LARGEST, layers, with_large_tiles
from opkiln.gpu.trials import Tensors, Trial, check_index_place, write_index
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import dimensions
from opkiln.targets.table import resolve_target

_SUFFIXES = (".onnx", ".tflite")
_QUANTIZED: dict[str, Any] = {"input_scale": 0.5, "input_zero_point": 3, "output_scale": 0.2, "output_zero_point": -7}

# Each operator's first size is the one that is timed. The others reach its tails and its narrower kernels.
_ROWS = [{"rows": 16, "columns": 1024}, {"rows": 1, "columns": 4102}, {"rows": 37, "columns": 6}]
_IMAGES = [{"rows": 2, "width": 49, "columns": 1024}, {"rows": 3, "width": 169, "columns": 1001}]
_MATRIX, _IMAGE = dimensions("rows", "columns"), dimensions("rows", "width", "columns")
_OPERATORS: list[tuple[Operator, list[dict[str, int]]]] = [
    (QuantizedAdd(name="quantized_add", shape=_MATRIX), _ROWS),
    (HardSwish(name="hardswish", shape=_MATRIX, alpha=1 / 6), _ROWS),
    (Clamp(name="clamp_float32", shape=_MATRIX, min=0.0, max=6.0), _ROWS),
    (Clamp(name="clamp_int8", dtype=DType.int8, shape=_MATRIX, min=-100, max=100), _ROWS),
    (Split(name="split_float32", shape=_MATRIX, axis=1, num_splits=2), _ROWS),
    (Split(name="split_int8", dtype=DType.int8, shape=_MATRIX, axis=1, num_splits=2), _ROWS),
    (GlobalAveragePool(name="global_average_pool_float32", shape=_IMAGE), _IMAGES),
    (GlobalAveragePool(name="global_average_pool_int8", dtype=DType.int8, shape=_IMAGE, **_QUANTIZED), _IMAGES),
]


def prepare(folder: Path, sources: Sequence[Path], settings: Settings, notice: Callable[[str], None]) -> Iterator[str]:
    """The five operators, layers for every family and each model, with their results. Yields the modules' names."""
    check_index_place(folder)
    models, names = [model for source in sources for model in _models_in(source)], Identifiers()
    trials = list(_operator_trials(folder, replace(settings, name="operators")))
    yield "operators"
    exact = replace(settings.target, variants=tuple(replace(gpu, precision="f32") for gpu in settings.target.variants))
    trials += _layer_trials(folder, replace(settings, name="kernels", target=exact, knobs_for=with_large_tiles))
    yield "kernels"
    for path in models:
        title = path.parent.name if path.stem == "model" else path.stem
        trials.append(_model_trial(folder, title, path, replace(settings, name=names.claim("model", title)), notice))
        yield title
    write_index(folder, trials)


def _models_in(source: Path) -> list[Path]:
    found = sorted(p for p in source.rglob("*") if p.suffix.lower() in _SUFFIXES) if source.is_dir() else [source]
    if not found or not found[0].is_file():
        raise InvalidArgument(f"{source} is no .onnx or .tflite model, and no folder that holds one")
    return [path.absolute() for path in found]


def _for_host(settings: Settings) -> Settings:
    return replace(settings, target=resolve_target("host"))


def _operator_trials(folder: Path, settings: Settings) -> Iterator[Trial]:
    program = graph_program([operator.graph() for operator, _ in _OPERATORS], settings)
    build_program(program, settings).save(folder / settings.name)
    host, rng = build_program(program, _for_host(settings)), np.random.default_rng(0)
    for operator, sizes in _OPERATORS:
        for number, dims in enumerate(sizes):
            pinned = operator.pinned(dims)
            feeds, path = pinned.sample_inputs(rng), f"{settings.name}/{operator.name}{number}.npz"
            expected = host.run(feeds, function=operator.name)
            allowed = {name: np.asarray(pinned.tolerance(feeds)) for name in expected}
            Tensors(feeds, expected, allowed).save(folder / path)
            name = f"{operator.name} {'x'.join(map(str, pinned.shape))}"
            yield Trial(name, settings.name, operator.name, path, None if number else operator.op)


def _layer_trials(folder: Path, settings: Settings) -> Iterator[Trial]:
    """Against the reference. Of what a narrower precision rounds, only attention's shares are no whole numbers."""
    made = layers()
    build_program(graph_program([layer.graph for layer in made], settings), settings).save(folder / settings.name)
    for layer in made:
        graph, feeds, name = layer.graph, layer.feeds, layer.graph.calling.function
        expected, path = graph.reference(feeds), f"{settings.name}/{name}.npz"
        rounds = graph.calling.precision != "f32" and any(isinstance(node.op, Attention) for node in graph.nodes)
        allowed = {"y": np.asarray(LARGEST * 2.0**-8)} if rounds else _allowed(graph, feeds, expected)
        Tensors(feeds, expected, allowed).save(folder / path)
        yield Trial(name, settings.name, name, path)


def _allowed(graph: Graph, feeds: Arrays, reference: Arrays) -> Arrays:
    return {name: np.asarray([*each][-1].limit) for name, each in drift.tolerances_of(graph, feeds, reference).items()}


def _model_trial(folder: Path, title: str, path: Path, settings: Settings, notice: Callable[[str], None]) -> Trial:
    """An inputs.npz beside the model replaces random inputs, and a case.json may give `shapes`."""
    graph, inputs = read_model(path, SizeRequest(case_shapes(path)), notice).functions[0], path.with_name("inputs.npz")
    feeds = dict(model_inputs(graph, [str(inputs)] if inputs.exists() else []))
    build_source(graph, SizeRequest(), settings, notice).save(folder / settings.name)
    expected = build_source(graph, SizeRequest(), _for_host(settings), notice).run(feeds)
    tensors = f"{settings.name}/tensors.npz"
    judged = allowing(graph, settings.target.narrowest_for(graph.calling.precision))
    allowed = _allowed(judged, feeds, graph.reference(feeds))
    Tensors(feeds, expected, allowed).save(folder / tensors)
    return Trial(title, settings.name, None, tensors)
