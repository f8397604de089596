"""PyTorch's counterparts of the five operators and of known networks, captured in a CUDA graph."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.checking.timing import Times
from opkiln.gpu.timing import time_enqueued
from opkiln.targets.cuda_driver import Stream

_WARM_UP_RUNS = 3  # cuDNN picks its algorithms in the first


class Absent(Exception):
    """Why PyTorch is not timed."""


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Absent(f"{name} is not installed") from error


def operator_call(op: str, x: Any, y: Any = None) -> Callable[[], Any]:
    """The same traffic and kind of arithmetic. Constants do not change the time, so any will do."""
    torch = _imported("torch")

    def pool() -> Any:
        if x.is_floating_point():
            return x.mean(1)
        return (x.sum(1, dtype=torch.float32) * 0.05).round_().clamp_(-128, 127).to(x.dtype)

    return {
        "quantized_add": lambda: x.int().mul_(515).add_(y, alpha=257).add_(7),
        "hardswish": lambda: torch.nn.functional.hardswish(x),
        "clamp": lambda: x.clamp(0, 6),
        "split": lambda: [part.contiguous() for part in x.chunk(2, 1)],
        "global_average_pool": pool,
    }[op]


def network_call(name: str, shape: Sequence[int], device: str) -> Callable[[], Any]:
    """torchvision's float32 network with whose name `name` starts, with random weights, on an image of that size."""
    torch, models = _imported("torch"), _imported("torchvision.models")
    known = [model for model in models.list_models(models) if name.startswith(model)]
    if not known or len(shape) != 4:
        raise Absent("torchvision has no network of this name")
    image = torch.rand(tuple(shape) if shape[1] == 3 else (shape[0], shape[3], *shape[1:3]), device=device)
    network = models.get_model(max(known, key=len)).eval().requires_grad_(False).to(device)
    return lambda: network(image)


def time_operator(stream: Stream, op: str, inputs: Mapping[str, np.ndarray]) -> Times:
    torch = _with_cuda()
    return _time(stream, operator_call(op, *(torch.from_numpy(x).cuda() for x in inputs.values() if x.ndim)))


def time_network(stream: Stream, name: str, shape: Sequence[int]) -> Times:
    _with_cuda().backends.cudnn.benchmark = True
    return _time(stream, network_call(name, shape, "cuda"))


def _with_cuda() -> Any:
    torch = _imported("torch")
    if not torch.cuda.is_available():
        raise Absent("this PyTorch cannot use the GPU")
    return torch


def _time(stream: Stream, call: Callable[[], Any]) -> Times:
    """On our stream and between our events, so that both engines are measured alike."""
    torch = _imported("torch")
    torch.cuda.synchronize()  # the inputs were made on another stream
    graph, ours = torch.cuda.CUDAGraph(), torch.cuda.ExternalStream(stream.handle)
    with torch.no_grad(), torch.cuda.stream(ours):
        for _ in range(_WARM_UP_RUNS):
            call()
        with torch.cuda.graph(graph, stream=ours):
            call()
        return time_enqueued(stream, graph.replay)
