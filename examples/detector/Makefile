# Downloads a detector, compiles it with its decoding, and runs it from C. It needs `opkiln` and its `python` on PATH.
OUT ?= build
MODEL ?= $(OUT)/FastestDet.onnx
PICTURE ?= $(OUT)/result.jpg
ORIGIN = https://raw.githubusercontent.com/dog-qiuqiu/FastestDet/HEAD/example/onnx-runtime

.PHONY: run
.DELETE_ON_ERROR:

run: $(OUT)/detect $(PICTURE) | $(OUT)/tools
	PYTHONPATH=$(OUT)/tools python frame.py $(PICTURE) $(OUT)/detector.json > $(OUT)/frame.rgb
	$(OUT)/detect < $(OUT)/frame.rgb

$(OUT)/detect: main.c $(OUT)/libdetector.a
	$(CC) -std=c11 -Wall -O2 -I $(OUT) $^ -lm -o $@

# The network wants planes of blue, green and red, from 0 to 1.
$(OUT)/libdetector.a: $(OUT)/detector.onnx
	opkiln build $< -o $(OUT) --input image:uint8:nhwc:bgr:std=255

$(OUT)/detector.onnx: model.py $(MODEL) | $(OUT)
	python model.py $(MODEL) $@

$(OUT)/FastestDet.onnx $(OUT)/result.jpg: | $(OUT)
	curl --fail --location --silent --show-error $(ORIGIN)/$(@F) -o $@

$(OUT)/tools: | $(OUT)
	python -c "import PIL" 2>/dev/null && mkdir $@ || python -m pip install --quiet --target $@ pillow

$(OUT):
	mkdir -p $@
