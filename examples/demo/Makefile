# Builds an operator list and a network, checks and times both, and runs them from C. It needs `opkiln` on PATH.

OUT ?= build

.PHONY: all check time run

all: check time run

$(OUT)/stripes.onnx: make_network.py
	mkdir -p $(OUT)
	python make_network.py $@

$(OUT)/libstripes.a: $(OUT)/stripes.onnx
	opkiln build $< -o $(OUT)

$(OUT)/libops.a: ops.toml
	opkiln build $< -o $(OUT)

$(OUT)/demo: main.c $(OUT)/libstripes.a $(OUT)/libops.a
	$(CC) -std=c99 -Wall -O2 -I $(OUT) $^ -lm -o $@

check: $(OUT)/stripes.onnx
	opkiln verify ops.toml
	opkiln verify $<

time: $(OUT)/stripes.onnx
	opkiln bench ops.toml
	opkiln bench $<

run: $(OUT)/demo
	$<
