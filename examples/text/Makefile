# `make embed` and `make generate` each download a model, compile it once for every length, and run it from C.
PYTHON ?= python3
OUT ?= build
THREADS ?= 2
TEXT ?= A cat sat on the mat.
OTHER ?= There is a kitten on the rug, and it has been lying there since the sun came round to that side of the house.
PROMPT ?= Why is the sky blue?
export TEXT OTHER PROMPT

TOOLS = $(OUT)/tools/bin

.PHONY: embed generate
embed: $(OUT)/embed
	$(TOOLS)/python tokens.py sentences "$$TEXT" "$$OTHER" | $(OUT)/embed $(THREADS)

generate: $(OUT)/generate
	$(TOOLS)/python tokens.py question "$$PROMPT" | $(OUT)/generate $(THREADS) | $(TOOLS)/python tokens.py answer

$(OUT)/embed: embed.c $(OUT)/libencoder.a
$(OUT)/generate: generate.c $(OUT)/libdecoder.a
$(OUT)/embed $(OUT)/generate:
	$(CC) -O2 $(CFLAGS) -I$(OUT) $^ $(OUT)/opkiln_pool.c -pthread -lm -o $@

$(OUT)/libencoder.a: $(OUT)/encoder.onnx
	opkiln build $< -o $(OUT) --dim batch_size=1..1 --dim sequence_length=1..512

$(OUT)/libdecoder.a: $(OUT)/decoder.onnx
	opkiln build $< -o $(OUT) --dim sequence=1..128 --dim past=0..1023 --state 'past.*=present.*'

$(OUT)/encoder.onnx: | $(TOOLS)/python
	$(TOOLS)/python models.py encoder $@

# The decoder's publisher offers it for PyTorch.
$(OUT)/decoder.onnx: | $(TOOLS)/python
	$(TOOLS)/pip install --quiet torch==2.13.0 transformers==5.27.1 onnx
	$(TOOLS)/python models.py decoder $@

# tokenizers 1.0 has another interface, and transformers needs the older one too.
$(TOOLS)/python:
	$(PYTHON) -m venv $(OUT)/tools
	$(TOOLS)/pip install --quiet "huggingface_hub~=2.4" "tokenizers~=0.23.1"
