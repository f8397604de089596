"""Which ONNX operators are supported, and what to say about the others."""

from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx import (
    bits,
    block_weights,
    control,
    elementwise,
    finding,
    fused_attention,
    fused_normalization,
    fused_products,
    indexing,
    products,
    quantized,
    randomness,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    signals,
    windows,
)

OLDEST_OPSET = 6

# What ONNX Runtime's optimizers and quantizers write.
RUNTIME_OPERATORS = {
    **block_weights.TRANSLATORS,
    **fused_attention.TRANSLATORS,
    **fused_normalization.TRANSLATORS,
    **fused_products.TRANSLATORS,
}
GROUPS: dict[str, dict[str, Translator]] = {
    "Elementwise": elementwise.TRANSLATORS,
    "Bits": bits.TRANSLATORS,
    "Convolution and pooling": windows.TRANSLATORS,
    "Matrix products": products.TRANSLATORS,
    "Reduction and normalisation": reductions.TRANSLATORS,
    "Shapes and movement": shapes.TRANSLATORS,
    "Indexing": indexing.TRANSLATORS,
    "Sizes that depend on data": finding.TRANSLATORS,
    "Random numbers": randomness.TRANSLATORS,
    "Resizing": resize.TRANSLATORS,
    "Sampling": sampling.TRANSLATORS,
    "Signals": signals.TRANSLATORS,
    "Recurrent": recurrent.TRANSLATORS,
    "Loops and branches": control.TRANSLATORS,
    "Quantized": quantized.TRANSLATORS,
    "ONNX Runtime's own": RUNTIME_OPERATORS,
}
TRANSLATORS = {name: translate for group in GROUPS.values() for name, translate in group.items()}

# The standard defines these by other operators, and that definition is what gets translated.
BY_DEFINITION = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "MeanVarianceNormalization",
    "Mish",
    "NegativeLogLikelihoodLoss",
    "Pack",
    "RMSNormalization",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "Softsign",
    "SwiGLU",
    "Swish",
    "ThresholdedRelu",
    "Unpack",
    "ai.onnx.preview.FlexAttention",
)

# A node is refused if it states an attribute or input that its translator did not read, except for these.
HARMLESS: dict[str, tuple[str | int, ...]] = {
    # Only for 8-bit floats, which are refused.
    **dict.fromkeys(["Cast", "CastLike"], ("saturate", "round_mode")),
    # The axis is only for more than one scale.
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], ("saturate", "axis", "block_size")),
    # Only for training, in which Dropout is refused.
    "Dropout": ("seed", "ratio", 1),
    # The bias must fit the result in any case.
    "Gemm": ("broadcast",),
    # Only for the indices.
    "MaxPool": ("storage_order",),
    # Each is for one mode, in which it is read.
    "Resize": (
        *("antialias", "cubic_coeff_a", "exclude_outside", "keep_aspect_ratio_policy", "nearest_mode"),
        *("extrapolation_value", 1),
    ),
    # It is computed in the widest type there is.
    "Range": ("stash_type",),
    # Any order is right where none is asked for, and so is a whole output where it is optional.
    "TopK": ("sorted",),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], ("output_sequence",)),
    # Only for do_rotary, which is refused.
    "com.microsoft.Attention": ("rotary_embedding_dim",),
    # Only for the weights that normalise queries and keys, which are refused.
    "com.microsoft.GroupQueryAttention": ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    # It allows less precision than float32, and does not ask for it.
}


def refusal() -> Unsupported:
    return Unsupported("this operator is not supported", "express it with supported operators")
