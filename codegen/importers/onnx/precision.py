"""The type in which a model multiplies, which the graph forgets as it widens every float to float32."""

from onnx import GraphProto, TensorProto

_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "FusedMatMul", "Gemm", "GRU", "LSTM", "MatMul", "MatMulNBits", "RNN"}
_PRECISIONS = {TensorProto.FLOAT: "f32", TensorProto.FLOAT16: "f16", TensorProto.BFLOAT16: "bf16"}


def own_precision(graph: GraphProto) -> str:
    """That of the weights, if all products agree. ONNX gives both operands one type, so a cast between is float32."""
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    operands = (name for node in graph.node if node.op_type in _PRODUCTS for name in node.input)
    found = {_PRECISIONS.get(stored.get(name, 0)) for name in operands} - {None}
    return (found.pop() if len(found) == 1 else None) or "f32"
