"""From a float ONNX model to a quantized one, in the standard form that other engines run too."""
