"""Races a folder from `opkiln gpu-check --prepare` against PyTorch, with both engines captured in CUDA graphs.

The five operators always take part. A model does if --network pairs it with one of torchvision's.
"""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opkiln.checking.differences import Arrays
from opkiln.checking.timing import Times, time_enqueued, time_replay
from opkiln.errors import Error, InvalidArgument
from opkiln.gpu.checking import PreparedFolder, judged
from opkiln.gpu.trials import read_index
from opkiln.targets.cuda_driver import Stream, open_device

OPERATOR_TARGET, NETWORK_TARGET = 1.0, 1.5  # times PyTorch's speed
WARM_UP_RUNS = 3  # cuDNN picks its algorithms in the first


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(f"{name} is not installed; install torch and torchvision with CUDA support") from error


def operator_call(op: str, inputs: Arrays) -> Callable[[], Any]:
    """The same traffic and kind of arithmetic. Constants do not change the time, so any will do."""
    torch = imported("torch")
    x, *others = (torch.from_numpy(array).cuda() for array in inputs.values() if array.ndim)

    def pool() -> Any:
        if x.is_floating_point():
            return x.mean(1)
        return (x.sum(1, dtype=torch.float32) * 0.05).round_().clamp_(-128, 127).to(x.dtype)

    return {
        "quantized_add": lambda: x.int().mul_(515).add_(others[0], alpha=257).add_(7),
        "hardswish": lambda: torch.nn.functional.hardswish(x),
        "clamp": lambda: x.clamp(0, 6),
        "split": lambda: [part.contiguous() for part in x.chunk(2, 1)],
        "global_average_pool": pool,
    }[op]


def network_call(name: str, inputs: Arrays) -> Callable[[], Any]:
    """torchvision's float32 network with random weights, on an image of the size of the model's."""
    torch, models = imported("torch"), imported("torchvision.models")
    shape = next((x.shape for x in inputs.values()), ())
    if name not in models.list_models(models) or len(shape) != 4:
        raise InvalidArgument(f"torchvision has no network {name!r} for an input of {shape}; name an image classifier")
    torch.backends.cudnn.benchmark = True
    image = torch.rand(shape if shape[1] == 3 else (shape[0], shape[3], *shape[1:3]), device="cuda")
    network = models.get_model(name).eval().requires_grad_(False).cuda()
    return lambda: network(image)


def time_torch(stream: Stream, call: Callable[[], Any]) -> Times:
    """On our stream and between our events, so that both engines are measured alike."""
    torch = imported("torch")
    torch.cuda.synchronize()  # the inputs were made on another stream
    graph, ours = torch.cuda.CUDAGraph(), torch.cuda.ExternalStream(stream.handle)
    with torch.no_grad(), torch.cuda.stream(ours):
        for _ in range(WARM_UP_RUNS):
            call()
        with torch.cuda.graph(graph, stream=ours):
            call()
        return time_enqueued(stream, graph.replay)


def race(folder: Path, networks: dict[str, str], megabytes: int) -> bool:
    """Whether every result was right. A wrong one is not timed."""
    trials, prepared = read_index(folder), PreparedFolder(folder)
    models = [trial.name for trial in trials if trial.function is None]
    if unknown := networks.keys() - set(models):
        raise InvalidArgument(f"{folder} has no model {min(unknown)!r}; name one of: {', '.join(models)}")
    if not imported("torch").cuda.is_available():
        raise Error("this PyTorch cannot use the GPU; install one with CUDA support")
    print(f"on {open_device().name}")
    for trial in (trial for trial in trials if trial.operator or trial.name in networks):
        tensors = prepared.tensors(trial, megabytes)
        if (finding := prepared.check(trial, tensors)).verdict != "ok":
            print(finding)
            return False
        with prepared.staged(trial, tensors) as (stream, call, _):
            ours = time_replay(stream, call).median
            if trial.operator:
                peer, target = operator_call(trial.operator, tensors.inputs), OPERATOR_TARGET
            else:
                peer, target = network_call(networks[trial.name], tensors.inputs), NETWORK_TARGET
            theirs = time_torch(stream, peer).median
        speed = f"{theirs / ours:.2f} times as fast ({judged(theirs / ours, target)})"
        print(f"{trial.function or trial.name}: {ours * 1e6:,.1f} us, PyTorch {theirs * 1e6:,.1f} us, so {speed}")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--network", nargs=2, action="append", default=[], metavar=("MODEL", "TORCHVISION_NAME"))
    parser.add_argument("--megabytes", type=int, default=256, metavar="N", help="input to time operators on")
    options = parser.parse_args()
    try:
        return 0 if race(options.folder, dict(options.network), max(options.megabytes, 1)) else 1
    except Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    raise SystemExit(main())
