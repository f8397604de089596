"""What quantizing costs in accuracy, and gains in speed. An error is a root mean square, as a share of the signal's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx

from opkiln.building import build_source
from opkiln.checking.timing import take_turns
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.settings import Settings, ignore
from opkiln.quantizing.engine import Arrays, runner
from opkiln.quantizing.layers import Layer, Network
from opkiln.quantizing.ranges import Range, useful_range
from opkiln.quantizing.writing import encoded_weights, stored_values, twinned_model
from opkiln.targets.table import resolve_target


class _Distance:
    def __init__(self) -> None:
        self._noise = self._signal = 0.0

    def add(self, exact: np.ndarray, rounded: np.ndarray) -> "_Distance":
        if exact.shape != rounded.shape:  # the data decide its size
            exact, rounded = exact.ravel(), np.zeros(exact.size)
        compared = np.isfinite(exact)
        exact = exact[compared].astype(np.float64)
        self._noise += float(np.square(exact - rounded[compared]).sum())
        self._signal += float(np.square(exact).sum())
        return self

    @property
    def share(self) -> float:
        if self._noise == 0:
            return 0.0
        return math.sqrt(self._noise / self._signal) if self._signal and math.isfinite(self._noise) else math.inf


def weight_errors(network: Network, layers: Iterable[Layer], bits: int) -> dict[Layer, float]:
    return {
        layer: _Distance()
        .add(stored_values(network, layer.constants[0]), encoded_weights(network, layer, bits).restored)
        .share
        for layer in layers
    }


def layer_errors(
    network: Network, layers: Sequence[Layer], ranges: Mapping[str, Range], samples: Iterable[Arrays]
) -> dict[Layer, float]:
    """What each layer adds by itself, given exact inputs, within the range that its readers tell apart."""
    model, twins = twinned_model(network, [layer for layer in layers if not layer.selects], ranges)
    run = runner(model, [*twins.values(), *(layer.outputs[0] for layer in twins)])
    distances = {layer: _Distance() for layer in twins}
    for tensors in map(run, samples):
        for layer, twin in twins.items():
            useful = useful_range(network, layer.outputs[0])
            distances[layer].add(tensors[layer.outputs[0]].clip(*useful), tensors[twin].clip(*useful))
    return {layer: distance.share for layer, distance in distances.items()}


def output_error(network: Network, quantized: onnx.ModelProto, samples: Iterable[Arrays]) -> float:
    """That of the worst float output. Only a model with none is judged by its other outputs."""
    names = [name for name in network.outputs if name in network.floats] or network.outputs
    exact, rounded = runner(network.model, names), runner(quantized, names)
    distances = {name: _Distance() for name in names}
    for feeds in samples:
        for distance, *pair in zip(distances.values(), exact(feeds).values(), rounded(feeds).values(), strict=True):
            distance.add(*pair)
    return max(distance.share for distance in distances.values())


def seconds_here(models: Sequence[onnx.ModelProto], feeds: Arrays) -> list[float]:
    """The median time of each as opkiln builds it for this machine, on one thread."""
    request = SizeRequest({name: array.shape for name, array in feeds.items()})
    modules = [build_source(model, request, Settings("model", resolve_target("host")), ignore) for model in models]
    times = take_turns({str(i): partial(module.run, feeds) for i, module in enumerate(modules)})
    return [each.median for each in times.values()]
