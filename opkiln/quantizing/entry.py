"""`opkiln.quantize`."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opkiln.codegen.importers.input_shapes import check_shape_names
from opkiln.codegen.importers.onnx.files import declared_shape, model_inputs
from opkiln.codegen.ownership import check_replaceable
from opkiln.errors import Error, InvalidArgument
from opkiln.quantizing import measuring
from opkiln.quantizing.engine import Arrays
from opkiln.quantizing.layers import Layer, Network
from opkiln.quantizing.preparing import BLOCKS_OPSET, LEAST_OPSET, prepared, read_float_model
from opkiln.quantizing.ranges import Range, calibrate
from opkiln.quantizing.samples import Input, Samples
from opkiln.quantizing.writing import MARK, quantized_model
from opkiln.runtime.folders import check_destination, checked_path, replacing

WEIGHT_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class LayerError:
    name: str
    op: str
    error: float  # that it adds when it is quantized
    is_quantized: bool


@dataclass(frozen=True)
class Quantized:
    model: onnx.ModelProto
    layers: tuple[LayerError, ...]  # the worst first
    samples: int
    error: float | None  # of the worst output, on the calibration data
    float_seconds: float | None = None
    seconds: float | None = None


def quantize(
    model: Any,
    calibration: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    weight_only: str | None = None,
    max_error: float | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    timing: bool = True,
    notice: Callable[[str], None] = warnings.warn,
) -> Quantized:
    """Quantize a float .onnx file or `onnx.ModelProto` to int8 QDQ, and write it to `output` if that is given.

    `calibration` is .npz files, pictures, folders of those, or dicts by input name. `weight_only`, "int8" or "int4",
    needs none. `max_error` keeps the worst layers in float until the outputs are that near, as a share of their root
    mean square. Pictures become (pixel - `mean`) / `std`, in `shapes` where the model leaves their size open.
    `timing` builds both models to compare their speed, and `notice` is told what was assumed or left out.
    """
    _check_choices(calibration is not None, weight_only, max_error)
    source = model if isinstance(model, onnx.ModelProto) else checked_path("model", model)
    if (path := None if output is None else checked_path("output", output)) is not None:
        _check_output(path)
    original, bits = read_float_model(source), WEIGHT_BITS[weight_only or "int8"]
    inputs = _inputs(original, shapes or {})
    samples = None if calibration is None else Samples(calibration, inputs, mean, std)
    if samples and samples.has_pictures and mean is std is None and inputs[0].dtype.kind == "f":
        notice("pixels are taken as RGB from 0 to 1; pass --mean and --std if the model was trained on other values")
    network = Network(prepared(original, BLOCKS_OPSET if bits == 4 else LEAST_OPSET))
    result = _quantized(network, samples, bits, weight_only is not None, max_error)
    if max_error is not None and not any(layer.is_quantized for layer in result.layers):
        notice(f"every layer had to stay in float for an error of {max_error:g}; allow more with --max-error")
    if path is not None:
        _check_output(path)
        with replacing([path]) as (draft,):
            draft.write_bytes(result.model.SerializeToString())
    try:
        if timing:
            feeds = next(iter(samples)) if samples else _plain_feeds(inputs)
            before, after = measuring.seconds_here([original, result.model], feeds)
            return replace(result, float_seconds=before, seconds=after)
    except Error as error:
        notice(f"the speed was not measured: {error}")
    return result


def _check_choices(has_data: bool, weight_only: Any, max_error: Any) -> None:
    if weight_only not in (None, *WEIGHT_BITS):
        raise InvalidArgument(f"weight_only is {weight_only!r}; choose {' or '.join(WEIGHT_BITS)}")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < float(max_error) < math.inf):
        raise InvalidArgument(f"max_error is {max_error!r}; give a share above 0, such as 0.05")
    if not has_data and weight_only is None:
        raise InvalidArgument("activations are scaled by real inputs; pass --calibration, or --weight-only int8")
    if not has_data and max_error is not None:
        raise InvalidArgument("--max-error is measured on real inputs; pass --calibration too")


def _check_output(path: Path) -> None:
    if path.suffix.lower() != ".onnx":
        raise InvalidArgument(f"the quantized model is an ONNX file, and {path} does not end in .onnx; rename it")
    check_destination(path.parent)
    check_replaceable(path, MARK)


def _inputs(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> list[Input]:
    declared = {value.name: value.type for value in model_inputs(model)}
    if not isinstance(shapes, Mapping) or any(np.asarray(shape).dtype.kind != "i" for shape in shapes.values()):
        raise InvalidArgument("--shape takes whole numbers here, as in {'image': (1, 3, 224, 224)}")
    check_shape_names(shapes, declared)
    inputs = []
    for name, kind in declared.items():
        if not kind.tensor_type.elem_type:
            raise InvalidArgument(f"the input {name!r} is no tensor; export the model with a tensor for each input")
        each = Input(name, onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type), declared_shape(kind))
        if name in shapes and not each.fits(np.ravel(shapes[name]).tolist()):
            raise InvalidArgument(f"--shape does not fit the input {name!r}, whose shape is {each.shape}")
        inputs.append(replace(each, shape=np.ravel(shapes[name]).tolist()) if name in shapes else each)
    return inputs


def _quantized(
    network: Network, samples: Samples | None, bits: int, is_weight_only: bool, max_error: float | None
) -> Quantized:
    def layers_without(in_float: Sequence[Layer]) -> list[Layer]:
        names = {layer.outputs[0] for layer in in_float}
        if is_weight_only:
            return [layer for layer in network.weighted_layers() if layer.outputs[0] not in names]
        return network.integer_layers(names)

    if not (layers := layers_without([])):
        raise InvalidArgument("the model has no float32 convolution or matrix product, so there is nothing to quantize")
    ranges: dict[str, Range] = {}
    if samples and not is_weight_only:
        ranges = calibrate(network, list(dict.fromkeys(x for layer in layers for x in layer.activations)), samples)
        errors = measuring.layer_errors(network, layers, ranges, samples)
    else:
        errors = measuring.weight_errors(network, layers, bits)
    worst = sorted(errors, key=lambda layer: -errors[layer])

    def attempt(kept: int) -> Quantized:
        chosen = layers_without(worst[:kept])
        model, outputs = quantized_model(network, chosen, ranges, bits), {layer.outputs for layer in chosen}
        rows = tuple(LayerError(layer.name, layer.op, errors[layer], layer.outputs in outputs) for layer in worst)
        error = measuring.output_error(network, model, samples) if samples else None
        return Quantized(model, rows, len(samples or ()), error)

    return _fewest_in_float(attempt, len(worst), math.inf if max_error is None else max_error)


def _fewest_in_float(attempt: Callable[[int], Quantized], count: int, max_error: float) -> Quantized:
    """By bisection. The error need not fall with every layer, so fewer may do, but the answer has been measured."""
    if ((best := attempt(0)).error or 0) <= max_error:
        return best
    too_few, enough, best = 0, count, attempt(count)
    while enough - too_few > 1:
        if ((trial := attempt(middle := (too_few + enough) // 2)).error or 0) <= max_error:
            enough, best = middle, trial
        else:
            too_few = middle
    return best


def _plain_feeds(inputs: Sequence[Input]) -> Arrays:
    """For timing without data. As in a build, an open batch is taken as 1."""
    feeds = {}
    for each in inputs:
        shape = [1 if axis == 0 and not isinstance(n, int) else n for axis, n in enumerate(each.shape or ())]
        if each.shape is None or not all(isinstance(size, int) for size in shape):
            raise InvalidArgument(f"the input {each.name!r} has an open shape; pass --shape")
        feeds[each.name] = np.ones([size for size in shape if isinstance(size, int)], each.dtype)
    return feeds
