"""Camera frames in place of a model's image input, as `--input` asks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Gather, Reshape, Transpose
from opkiln.codegen.ops.quantized import Normalized, Quantize
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, is_open

EXAMPLE = "uint8:nhwc:mean=123.7,116.3,103.5:std=58.4,57.1,57.4"
_CHANNEL_AXES = {"nchw": 1, "nhwc": 3}
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Frame:
    """The model gets (byte - mean) / std. Both are one value, or one for each of the model's channels."""

    layout: str | None = None  # the model's own, if there is none
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_reversed: bool = False  # its channels come in the opposite order to the model's

    @classmethod
    def parsed(cls, text: str) -> "Frame":
        dtype, *words = text.lower().split(":")
        require(dtype == "uint8", f"a frame's description starts with uint8, as in {EXAMPLE}; this is {text!r}")
        fields: dict[str, Any] = {}
        value: Any
        for word in words:
            if word in _CHANNEL_AXES:
                key, value = "layout", word
            elif word == "bgr":
                key, value = "is_reversed", True
            else:
                key, _, numbers = word.partition("=")
                require(key in ("mean", "std"), f"{word!r} in {text!r} is not nhwc, nchw, bgr, mean=... or std=...")
                value = _numbers(key, numbers)
            require(fields.setdefault(key, value) == value, f"{text!r} gives its {key} twice; keep one")
        return cls(**fields)


def _numbers(key: str, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError:
        raise InvalidArgument(f"{key}={text} must be numbers with commas between them, as in {EXAMPLE}") from None
    require(all(abs(value) < 1e30 for value in values), f"{key}={text} must be finite, and below 1e30")
    require(key != "std" or all(abs(value) > 1e-30 for value in values), f"std={text} divides, so it must not be 0")
    return values


@dataclass(frozen=True)
class Feed:
    """How a frame becomes the model's input `x`."""

    frame: Frame
    x: Tensor
    axis: int  # of the model's channels

    @classmethod
    def of(cls, frame: Frame, x: Tensor, usual_layout: str) -> "Feed":
        """`usual_layout` is the format's, and decides where the shape allows both."""
        flag = f"--input {x.name}"
        axes = [_CHANNEL_AXES[usual_layout], *_CHANNEL_AXES.values()] if x.rank == 4 else []
        axes = [axis for axis in axes if not is_open(x.shape[axis]) and 1 <= x.shape[axis] <= _MOST_CHANNELS]
        require(axes, f"{flag} needs a batch of images with 1 to 4 channels, first or last, and the model has {x}")
        channels = x.shape[axes[0]]
        for key, values in (("mean", frame.mean), ("std", frame.std)):
            require(len(values) in (1, channels), f"{flag} has {len(values)} values of {key}; give 1 or {channels}")
        require(channels >= 3 or not frame.is_reversed, f"{flag} says bgr, but {x} has no colours; leave it out")
        require(
            x.dtype.is_float or x.quant or (x.dtype == "uint8" and (frame.mean, frame.std) == ((0,), (1,))),
            f"{flag} needs a float or quantized input, or a uint8 one and no mean or std; the model has {x}",
        )
        return cls(frame, x, axes[0])

    @property
    def _frame_axis(self) -> int:
        return _CHANNEL_AXES.get(self.frame.layout or "", self.axis)

    @property
    def _order(self) -> list[int]:
        """Where a frame has each of the model's channels. A fourth one stays last."""
        channels = self.x.shape[self.axis]
        return [2, 1, 0, 3][:channels] if self.frame.is_reversed else list(range(channels))

    def frame_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in _moving(self.axis, self._frame_axis))

    def converted(self, frame: np.ndarray) -> np.ndarray:
        """What a program would do before it calls another engine."""
        pixels = np.moveaxis(frame, self._frame_axis, -1)[..., self._order]
        real = (pixels - np.array(self.frame.mean, np.float32)) * self._factors
        values = Quantize(self.x.dtype, self.x.quant).levels(real) if self.x.quant else real
        return np.ascontiguousarray(np.moveaxis(values, -1, self.axis), self.x.dtype)

    @property
    def _factors(self) -> np.ndarray:
        return (1 / np.array(self.frame.std)).astype(np.float32)

    def add_to(self, graph: Graph) -> Tensor:
        """The frame as an input, and the nodes that make `x` of it. Channels move last, so that weights absorb that."""
        x, graph.layer = self.x, f"{self.x.name}/frame"
        graph.inputs.append(y := Tensor(x.name, self.frame_shape(x.shape), DType.uint8))
        if x.dtype.is_float or x.quant:
            y = self._normalized(graph, y)
        if self._frame_axis != 3:
            y = graph.add(Transpose(_moving(1, 3)), y)
        if self.frame.is_reversed:
            y = graph.add(Gather(3), y, constant(self._order, "int32"))
        return y if self.axis == 3 else graph.add(Transpose(_moving(3, 1)), y)

    def _normalized(self, graph: Graph, frame: Tensor) -> Tensor:
        """A row of packed pixels is one axis, since a vector would stay nearly empty with three channels."""
        x, shape = self.x, frame.shape
        in_rows = self._frame_axis == 3 and not is_open(shape[2])

        def by_channel(values: np.ndarray) -> Tensor:
            if np.ptp(values) == 0:
                return constant(values[0])
            values = values[self._order]
            return constant(np.tile(values, shape[2]) if in_rows else values.reshape(-1, *[1] * (3 - self._frame_axis)))

        y = graph.add(Reshape((*shape[:2], shape[2] * shape[3])), frame) if in_rows else frame
        y = graph.add(Normalized(), y, by_channel(np.array(self.frame.mean, np.float32)), by_channel(self._factors))
        if x.dtype != "float32":
            y = graph.add(Quantize(x.dtype, x.quant) if x.quant else Cast(x.dtype), y)
        return graph.add(Reshape(shape), y) if in_rows else y


def _moving(source: int, destination: int) -> tuple[int, ...]:
    """The order of an image's axes after its channels have moved."""
    axes = [axis for axis in range(4) if axis != source]
    return (*axes[:destination], source, *axes[destination:])


def feeds_of(graph: Graph, frames: Mapping[str, Frame], usual_layout: str) -> dict[str, Feed]:
    """For those of its inputs that `frames` has under any of their names."""
    names = ((x, name) for x in graph.inputs for name in (*graph.calling.inputs.get(x.name, ()), x.name))
    return {x.name: Feed.of(frames[name], x, usual_layout) for x, name in names if name in frames}


def with_frames(graph: Graph, frames: Mapping[str, Frame], usual_layout: str) -> Graph:
    """In each of its functions."""
    if not frames:
        return graph
    known = [name for f in graph.functions for x in f.inputs for name in (x.name, *f.calling.inputs.get(x.name, ()))]
    if unknown := [name for name in frames if name not in known]:
        listed = ", ".join(map(repr, dict.fromkeys(known))) or "none"
        raise InvalidArgument(f"--input names {unknown[0]!r}, which is no input of the model; its inputs are {listed}")
    main, *others = (_fed(each, feeds_of(each, frames, usual_layout)) for each in graph.functions)
    return replace(main, siblings=tuple(others))


def _quantizes_whole(node: Node) -> bool:
    return isinstance(node.op, Quantize) and node.op.quant.axis is None


def _fed(graph: Graph, feeds: Mapping[str, Feed]) -> Graph:
    front, made, readers = Graph(), {}, graph.consumers()
    for x in graph.inputs:
        if x.name not in feeds:
            front.inputs.append(x)
            continue
        require(all(x.name != each.input for each in graph.calling.states), f"--input names the state {x.name!r}")
        only = readers[x][0] if len(readers[x]) == 1 and x not in graph.outputs.values() else None
        # The model's own Quantize goes ahead of the movements, to join the conversion's kernel.
        y = only.output if only and _quantizes_whole(only) else x
        made[y] = replace(feeds[x.name], x=replace(y, name=x.name)).add_to(front)
    rest = replace(graph, nodes=[node for node in graph.nodes if node.output not in made]).with_inputs(made)
    shapes = {name: feeds[name].frame_shape(s) if name in feeds else s for name, s in graph.calling.shapes.items()}
    calling = replace(graph.calling, shapes=shapes)
    return replace(graph, inputs=front.inputs, outputs=rest.outputs, nodes=front.nodes + rest.nodes, calling=calling)
