# Compiles a segmentation model for the web, and serves a page that uses it. It needs `opkiln` and its `python` on PATH.
OUT ?= build
MODEL ?= $(OUT)/mediapipe/mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite
PORT ?= 8000
SITE = $(OUT)/site

.PHONY: serve site
.DELETE_ON_ERROR:

serve: site
	python -m http.server --bind 127.0.0.1 --directory $(SITE) $(PORT)

site: $(SITE)/segmenter.wasm index.html page.mjs worker.mjs
	cp $(filter-out $<,$^) $(SITE)

# The network wants red, green and blue from 0 to 1.
$(SITE)/segmenter.wasm: $(MODEL)
	opkiln build $< --target wasm32 --name segmenter --library shared -o $(SITE) --input input_1:uint8:nhwc:std=255

# The model comes from MediaPipe's wheel, which is unpacked and not installed.
$(OUT)/mediapipe/%.tflite:
	python -m pip download --quiet --no-deps --platform manylinux2014_x86_64 --python-version 3.11 \
	  --dest $(OUT) mediapipe==0.10.14
	python -m zipfile --extract $(OUT)/mediapipe-*.whl $(OUT)/mediapipe
