"""Races a Llama-like model with 4-bit weights against llama.cpp, and says how near each is to the memory's bandwidth.

    pip install -e '.[decoding]'    # compiles llama.cpp for this machine
    decoding.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--threads N]

Both engines get the same Q4_0 weights, with the embedding tied to the output layer: llama.cpp as GGUF, and opkiln as
ONNX with the operators that ONNX Runtime's model builder writes. Both keep their own cache of keys and values.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

import opkiln

BLOCK, BLOCK_BYTES = 32, 18  # Q4_0: a float16 scale, and then levels 0 to 15 in the low halves of bytes
PROMPT, GENERATED, CONTEXT = 64, 64, 512
LARGEST_DIFFERENCE = 0.1  # of the scores' norm. Both engines round activations to bytes, each in its own way.
Q4_0 = gguf.GGMLQuantizationType.Q4_0


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]  # by GGUF's names: matrices as Q4_0 bytes, and vectors as float32

    @classmethod
    def fetched(cls, name: str) -> "Model":
        config = json.loads(Path(hf_hub_download(name, "config.json")).read_text(encoding="utf-8"))
        if config["model_type"] != "llama" or not config["tie_word_embeddings"] or config.get("rope_scaling"):
            raise opkiln.Error(f"{name} is no Llama model with a tied embedding and plain rotation; choose another")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        weights = load_file(hf_hub_download(name, "model.safetensors"))
        floats = ((names.get_name(key, (".weight",)), each.astype(np.float32)) for key, each in weights.items())
        return cls(config, {key: gguf.quantize(each, Q4_0) if each.ndim == 2 else each for key, each in floats})

    @property
    def head(self) -> int:
        return self.config["hidden_size"] // self.config["num_attention_heads"]

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())


def write_gguf(model: Model, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    for name, values in model.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # it rotates neighbours, not a head's halves
            values = values.reshape(-1, 2, model.head // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(name, values, raw_dtype=Q4_0 if values.ndim == 2 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def onnx_constants(model: Model) -> dict[str, np.ndarray]:
    turns = model.config["rope_theta"] ** -(np.arange(0, model.head, 2) / model.head)
    angles = np.outer(np.arange(CONTEXT), turns)
    constants = {"cos": np.cos(angles, dtype=np.float32), "sin": np.sin(angles, dtype=np.float32)}
    for name, values in model.tensors.items():
        if values.ndim == 1:
            constants[name] = values
            continue
        blocks = values.reshape(len(values), -1, BLOCK_BYTES)
        levels = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
        constants[name] = (levels[..., ::2] | levels[..., 1::2] << 4).reshape(len(values), -1)
        constants[f"{name}.scales"] = blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32)
    return constants | {"one": np.int64([1]), "last": np.int64([-1]), "end": np.int64([CONTEXT])}


def as_onnx(model: Model) -> onnx.ModelProto:
    """One step: new tokens and the past's keys and values in, the next token's scores and the longer past out."""
    config, constants, nodes = model.config, onnx_constants(model), []

    def node(op: str, *inputs: str, more: Sequence[str] = (), **attributes: Any) -> str:
        domain, _, kind = op.rpartition(".")
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}", *more], domain=domain, **attributes))
        return nodes[-1].output[0]

    def product(x: str, layer: str) -> str:
        columns, half = constants[name := f"{layer}.weight"].shape
        sizes = {"K": 2 * half, "N": columns, "bits": 4, "block_size": BLOCK}
        return node("com.microsoft.MatMulNBits", x, name, f"{name}.scales", accuracy_level=4, **sizes)

    def normalized(x: str, layer: str) -> str:
        return node("SimplifiedLayerNormalization", x, f"{layer}.weight", epsilon=config["rms_norm_eps"])

    length = node("Add", node("Shape", "tokens", start=1), node("Shape", "past.0.key", start=2, end=3))
    lengths = [node("Cast", each, to=TensorProto.INT32) for each in (node("Sub", length, "one"), length)]
    heads = {"num_heads": config["num_attention_heads"], "kv_num_heads": config["num_key_value_heads"]}
    table = "token_embd.weight"
    x = node("com.microsoft.GatherBlockQuantized", table, "tokens", f"{table}.scales", bits=4, block_size=BLOCK)
    parts = [[f"{layer}.{kind}" for kind in ("key", "value")] for layer in range(config["num_hidden_layers"])]
    for number, pair in enumerate(parts):
        layer, past, present = f"blk.{number}", *([f"{time}.{part}" for part in pair] for time in ("past", "present"))
        y = normalized(x, f"{layer}.attn_norm")
        operands = (*(product(y, f"{layer}.attn_{role}") for role in "qkv"), *past, *lengths, "cos", "sin")
        y = node("com.microsoft.GroupQueryAttention", *operands, more=present, do_rotary=1, **heads)
        x = node("Add", x, product(y, f"{layer}.attn_output"))
        y = normalized(x, f"{layer}.ffn_norm")
        gate = product(y, f"{layer}.ffn_gate")
        y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), product(y, f"{layer}.ffn_up"))
        x = node("Add", x, product(y, f"{layer}.ffn_down"))
    scores = product(normalized(node("Slice", x, "last", "end", "one"), "output_norm"), "token_embd")
    nodes.append(helper.make_node("Identity", [scores], ["scores"]))

    def caches(time: str) -> list[onnx.ValueInfoProto]:
        shape = [1, config["num_key_value_heads"], time, model.head]
        return [helper.make_tensor_value_info(f"{time}.{p}", TensorProto.FLOAT, shape) for each in parts for p in each]

    inputs = [helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, "sequence"]), *caches("past")]
    outputs = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None), *caches("present")]
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "decoder", inputs, outputs, initializers), opset_imports=opsets)


@dataclass(frozen=True)
class Engine:
    reset: Callable[[], object]
    step: Callable[[np.ndarray], np.ndarray]  # from new tokens to the scores of the next


def compiled(model: Model) -> opkiln.Module:
    dims = {"sequence": (1, PROMPT), "past": (0, CONTEXT - PROMPT)}
    return opkiln.build(as_onnx(model), dims=dims, states={"past.*": "present.*"})


def ours(module: opkiln.Module, threads: int) -> Engine:
    return Engine(module.reset, lambda tokens: module.run({"tokens": tokens[None]}, threads=threads)["scores"].ravel())


@llama_cpp.llama_log_callback
def _unlogged(*_: object) -> None:
    pass


def theirs(path: Path, vocabulary: int, threads: int) -> Engine:
    llama_cpp.llama_log_set(_unlogged, None)
    llama_cpp.llama_backend_init()
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not (model and (context := llama_cpp.llama_init_from_model(model, options))):
        raise opkiln.Error("llama.cpp cannot load the model; install a newer llama-cpp-python")

    def step(tokens: np.ndarray) -> np.ndarray:
        batch = (llama_cpp.llama_token * len(tokens))(*tokens.tolist())
        if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(batch, len(tokens))):
            raise opkiln.Error(f"llama.cpp failed with status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,)).copy()

    return Engine(lambda: llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True), step)


def timed(engine: Engine, tokens: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Seconds for each token of the prompt and for each after it, and the last scores."""
    engine.reset()
    started = time.perf_counter()
    scores = engine.step(tokens[:PROMPT])
    prompted = time.perf_counter()
    for token in tokens[PROMPT:, None]:
        scores = engine.step(token)
    return (prompted - started) / PROMPT, (time.perf_counter() - prompted) / GENERATED, scores


def reading_seconds(words: np.ndarray, threads: int) -> float:
    """For one pass over them, as the mean of several. numpy asks for huge pages, which a library's weights lack."""
    passes = 16
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(passes)], np.array_split(words, threads)))
        return (time.perf_counter() - started) / passes


def race(model: Model, engines: dict[str, Engine], threads: int, rounds: int) -> None:
    tokens = np.arange(1000, 1008)[np.arange(PROMPT + GENERATED) % 8]
    words, reads = np.ones(model.weight_bytes // 8, np.int64), []
    runs: dict[str, list[tuple[float, float, np.ndarray]]] = {name: [] for name in engines}
    for _ in range(rounds):
        reads.append(reading_seconds(words, threads))
        for name, engine in engines.items():
            runs[name].append(timed(engine, tokens))
    first, second = (each[-1][2] for each in runs.values())
    if not (difference := np.linalg.norm(first - second) / np.linalg.norm(second)) <= LARGEST_DIFFERENCE:
        raise opkiln.Error(f"the engines' scores differ by {difference:.2g} of their norm")
    print(f"{model.weight_bytes / 1e6:.1f} MB of weights, which {threads} threads read in {min(reads) * 1e3:.2f} ms.")
    print(f"The engines' last scores differ by {difference:.2g} of their norm. Each figure is the best of {rounds}.\n")
    print("| Engine | Prompt (tokens/s) | Generation (tokens/s) | Weights (GB/s) | Of the bandwidth |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, each in runs.items():
        prompt, token = (min(run[column] for run in each) for column in (0, 1))
        rate = model.weight_bytes / token / 1e9
        print(f"| {name} | {1 / prompt:.0f} | {1 / token:.1f} | {rate:.1f} | {min(reads) / token:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hugging Face hub")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model := Model.fetched(options.model), path := Path(folder, "model.gguf"))
            peer = theirs(path, model.config["vocab_size"], options.threads)
            engines = {"opkiln": ours(compiled(model), options.threads), "llama.cpp": peer}
            race(model, engines, options.threads, options.rounds)
    except opkiln.Error as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
