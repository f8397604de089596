"""`opkiln.build`: from any kind of source to a module."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.codegen.compiler import Program, compile_program, graph_program
from opkiln.codegen.emit.text import check_module_name, default_module_name
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.core import read_list
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.settings import Settings
from opkiln.errors import InvalidArgument
from opkiln.runtime.folders import check_destination, checked_path
from opkiln.runtime.module import Module
from opkiln.schedules.sizes import Shape
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain
from opkiln.tuning_file.choices import Tuning
from opkiln.user_graph import UserGraph, finished_graph

Shapes = Mapping[str, Shape]


def build(
    source: Any,
    target: str = "host",
    *,
    name: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    cpu: str | None = None,
    arch: str | Sequence[str] | None = None,
    cc: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Module:
    """Compile a .onnx, .tflite or .toml file, an `onnx.ModelProto` or an `opkiln.Graph`.

    `name` starts every C symbol, `shapes` fixes inputs' open dimensions, `cpu` names the core to schedule for,
    `arch` the GPU architectures, `cc` is the C compiler's command line, `tuning` a file from `opkiln tune`, and `dump`
    a folder for each stage's text.
    """
    name = source_name(source) if name is None else name
    dump_folder = None if dump is None else checked_path("dump", dump)
    with BUILD_LOCK:  # naming a core already imports TVM
        settings = Settings(name, resolve_target(target, cpu, arch), cc, dump_folder=dump_folder)
        choices = None
        if tuning is not None:
            choices = Tuning(checked_path("tuning", tuning), settings.target, target == "host", warnings.warn)
        settings = replace(settings, knobs_for=choices.knobs_for if choices else None)
        module = build_source(source, _checked_shapes(shapes or {}), settings, warnings.warn)
    if choices:
        choices.warn_of_unused()
    return module


def source_name(source: Any) -> str:
    """The name that a module gets unless it is given one."""
    return default_module_name(Path(source).stem) if isinstance(source, str | os.PathLike) else "model"


def build_source(source: Any, shapes: Shapes, settings: Settings, notice: Callable[[str], None]) -> Module:
    """`source` may also be an imported graph. `notice` is told what was assumed about it."""
    # What is quick to check comes before the source is read.
    check_module_name(settings.name)
    Toolchain.find(settings.target, settings.cc)
    if settings.dump_folder is not None:
        check_destination(settings.dump_folder)
        settings.check_dump(settings.name + (".c" if settings.target.cpus else ".cu"))
    with BUILD_LOCK:
        settings.progress("Reading", 0, 1)
        return build_program(graph_program(_graphs_of(source, shapes, notice), settings), settings)


def build_program(program: Program, settings: Settings) -> Module:
    """A module of ready-made functions."""
    return Module(lambda folder: compile_program(program, settings, folder), settings.cc)


def is_operator_list(path: Path) -> bool:
    """Or else a model."""
    if path.suffix.lower() not in (".onnx", ".tflite", ".toml"):
        raise InvalidArgument(f"cannot tell the format of {path}; a source's name ends in .onnx, .tflite or .toml")
    return path.suffix.lower() == ".toml"


def _graphs_of(source: Any, shapes: Shapes, notice: Callable[[str], None]) -> list[Graph]:
    """One for each function."""
    if isinstance(source, Graph):
        return source.functions
    if isinstance(source, UserGraph):
        if shapes:
            raise InvalidArgument("a Graph's inputs have their shapes already; leave shapes out")
        return [finished_graph(source)]
    if isinstance(source, str | os.PathLike):
        if is_operator_list(path := checked_path("source", source)):
            return [operator.graph() for operator in read_list(path, shapes)]
        return read_model(path, shapes, notice).functions
    from onnx import ModelProto

    if not isinstance(source, ModelProto):
        raise InvalidArgument(
            f"cannot build a {type(source).__name__}; give a file's path, an onnx.ModelProto or an opkiln.Graph"
        )
    return read_model(source, shapes, notice).functions


def _checked_shapes(shapes: Mapping[str, Sequence[int]]) -> Shapes:
    if not isinstance(shapes, Mapping):
        raise InvalidArgument("shapes must be a dict by input name, such as {'image': (1, 3, 224, 224)}")
    for name, shape in shapes.items():
        sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
        if not isinstance(sizes, Sequence) or not all(isinstance(size, Integral) and size >= 0 for size in sizes):
            raise InvalidArgument(f"shapes[{name!r}] is {shape!r}; give whole numbers, such as (1, 3, 224, 224)")
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}
