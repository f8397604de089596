"""Other engines, to compare with and to race against. None is required, and each is imported when it is asked for."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.checking.differences import Arrays

# Each of LiteRT's kernel sets rounds in its own way.
LITERT_KERNELS = {"XNNPACK": "AUTO", "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
_PACKAGES = {"LiteRT": "ai_edge_litert", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}


class Unavailable(Exception):
    """A peer is not installed, or refuses the model."""


@dataclass(frozen=True)
class Peer:
    """An engine that has run a model once."""

    name: str
    tensors: Arrays  # the outputs, and whichever other tensors were asked for
    call: Callable[[], object]  # runs it again on the same inputs, with as little Python as the engine allows


def is_installed(engine: str) -> bool:
    return importlib.util.find_spec(_PACKAGES[engine]) is not None


@contextmanager
def _starting(engine: str) -> Iterator[None]:
    if engine in _PACKAGES and not is_installed(engine):
        raise Unavailable(f"{engine} is not installed (pip install {_PACKAGES[engine].replace('_', '-')})")
    try:
        yield
    except Exception as error:  # each engine refuses a model with exceptions of its own
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise Unavailable(f"{engine} refuses the model: {reason[:200]}") from error


def litert(model: bytes, feeds: Arrays, threads: int = 1, kernels: str = "XNNPACK", every_tensor: bool = False) -> Peer:
    """`feeds` are in the order of the model's inputs. XNNPACK keeps its inner tensors to itself."""
    with _starting("LiteRT"):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        interpreter = Interpreter(
            model_content=model,
            num_threads=threads,
            experimental_op_resolver_type=OpResolverType[LITERT_KERNELS[kernels]],
            experimental_preserve_all_tensors=every_tensor,
        )
        inputs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
        for tensor, array in inputs:
            if tuple(tensor["shape"]) != array.shape:
                interpreter.resize_tensor_input(tensor["index"], array.shape)
        interpreter.allocate_tensors()
        for tensor, array in inputs:
            interpreter.set_tensor(tensor["index"], array)
        interpreter.invoke()
        tensors = _inner_tensors(interpreter) if every_tensor else {}
        tensors |= {t["name"]: interpreter.get_tensor(t["index"]) for t in interpreter.get_output_details()[::-1]}
    return Peer(f"LiteRT ({kernels})", tensors, interpreter.invoke)


def _inner_tensors(interpreter: Any) -> dict[str, np.ndarray]:
    tensors = {}
    for tensor in interpreter.get_tensor_details():
        try:
            tensors[tensor["name"]] = interpreter.get_tensor(tensor["index"])
        except ValueError:  # a scratch tensor, or one that nothing uses, has no memory
            continue
    return tensors


def onnx_runtime(
    model: Path | bytes, feeds: Arrays, threads: int = 1, exact: bool = False, optimized: bool = True
) -> Peer:
    """With `exact` it avoids the 8-bit products that saturate on AVX2, which takes its graph optimizations."""
    with _starting("ONNX Runtime"):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the next engine
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
        dense = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        for name, array in dense.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name)
        tensors = dict(zip(names, session.run(names, dense), strict=True))
    variant = " (exact products)" if exact else "" if optimized else " (unoptimized)"
    return Peer(f"ONNX Runtime{variant}", tensors, lambda: session.run_with_iobinding(binding))


def onnx_reference(model: bytes, feeds: Arrays) -> Peer:
    """The evaluator that comes with the onnx package."""
    with _starting("onnx.reference"), np.errstate(all="ignore"):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(model)
        results = map(np.asarray, evaluator.run(None, dict(feeds)))
        tensors = dict(zip(evaluator.output_names, results, strict=True))
    return Peer("onnx.reference", tensors, lambda: evaluator.run(None, dict(feeds)))


def openvino(model: Path | bytes, feeds: Arrays, outputs: Sequence[str], threads: int = 1) -> Peer:
    """From an ONNX or TFLite file, or an ONNX model's bytes."""
    with _starting("OpenVINO"):
        from openvino import Core

        core = Core()
        network = core.read_model(model)
        network.reshape({name: list(array.shape) for name, array in feeds.items()})
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        request = core.compile_model(network, "CPU", config).create_infer_request()
        results = request.infer(dict(feeds))
        tensors = {name: results[name] for name in outputs}
    return Peer("OpenVINO", tensors, lambda: request.infer(share_outputs=True))


def available(*starters: Callable[[], Peer]) -> tuple[list[Peer], list[str]]:
    """The peers that start, and the distinct reasons why the others do not."""
    peers, reasons = [], []
    for start in starters:
        try:
            peers.append(start())
        except Unavailable as reason:
            reasons.append(str(reason))
    return peers, list(dict.fromkeys(reasons))
