"""Fetch a model from the Hugging Face hub, as ONNX: python models.py encoder|decoder FILE."""

import shutil
import sys

from huggingface_hub import hf_hub_download

ENCODER, DECODER = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_encoder(path: str) -> None:
    shutil.copyfile(hf_hub_download(ENCODER, "onnx/model.onnx"), path)


def write_decoder(path: str) -> None:
    """One step: new tokens and the past's keys and values in, the next token's scores and the longer past out."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)

        def forward(self, tokens: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
            cache = DynamicCache()
            for number in range(len(past) // 2):
                keys, values = past[2 * number : 2 * number + 2]
                cache.update(keys, values, number)
                cache.layers[number].keys, cache.layers[number].values = keys, values  # or the graph would copy them
            scores = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits
            return scores, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    step = Step().eval()
    config = step.model.config
    parts = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    with torch.no_grad():
        torch.onnx.export(
            step,
            (torch.ones(1, 3, dtype=torch.int64), *past),
            path,
            input_names=["tokens", *(f"past.{part}" for part in parts)],
            output_names=["scores", *(f"present.{part}" for part in parts)],
            dynamic_axes={"tokens": {1: "sequence"}} | {f"past.{part}": {2: "past"} for part in parts},
            dynamo=False,
        )


if __name__ == "__main__":
    {"encoder": write_encoder, "decoder": write_decoder}[sys.argv[1]](sys.argv[2])
