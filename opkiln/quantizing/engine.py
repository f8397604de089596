"""ONNX Runtime, which folds the float model and runs it for calibration."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opkiln.errors import Error, MissingTool

Arrays = Mapping[str, np.ndarray]


def folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants, batch normalization and biases folded into weights, by rewrites that stay within ONNX."""
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        _session(model, path := Path(folder, "folded.onnx"))
        result = onnx.load(path)
    del result.opset_import[:]  # it lists every domain that ONNX Runtime knows
    result.opset_import.extend(model.opset_import)
    return result


def runner(model: onnx.ModelProto, names: Sequence[str]) -> Callable[[Arrays], Arrays]:
    """What gives these tensors for some inputs. Nothing is fused, so each node computes what the standard says."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    known = {value.name for value in model.graph.output}
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in known)
    session = _session(probed)

    def run(feeds: Arrays) -> Arrays:
        with _refusals():
            return dict(zip(names, session.run(list(names), dict(feeds)), strict=True))

    return run


def _session(model: onnx.ModelProto, folded_path: Path | None = None) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise MissingTool("quantizing needs ONNX Runtime; pip install onnxruntime") from None
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy works between the runs
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if folded_path else levels.ORT_DISABLE_ALL
    if folded_path:
        options.optimized_model_filepath = str(folded_path)
    with _refusals():
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions have no common base
        reason = " ".join(str(error).split())[:400]
        raise Error(f"ONNX Runtime cannot run the model, which quantizing needs: {reason}") from error
