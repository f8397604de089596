"""`opkiln.build`: from any kind of source to a module."""

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opkiln.build_cache import cached_module
from opkiln.codegen.compiler import Program, compile_program, graph_program
from opkiln.codegen.emit.text import check_module_name, default_module_name
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.core import read_list
from opkiln.codegen.importers.cuts import Cut
from opkiln.codegen.importers.frames import Frame
from opkiln.codegen.importers.request import SizeRequest, StatedShape
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.settings import Settings
from opkiln.errors import InvalidArgument
from opkiln.runtime.folders import check_destination, checked_path
from opkiln.runtime.install import require_compiler
from opkiln.runtime.module import Module, manifest_of
from opkiln.targets.table import resolve_target, target_name
from opkiln.targets.toolchain import Toolchain
from opkiln.tuning_file.choices import Tuning
from opkiln.user_graph import UserGraph, finished_graph

if TYPE_CHECKING:
    from onnx import ModelProto


def build(
    source: Any,
    target: str = "host",
    *,
    name: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, Sequence[int]] | None = None,
    data_limit: int | None = None,
    states: Mapping[str, str] | None = None,
    outputs: Sequence[str] = (),
    inputs_at: Sequence[str] = (),
    frames: Mapping[str, str] | None = None,
    weights: str = "embedded",
    library: str = "both",
    precision: str = "f32",
    system: str | None = None,
    ram: int | None = None,
    cpu: str | None = None,
    arch: str | Sequence[str] | None = None,
    cc: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Module:
    """Compile a .onnx, .tflite or .toml file, a model's bytes, an `onnx.ModelProto` or an `opkiln.Graph`.

    `name` starts every C symbol, `shapes` fixes or names inputs' dimensions, `dims` keeps named ones open between a
    least and a most, `data_limit` bounds sizes that depend on data, `states` has for each input or pattern the output
    that it gets in the next call, `cpu` names the core to schedule for, `arch` the GPU architectures, `cc` is the C
    compiler's command line, `tuning` a file from `opkiln tune`, and `dump` a folder for each stage's text.
    `outputs` and `inputs_at` cut a model at named tensors, and `frames` describes camera frames for inputs.
    `weights="external"` puts the weights in a file, and `library` may be "static" or "shared" for one library alone.
    `precision` may be "tf32", "bf16" or "f16", which allows narrower float products where the target has them.
    `system` is "linux", "android", "macos", "ios" or "windows"; without it, the C compiler decides.
    `ram` is the most bytes that a call may need on a microcontroller.
    """
    name = source_name(source) if name is None else name
    dump_folder = None if dump is None else checked_path("dump", dump)
    target = target_name(target)
    tuning_file = None if tuning is None else checked_path("tuning", tuning)
    request = _checked_request(shapes or {}, dims or {}, data_limit, states or {})
    cut = Cut(_checked_names("inputs_at", inputs_at), _checked_names("outputs", outputs))
    request = replace(request, cut=cut, frames=_checked_frames(frames or {}))
    require_compiler()
    # Naming a core imports TVM, which an answer from the cache does without.
    any_core = resolve_target(target, None, arch, precision, system)
    plain = Settings(name, any_core, cc, dump_folder=dump_folder, weights=weights, library=library, ram_bytes=ram)

    def compiled(warn: Callable[[str], None]) -> Module:
        with BUILD_LOCK:
            settings = replace(plain, target=resolve_target(target, cpu, arch, precision, system))
            choices = tuning_file and Tuning(tuning_file, settings.target, target == "host", warn)
            settings = replace(settings, knobs_for=choices.knobs_for if choices else None)
            module = build_source(source, request, settings, warn)
        if choices:
            choices.warn_of_unused()
        return module

    if dump_folder is not None:
        return compiled(warnings.warn)
    return cached_module(source, plain, tuning_file, (target, cpu, request), compiled, warnings.warn)


def source_name(source: Any) -> str:
    """The name that a module gets unless it is given one."""
    return default_module_name(Path(source).stem) if isinstance(source, str | os.PathLike) else "model"


def build_source(source: Any, request: SizeRequest, settings: Settings, notice: Callable[[str], None]) -> Module:
    """`source` may also be an imported graph. `notice` is told what was assumed about it."""
    # What is quick to check comes before the source is read.
    check_module_name(settings.name)
    Toolchain.find(settings.target, settings.cc)
    if settings.dump_folder is not None:
        check_destination(settings.dump_folder)
        settings.check_dump(settings.name + (".c" if settings.target.cpus else ".cu"))
    if text := settings.target.precision_notice:
        notice(text)
    with BUILD_LOCK:
        settings.progress("Reading", 0, 1)
        module = build_program(graph_program(_graphs_of(source, request, notice), settings), settings)
    if settings.weights != "external" and (manifest := manifest_of(module)).weights_bytes:
        notice(f"the weights do not fit a library, so they are in {manifest.weights_name}, as with --weights external")
    return module


def build_program(program: Program, settings: Settings) -> Module:
    """A module of ready-made functions."""
    return Module(lambda folder: compile_program(program, settings, folder), settings.cc)


def is_operator_list(path: Path) -> bool:
    """Or else a model."""
    if path.suffix.lower() not in (".onnx", ".tflite", ".toml"):
        raise InvalidArgument(f"cannot tell the format of {path}; a source's name ends in .onnx, .tflite or .toml")
    return path.suffix.lower() == ".toml"


def _graphs_of(source: Any, request: SizeRequest, notice: Callable[[str], None]) -> list[Graph]:
    """One for each function."""
    if isinstance(source, Graph):
        return source.functions
    if isinstance(source, UserGraph):
        if request.fixed_shapes("a Graph"):
            raise InvalidArgument("a Graph's inputs have their shapes already; leave shapes out")
        return [finished_graph(source)]
    if isinstance(source, str | os.PathLike):
        if is_operator_list(path := checked_path("source", source)):
            return [operator.graph() for operator in read_list(path, request.fixed_shapes("an operator list"))]
        return read_model(path, request, notice).functions
    if _is_tflite(source):
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            (path := Path(folder, "model.tflite")).write_bytes(source)
            return read_model(path, request, notice).functions
    if (model := onnx_model_of(source)) is None:
        raise InvalidArgument(
            f"cannot build a {type(source).__name__}; "
            "give a file's path, a model's bytes, an onnx.ModelProto or an opkiln.Graph"
        )
    return read_model(model, request, notice).functions


def _is_tflite(source: Any) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) and bytes(source[4:8]) == b"TFL3"


def onnx_model_of(source: Any) -> "ModelProto | None":
    """None for a source of another kind."""
    with BUILD_LOCK:
        from onnx import ModelProto

        from opkiln.codegen.importers.onnx.files import load_model, parse_model

    if isinstance(source, str | os.PathLike):
        return load_model(path) if (path := checked_path("source", source)).suffix.lower() == ".onnx" else None
    if isinstance(source, bytes | bytearray | memoryview) and not _is_tflite(source):
        return parse_model(bytes(source), "the model in the given bytes")
    return source if isinstance(source, ModelProto) else None


def _checked_request(shapes: Any, dims: Any, data_limit: Any, states: Any) -> SizeRequest:
    if not isinstance(states, Mapping) or not all(isinstance(name, str) for pair in states.items() for name in pair):
        raise InvalidArgument("states must be a dict from inputs to outputs, such as {'past.*': 'present.*'}")
    if not isinstance(shapes, Mapping):
        raise InvalidArgument("shapes must be a dict by input name, such as {'image': (1, 3, 224, 224)}")
    if not isinstance(dims, Mapping):
        raise InvalidArgument("dims must be a dict by dimension name, such as {'batch': (1, 32)}")
    if not isinstance(data_limit, Integral | None):
        raise InvalidArgument(f"data_limit is {data_limit!r}; give a whole number")
    return SizeRequest(
        {name: _checked_shape(name, shape) for name, shape in shapes.items()},
        {name: _checked_bounds(name, bounds) for name, bounds in dims.items()},
        None if data_limit is None else int(data_limit),
        dict(states),
    )


def _checked_names(keyword: str, names: Any) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else _items(names or ())
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise InvalidArgument(f"{keyword} is {names!r}; give a list of tensors' names")
    return tuple(listed)


def _checked_frames(frames: Any) -> dict[str, Frame]:
    if not isinstance(frames, Mapping) or not all(isinstance(text, str) for text in frames.values()):
        raise InvalidArgument("frames must be a dict by input name, such as {'image': 'uint8:nhwc:std=255'}")
    return {name: Frame.parsed(text) for name, text in frames.items()}


def _items(values: Any) -> list[Any] | None:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return list(values) if isinstance(values, Sequence) and not isinstance(values, str) else None


def _checked_shape(name: str, shape: Any) -> StatedShape:
    sizes = _items(shape)
    if sizes is None or not all(isinstance(n, str) or (isinstance(n, Integral) and int(n) >= 0) for n in sizes):
        raise InvalidArgument(
            f"shapes[{name!r}] is {shape!r}; give whole numbers, such as (1, 3, 224, 224), or dimensions' names"
        )
    return tuple(size if isinstance(size, str) else int(size) for size in sizes)


def _checked_bounds(name: str, bounds: Any) -> tuple[int, int]:
    match _items(bounds):
        case [Integral() as least, Integral() as most]:
            return int(least), int(most)
    raise InvalidArgument(f"dims[{name!r}] is {bounds!r}; give its least and its most, such as (1, 32)")
