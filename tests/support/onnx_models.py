"""Small ONNX models from their text form, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser


def model_of(text, opset=17, **constants):
    """`text` is a graph after its name, and any functions. The keywords become initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.preview": 1, "local": 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def random_feeds(model, seed=1):
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        high = 256 if dtype.itemsize == 1 else 4
        values = rng.uniform(-2, 2, shape) if dtype.kind == "f" else rng.integers(0, high, shape)
        feeds[value.name] = values.astype(dtype)
    return feeds


def in_onnx_runtime(model: onnx.ModelProto, feeds):
    """Node by node, as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return dict(zip((value.name for value in model.graph.output), outputs, strict=True))
